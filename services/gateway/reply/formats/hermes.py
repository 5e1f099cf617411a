"""Hermes and Qwen: `<tool_call>{"name": "f", "arguments": {...}}</tool_call>` for each call."""

from baton.services.gateway.reply.formats.base import ToolFormat

FORMAT = ToolFormat(
    name="hermes",
    template_hint="<tool_call>",
    start="<tool_call>",
    end="</tool_call>",
    before_calls="\n",
    between_calls="\n</tool_call>\n<tool_call>\n",
    after_calls="\n</tool_call>",
)
