"""One file for each way in which models write tool calls or reasoning.

Each file defines `FORMAT`, a `ToolFormat` or a `ReasoningFormat`, and is found by being here. The
flags' choices are in `services/common/settings.py`.
"""

import importlib
import pkgutil

from baton.services.gateway.reply.formats.base import ReasoningFormat, ToolFormat

_FORMATS = [
    importlib.import_module(f"{__name__}.{module.name}").FORMAT
    for module in pkgutil.iter_modules(__path__)
    if module.name != "base"
]
TOOL_FORMATS = {each.name: each for each in _FORMATS if isinstance(each, ToolFormat)}
REASONING_FORMATS = {each.name: each for each in _FORMATS if isinstance(each, ReasoningFormat)}


def find_tool_format(name: str, template: str) -> ToolFormat | None:
    """The format called `name`, or for "auto" the one that the chat template uses."""
    if name != "auto":
        return TOOL_FORMATS.get(name)
    matches = (each for each in TOOL_FORMATS.values() if each.template_hint in template)
    return max(matches, key=lambda each: each.priority, default=None)


def find_reasoning_format(name: str, template: str) -> ReasoningFormat | None:
    """The format called `name`, or for "auto" the one that the chat template uses."""
    if name != "auto":
        return REASONING_FORMATS.get(name)
    return next((each for each in REASONING_FORMATS.values() if each.end in template), None)
