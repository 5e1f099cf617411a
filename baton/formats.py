"""What a plug-in needs to describe how a model writes tool calls or reasoning."""

from baton.services.gateway.reply.formats.base import (
    JSON,
    PYTHON,
    Layout,
    ReasoningFormat,
    Tags,
    ToolFormat,
)

__all__ = ["JSON", "PYTHON", "Layout", "ReasoningFormat", "Tags", "ToolFormat"]
