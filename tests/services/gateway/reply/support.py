"""Parses replies as a client sees them, and renders calls with makers' templates."""

import functools
import json
from itertools import pairwise
from typing import NamedTuple

from pydantic_core import from_json

from baton.services.gateway.reply.calls.literals import parse_arguments
from baton.services.gateway.reply.calls.writer import write_calls
from baton.services.gateway.reply.config import ParserConfig
from baton.services.gateway.reply.formats import find_reasoning_format, find_tool_format, installed
from baton.services.gateway.reply.formats.base import ToolFormat
from baton.services.gateway.reply.parser import ReplyParser
from tests.support.templates import template

TOOL_FORMATS = [each.name for each in installed() if isinstance(each, ToolFormat)]


def typed(name):
    return {"type": name, "description": "A value"}


# Its keys are in alphabetical order, since Gemma's template sorts them.
EDIT = {
    "type": "object",
    "properties": {
        "count": typed("integer"),
        "dry": typed("boolean"),
        "lines": typed("array") | {"items": {"type": "number"}},
        "mode": typed("string") | {"enum": ["a", "w"]},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "description": "A value"},
        "owner": typed("object")
        | {"properties": {"admin": typed("boolean"), "id": typed("string")}},
        "text": typed("string"),
        "zip": typed("string"),
    },
    "required": ["text"],
}
TOOLS = {"edit": EDIT, "now": {"type": "object", "properties": {}}}
ARGUMENTS = {
    "count": -3,
    "dry": True,
    "lines": [1, 2.5],
    "mode": "w",
    "note": None,
    "owner": {"admin": False, "id": "7"},
    "text": "  if a < b:\n\tprint(\"é 😀\", '}\\')]\n",
    "zip": "12345",
}
CALLS = [("edit", ARGUMENTS), ("now", {})]


def config_for(name="hermes", reasoning="think", **fields):
    return ParserConfig(
        tool_format=find_tool_format(name),
        reasoning_format=find_reasoning_format(reasoning),
        **{"tools": TOOLS} | fields,
    )


def blocks_of(pieces, config, finish="stop"):
    reply, sent = ReplyParser(config), {}
    for number, piece in enumerate(pieces, 1):
        for block, text in reply.push(piece, finish if number == len(pieces) else None):
            assert text
            sent[block] = sent.get(block, "") + text
            if block.kind == "call":
                from_json(sent[block], allow_partial=True)  # as clients do, for each piece
    assert list(sent.items()) == [(block, block.text) for block in reply.blocks]
    assert all(call.complete == (parse_arguments(call.text) is not None) for call in reply.calls)
    return reply.blocks


def shown(pieces, config, finish="stop"):
    """Each block's name or kind, with its text, or its arguments if it is a complete call."""
    return [
        (block.name or block.kind, json.loads(block.text) if block.complete else block.text)
        for block in blocks_of(pieces, config, finish)
    ]


def parse(text, config, finish="stop"):
    """The blocks of `text`, which must be the same whole and character by character."""
    whole = shown([text], config, finish)
    assert shown([*text, ""], config, finish) == whole
    return whole


def cut_up(text, random):
    cuts = sorted(random.choices(range(len(text) + 1), k=random.randint(1, len(text) // 3 + 1)))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def written(name, calls):
    return write_calls(find_tool_format(name).layouts[0], calls)


class Published(NamedTuple):
    """A maker's template, the formats that it shows, and what of a reply it keeps."""

    template: str
    tools: str
    reasoning: str | None
    end: str  # the token that ends the assistant's turn
    keeps: str = "reasoning text calls"  # "call" for only one
    arguments_as_text: bool = False
    thinks: bool = False  # True if the template must be told to

    @property
    def calls(self):
        return CALLS if "calls" in self.keeps else CALLS[:1]

    @property
    def blocks(self):
        parts = [("reasoning", "Let me see."), ("text", "I will look.")]
        return [part for part in parts if part[0] in self.keeps] + self.calls

    @functools.cache  # noqa: B019
    def rendered(self):
        """The prompt of a turn, and the reply that the template makes of `blocks`."""
        from transformers.utils.chat_template_utils import render_jinja_template

        def render(messages, **options):
            tools = [
                {"type": "function", "function": {"name": k, "description": "", "parameters": v}}
                for k, v in TOOLS.items()
            ]
            options |= {"bos_token": "<s>", "eos_token": "</s>", "tools": tools}
            options |= {"enable_thinking": True} if self.thinks else {}
            source = template(self.template)
            return render_jinja_template([messages], chat_template=source, **options)[0][0]

        parts = dict(self.blocks)
        encode = (
            functools.partial(json.dumps, ensure_ascii=False) if self.arguments_as_text else dict
        )
        message = {"role": "assistant", "content": parts.get("text", "")}
        if "reasoning" in parts:
            message["reasoning_content"] = message["thinking"] = parts["reasoning"]
        message["tool_calls"] = [
            {
                "id": f"abcdefgh{n}",
                "type": "function",
                "function": {"name": k, "arguments": encode(v)},
            }
            for n, (k, v) in enumerate(self.calls)
        ]
        asked = [{"role": "user", "content": "Hello"}]
        prompt = render(asked, add_generation_prompt=True)
        whole = render([*asked, message], add_generation_prompt=False)
        opening = prompt.rpartition("Hello")[2]
        after = whole.rpartition("Hello")[2]
        assert after.startswith(opening)
        return prompt, after[len(opening) : after.rindex(self.end)]

    def config(self, **fields):
        config = config_for(self.tools, self.reasoning or "off")
        start = config.reasoning_format and config.reasoning_format.start
        is_open = bool(start) and self.rendered()[0].rstrip().endswith(start)
        return config_for(
            self.tools, self.reasoning or "off", starts_in_reasoning=is_open, **fields
        )


_IM, _DEEPSEEK = "<|im_end|>", "<\uff5cend▁of▁sentence\uff5c>"
PUBLISHED = [
    Published("qwen2_5", "hermes", None, _IM, "text calls"),
    Published("qwen3", "hermes", "think", _IM),
    Published("qwen3_coder", "qwen3_coder", None, _IM, "text calls"),
    Published("qwen3_coder_v2", "qwen3_coder", None, _IM, "text calls"),
    Published("qwen3_5_think", "qwen3_coder", "think", _IM),
    Published("nemotron_3_nano", "qwen3_coder", "think", f"\n{_IM}"),
    Published("glm4moe", "glm45", "think", ""),
    Published("glm4_7", "glm45", "think", ""),
    Published("mistral_medium_3_5", "mistral", "mistral", "</s>"),
    Published("llama3_1", "llama3_json", None, "<|eot_id|>", "call"),
    Published("deepseekv3_v4", "deepseek_v3", None, _DEEPSEEK, "text calls", True),
    Published("deepseekv3_v5", "deepseek_v31", "think", _DEEPSEEK, "text calls", True),
    Published("deepseekv4_1_flash", "deepseek_v41", "think", _DEEPSEEK, thinks=True),
    Published("gptoss", "openai", "openai_gptoss", "<|call|>", "reasoning call"),
    Published("gemma4", "gemma4", "gemma4", "<|tool_response>", "reasoning calls"),
    Published("lfm2_2_5_v3", "lfm2", "think", _IM),
    Published("olmo3_instruct", "olmo3", None, "</s>", "text calls"),
    Published("lc/mistralai-Mistral-Nemo-Instruct-2407", "mistral", None, "</s>", "calls"),
    Published("lc/Mistral-Small-3.2-24B-Instruct-2506", "mistral", None, "</s>", "calls"),
    Published("lc/moonshotai-Kimi-K2", "kimi_k2", None, _IM, "text calls"),
    Published("lc/MiniMax-M2", "minimax_m2", "think", "[e~["),
    Published("lc/ibm-granite-granite-4.0", "hermes", None, "<|end_of_text|>", "text calls"),
    Published("lc/ByteDance-Seed-OSS", "seed_oss", "seed_oss", "<seed:eos>"),
    Published("lc/deepseek-ai-DeepSeek-V3.2", "deepseek_v32", "think", _DEEPSEEK, thinks=True),
    Published("lc/deepseek-ai-DeepSeek-V4", "deepseek_v4", "think", _DEEPSEEK, thinks=True),
    Published("axolotl/llama4", "llama4_pythonic", None, "<|eot|>", "calls"),
    Published("axolotl/jamba", "jamba", None, "<|eom|>", "calls"),
]
