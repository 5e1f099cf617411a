"""Harmony, gpt-oss's format. `channels.py` reads it, so these layouts serve only grammars."""

from baton.services.gateway.reply.formats.base import Layout, ReasoningFormat, ToolFormat

START, CHANNEL, MESSAGE, CONSTRAIN = "<|start|>", "<|channel|>", "<|message|>", "<|constrain|>"
ENDS = ("<|end|>", "<|call|>", "<|return|>")
MARKERS = (START, CHANNEL, MESSAGE, CONSTRAIN, *ENDS)

_HINT = r"<\|channel\|>analysis"
_HEADERS = (
    "<|channel|>commentary to=functions.{name}",
    " to=functions.{name}<|channel|>commentary",
)

REASONING = ReasoningFormat(
    name="openai_gptoss",
    template_hint=_HINT,
    priority=1,
    start="<|channel|>analysis<|message|>",
    end="<|end|>",
)
TOOLS = ToolFormat(
    name="openai",
    template_hint=_HINT,
    priority=1,
    layouts=tuple(
        Layout(call=header + content_type + MESSAGE + "{arguments}")
        for header in _HEADERS
        for content_type in (" <|constrain|>json", " json", "")
    ),
)
FORMATS = [REASONING, TOOLS]
