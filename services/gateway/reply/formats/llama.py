"""Llama 3 and 4: JSON objects, or a list of Python calls, with or without a marker."""

from dataclasses import replace

from baton.services.gateway.reply.formats.base import PYTHON, Layout, ToolFormat

_JSON = Layout(call="{object}", separator="; ", arguments_key="parameters", is_bare=True)
_PYTHON = Layout(
    opening="[", call="{name}{arguments}", separator=", ", closing="]", syntax=PYTHON, is_bare=True
)
_START, _END = "<|python_start|>", "<|python_end|>"

# What a grammar makes a model write that has no format of its own.
PLAIN_JSON = ToolFormat(name="json", layouts=(_JSON,))

FORMATS = [
    ToolFormat(
        name="llama3_json",
        template_hint='"parameters": ',
        token_hint="<|python_tag|>",
        priority=-2,  # other models have both hints too
        layouts=(_JSON, replace(_JSON, opening="<|python_tag|>", is_bare=False)),
    ),
    ToolFormat(
        name="pythonic",
        template_hint=r"\[func_name1\(",
        priority=-1,
        layouts=(_PYTHON, replace(_PYTHON, opening="<|python_tag|>[", is_bare=False)),
    ),
    ToolFormat(
        name="llama4_pythonic",
        aliases=("llama4_json",),
        template_hint=r"<\|header_start\|>",
        layouts=(
            _PYTHON,
            _JSON,
            replace(_PYTHON, opening=_START + "[", closing="]" + _END, is_bare=False),
            replace(_JSON, opening=_START, closing=_END, is_bare=False),
            replace(_JSON, opening=_START + _END, separator="", is_bare=False),  # the template's
        ),
    ),
]
