"""The process that compiles grammars and checks values: a line of JSON in, a line of JSON out.

A client's grammar or pattern can keep a library busy for long or overflow its stack, and only a
process can be killed then. This module imports little, so that it starts quickly.
"""

import contextlib
import functools
import json
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import Any

import jsonschema_rs
from llguidance import LLMatcher, grammar_from

from baton.services.gateway.prompt.grammar.schema import compilable

SECONDS = 5
MEMORY_BYTES = 2 * 2**30
# An eighth of the usual stack, so that a grammar that compiles here is safe in a worker.
STACK_BYTES = 2**20
CACHED_VALIDATORS = 256

# Tried in turn on a schema that does not say which draft it follows, or that does not keep to it.
_DRAFTS = (
    jsonschema_rs.Draft202012Validator,
    jsonschema_rs.Draft7Validator,
    jsonschema_rs.Draft4Validator,
)


def compile_parts(parts: list[list[Any]]) -> dict[str, Any]:
    """Joins (name, kind, source) parts into one grammar. The first names others as `@name`."""
    grammars, exact = [], True
    try:
        for name, kind, source in parts:
            if kind == "json":
                schema, is_exact = compilable(source)
                exact &= is_exact or bool(source.get("x-guidance", {}).get("lenient"))
                grammars.append({"name": name, "json_schema": schema})
                continue
            text = grammar_from(kind, source)
            lark = json.loads(text)["grammars"][0]["lark_grammar"] if text[:1] == "{" else text
            grammars.append({"name": name, "lark_grammar": lark})
        grammar = json.dumps({"grammars": grammars}, ensure_ascii=False, separators=(",", ":"))
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    except (ValueError, RecursionError) as error:
        return {"error": str(error)}
    return {"error": messages[0]} if failed else {"grammar": grammar, "exact": exact}


def check_values(checks: list[list[Any]]) -> dict[str, Any]:
    """Checks (schema, value, salt), the first two as JSON text. None only tries the schema."""
    for schema, text, salt in checks:
        if isinstance(validator := _validator(schema, salt), str):
            return {"error": validator}
        if text is None:
            continue
        try:
            # A stop token's text may follow the value.
            value, _ = json.JSONDecoder(parse_float=Decimal).raw_decode(text.lstrip())
            validator.validate(value)
        except json.JSONDecodeError:  # the client's stop string has cut it short
            continue
        except jsonschema_rs.ValidationError as error:
            place = "".join(f"[{json.dumps(step)}]" for step in error.instance_path)
            return {"violation": f"`{error.kind.name}` fails at ${place}: {error.message}"[:500]}
        except (ValueError, ArithmeticError, RecursionError) as error:
            return {"violation": f"it cannot be read: {error}"[:500]}
    return {}


@functools.lru_cache(CACHED_VALIDATORS)
def _validator(text: str, salt: str) -> Any:
    """The validator of a schema, or why there is none. It never fetches what a `$ref` names.

    `salt` divides the cache, so that timing shows no other key's schemas.
    """
    schema = json.loads(text)
    try:
        return jsonschema_rs.validator_for(schema, offline=True, validate_formats=False)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        problem = str(error).partition("\n")[0]
    schema = json.loads(text, object_hook=_without_nulls)
    schema.pop("$schema", None)
    for draft in _DRAFTS:
        with contextlib.suppress(ValueError, jsonschema_rs.ReferencingError):
            return draft(schema, offline=True, validate_formats=False)
    return problem


def _without_nulls(node: dict[str, Any]) -> dict[str, Any]:
    """Drops the null annotations that hand-written schemas have, and that no draft allows."""
    return {k: v for k, v in node.items() if v is not None or k not in ("description", "title")}


def serve(task: str) -> None:
    work = {"compile": compile_parts, "check": check_values}[task]
    for limit, value in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, MEMORY_BYTES)):
        with contextlib.suppress(ValueError, OSError):  # the limit is lower already
            resource.setrlimit(limit, (value, value))
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        for line in sys.stdin.buffer:
            signal.alarm(SECONDS)  # SIGALRM has no handler, so it ends the process
            print(json.dumps(thread.submit(work, json.loads(line)).result()), flush=True)
            signal.alarm(0)
