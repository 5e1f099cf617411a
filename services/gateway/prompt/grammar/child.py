"""The process that compiles grammars: a line of JSON in, a line of JSON out.

A grammar can keep llguidance busy for long or overflow its stack, and only a process can be killed
then. This file is run by its path and imports little, so that it starts quickly.
"""

import contextlib
import json
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, grammar_from

SECONDS = 5
MEMORY_BYTES = 2 * 2**30
# An eighth of the usual stack, so that a grammar that compiles here is safe in a worker.
STACK_BYTES = 2**20


def compile_parts(parts: list[list[Any]]) -> dict[str, str]:
    """Joins (name, kind, source) parts into one grammar. The first names others as `@name`."""
    grammars = []
    try:
        for name, kind, source in parts:
            if kind == "json":
                grammars.append({"name": name, "json_schema": source})
                continue
            text = grammar_from(kind, source)
            lark = json.loads(text)["grammars"][0]["lark_grammar"] if text[:1] == "{" else text
            grammars.append({"name": name, "lark_grammar": lark})
        grammar = json.dumps({"grammars": grammars}, ensure_ascii=False, separators=(",", ":"))
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    except (ValueError, RecursionError) as error:
        return {"error": str(error)}
    return {"error": messages[0]} if failed else {"grammar": grammar}


def _serve() -> None:
    for limit, value in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, MEMORY_BYTES)):
        with contextlib.suppress(ValueError, OSError):  # the limit is lower already
            resource.setrlimit(limit, (value, value))
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        for line in sys.stdin.buffer:
            signal.alarm(SECONDS)  # SIGALRM has no handler, so it ends the process
            print(json.dumps(thread.submit(compile_parts, json.loads(line)).result()), flush=True)
            signal.alarm(0)


if __name__ == "__main__":
    _serve()
