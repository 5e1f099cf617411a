"""Runs a real coding agent through a task of two turns. `test_agents.py` starts it in a namespace.

python -m tests.services.gateway.api.agent_task PROGRAM FOLDER
"""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.reciting import reciting_cluster, save_reciter
from tests.support.templates import template

# It refuses a late system message, takes calls in XML, and opens the reasoning itself.
TEMPLATE = "qwen3_5_think"
TASK, NOTE, ANSWER = "Read note.txt", "The word is heron.", "I have read the note."
MODEL, KEY, CONTEXT = "reciter", "agent-key", 32768
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
CALLS = {
    "claude": ("Read", "file_path", "note.txt"),
    "codex": ("exec_command", "cmd", "cat note.txt"),
}


def claude(url):
    variables = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": KEY, "ANTHROPIC_MODEL": MODEL}
    variables |= {f"ANTHROPIC_DEFAULT_{size}_MODEL": MODEL for size in ("OPUS", "SONNET", "HAIKU")}
    variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(4 * CONTEXT)  # or it would compact at once
    return ["-p", TASK, "--output-format", "stream-json", "--verbose"], variables


def codex(url):
    settings = [
        f'model="{MODEL}"',
        'model_provider="baton"',
        f"model_context_window={CONTEXT}",
        f'model_providers.baton={{name="Baton",base_url="{url}/v1",env_key="BATON_API_KEY"}}',
    ]
    words = [word for each in settings for word in ("-c", each)]
    return ["exec", "--json", "--skip-git-repo-check", *words, TASK], {"BATON_API_KEY": KEY}


def run(program, folder, replies, first):
    """Returns what the program printed, and the gateway's records of its requests."""
    shutil.rmtree(folder, ignore_errors=True)
    model, home, work = (folder / name for name in ("model", "home", "work"))
    for each in (home, work):
        each.mkdir(parents=True)
    (work / "note.txt").write_text(NOTE)
    save_reciter(model, template(TEMPLATE), replies, plain=TAGS, first=first, context=CONTEXT)
    flags = ["--served-model-name", MODEL, "--api-key", KEY, "--admin-key", "admin"]
    with reciting_cluster(model, *flags) as cluster:
        words, variables = {"claude": claude, "codex": codex}[program](cluster.url)
        path = f"{Path(shutil.which('node') or '/bin/node').parent}:/usr/bin:/bin"
        done = subprocess.run(
            [shutil.which(program), *words],
            cwd=work,
            env={"HOME": str(home), "PATH": path} | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        log = cluster.http.get("/admin/requests", headers={"X-Api-Key": "admin"}).json()
    records = sorted(log["requests"], key=lambda record: record["ended"])
    assert records[0]["status"] == 200, done
    return done, records


def main(program, folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    # The model goes by position, so a first run measures the prompt. Each reply then begins with
    # dots, anywhere among which its prompt may end: prompts hold random ids and timings.
    _, records = run(program, folder / "task", {}, 0)
    call = "<tool_call>\n<function={}>\n<parameter={}>\n{}\n</parameter>\n</function>\n</tool_call>"
    replies = {
        "call": " ." * 40 + "\n</think>\n\nI will look.\n\n" + call.format(*CALLS[program]),
        "answer": " ." * 300 + f"\n</think>\n\n{ANSWER}",
    }
    done, records = run(program, folder / "task", replies, records[0]["prompt_tokens"] - 20)
    result = {"status": done.returncode, "output": done.stdout + done.stderr, "requests": records}
    (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
