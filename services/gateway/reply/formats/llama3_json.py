"""Llama 3: `{"name": "f", "parameters": {...}}`, with or without `<|python_tag|>` before it."""

from baton.services.gateway.reply.formats.base import ToolFormat

FORMAT = ToolFormat(
    name="llama3_json",
    template_hint='"parameters": ',
    priority=-1,  # other templates contain the hint too, where they describe the tools
    start="<|python_tag|>",
    start_is_optional=True,
    between_calls="; ",
    arguments_key="parameters",
)
