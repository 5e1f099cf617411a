"""Mistral: `[TOOL_CALLS][{"name": "f", "arguments": {...}}]` or `[TOOL_CALLS]f[ARGS]{...}`."""

from baton.services.gateway.reply.formats.base import ToolFormat

FORMAT = ToolFormat(
    name="mistral",
    template_hint="[TOOL_CALLS]",
    start="[TOOL_CALLS]",
    before_calls="[",
    between_calls=", ",
    after_calls="]",
)
