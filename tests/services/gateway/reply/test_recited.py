"""Every format through a real gateway and worker, with its markers as special tokens."""

import json

import pytest

from tests.services.gateway.reply.support import (
    CALLS,
    PUBLISHED,
    TOOL_FORMATS,
    TOOLS,
    config_for,
    written,
)
from tests.services.gateway.support import CHAT, HELLO, events, post
from tests.support.cluster import Cluster
from tests.support.reciting import padded_chat, save_reciter
from tests.support.templates import template

pytestmark = pytest.mark.slow

# For the formats of which no template that can be fetched writes a call.
OTHERS = [name for name in TOOL_FORMATS if name not in {case.tools for case in PUBLISHED}]
NEUTRAL = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}\n{% endfor %}Reply:"
THOUGHT = " one" * 30
FILE = "".join(f"line {number}\n" for number in range(150))


class Reciter(Cluster):
    def serve(self, source, *flags):
        """Restarts the gateway with this template."""
        self._gateway_flags = ["--chat-template", source, *flags]
        self.restart_gateway()
        self.wait_ready()

    def ask(self, reply, *, strict=False, thinks=False, **fields):
        """The blocks and finish reason of a reply, which must be the same streamed and whole."""
        functions = [{"name": k, "parameters": v, "strict": strict} for k, v in TOOLS.items()]
        tools = [{"type": "function", "function": each} for each in functions]
        chat = {"messages": HELLO, "tools": tools}
        chat |= {"chat_template_kwargs": {"enable_thinking": True}} if thinks else {}
        body = padded_chat(self, self.scripts[reply], **chat) | fields
        (whole,) = post(self, CHAT, **body)["choices"]
        chunks = [chunk["choices"][0] for chunk in events(self, CHAT, **body)[:-1]]
        self.pieces = [call for each in chunks for call in each["delta"].get("tool_calls", [])]
        blocks = []
        for kind, key in (("reasoning", "reasoning"), ("text", "content")):
            text = whole["message"].get(key) or ""
            assert text == "".join(each["delta"].get(key) or "" for each in chunks)
            blocks += [(kind, text)] * bool(text)
        for index, call in enumerate(whole["message"].get("tool_calls", [])):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            own = [each["function"] for each in self.pieces if each["index"] == index]
            assert (name, arguments) == (own[0]["name"], "".join(f["arguments"] for f in own))
            blocks.append((name, json.loads(arguments) if arguments[-1] == "}" else arguments))
        assert whole["finish_reason"] == chunks[-1]["finish_reason"]
        return blocks, whole["finish_reason"]


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reciter")
    replies = {case.template: case.rendered()[1] for case in PUBLISHED}
    replies |= {name: written(name, CALLS) for name in OTHERS}
    replies["file"] = written("qwen3_coder", [("edit", {"text": FILE})])
    replies["think"] = f"<think>{THOUGHT}</think>Yes"
    replies["analysis"] = f"<|channel|>analysis<|message|>{THOUGHT}<|end|>"
    configs = [case.config() for case in PUBLISHED] + list(map(config_for, OTHERS))
    special = sorted({marker for config in configs for marker in config.markers})
    scripts = save_reciter(folder, NEUTRAL, replies, special=special, first=1536, context=8192)
    with Reciter(folder, local_prefill=True) as cluster:
        cluster.scripts = scripts
        cluster.add_worker("both")
        yield cluster


@pytest.mark.parametrize("case", PUBLISHED, ids=lambda case: case.template)
def test_a_published_template_needs_no_flag(reciter, case):
    reciter.serve(template(case.template))
    for strict in (False, True):
        answer = reciter.ask(case.template, strict=strict, thinks=case.thinks)
        assert answer == (case.blocks, "tool_calls")


@pytest.mark.parametrize("name", OTHERS)
def test_a_named_format(reciter, name):
    reciter.serve(NEUTRAL, "--tool-call-parser", name)
    for choice in ("auto", "required"):
        assert reciter.ask(name, tool_choice=choice) == (CALLS, "tool_calls")


def test_a_long_edit_streams_and_may_be_cut_off(reciter):
    reciter.serve(template("qwen3_coder"))
    assert reciter.ask("file") == ([("edit", {"text": FILE})], "tool_calls")
    assert len(reciter.pieces) > 10
    ((name, arguments),), reason = reciter.ask("file", max_tokens=600)
    assert (name, reason) == ("edit", "length")
    assert json.dumps({"text": FILE}).startswith(arguments)
    ((kind, text),), reason = reciter.ask("file", max_tokens=40)
    assert (kind, reason) == ("text", "length")
    assert text.startswith("<tool_call>")


def test_a_thinking_budget_ends_the_thought(reciter):
    reciter.serve(template("qwen3"))
    whole = [("reasoning", THOUGHT.strip()), ("text", "Yes")]
    assert reciter.ask("think", thinking_token_budget=31) == (whole, "stop")
    assert reciter.ask("think", include_reasoning=False) == (whole[1:], "stop")
    # The checkpoint goes on reciting, so the rest of its thought becomes its answer.
    (thought, answer), _ = reciter.ask("think", thinking_token_budget=3)
    assert (thought, answer[0]) == (("reasoning", "one one one"), "text")
    assert [kind for kind, _ in reciter.ask("think", thinking_token_budget=0)[0]] == ["text"]

    reciter.serve(template("gptoss"))
    fields = {"thinking_token_budget": 2, "guided_choice": ["No"], "max_tokens": 30}
    assert reciter.ask("analysis", **fields)[0][0] == ("reasoning", " one one")
