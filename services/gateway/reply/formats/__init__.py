"""The ways in which models write tool calls and reasoning: a file for each family.

Each file lists its `ToolFormat`s and `ReasoningFormat`s in `FORMATS`, and is found by being here.
An installed package adds one as an entry point of the group `baton.formats`.
"""

import functools
import importlib
import pkgutil
import re
from collections.abc import Container
from importlib.metadata import entry_points
from typing import TypeVar

from baton.proto.errors import SetupError
from baton.services.gateway.reply.formats.base import Format, ReasoningFormat, ToolFormat

GROUP = "baton.formats"

_Format = TypeVar("_Format", bound=Format)


@functools.cache
def installed() -> tuple[Format, ...]:
    """Every format. The plug-ins come first, so that one can replace a format of the same name."""
    formats = []
    for entry in entry_points(group=GROUP):
        try:
            formats.append(entry.load())
            if not isinstance(formats[-1], ToolFormat | ReasoningFormat):
                raise TypeError("it is no ToolFormat or ReasoningFormat")
            re.compile(formats[-1].template_hint)
        except Exception as error:
            raise SetupError(f"the format {entry.value} cannot be loaded: {error!r}") from error
    for module in pkgutil.iter_modules(__path__):
        if module.name != "base":
            formats += importlib.import_module(f"{__name__}.{module.name}").FORMATS
    return tuple(formats)


def find_tool_format(
    name: str, template: str = "", tokens: Container[str] = ()
) -> ToolFormat | None:
    """The format called `name`, or for "auto" the one that the template or added tokens show."""
    return _find(ToolFormat, "--tool-call-parser", name, template, tokens)


def find_reasoning_format(
    name: str, template: str = "", tokens: Container[str] = ()
) -> ReasoningFormat | None:
    """Like `find_tool_format`. The name "off" gives None."""
    if name == "off":
        return None
    return _find(ReasoningFormat, "--reasoning-parser", name, template, tokens)


def _find(
    kind: type[_Format], flag: str, name: str, template: str, tokens: Container[str]
) -> _Format | None:
    formats = [each for each in installed() if isinstance(each, kind)]
    if name == "auto":
        found = [f for f in formats if f.template_hint and re.search(f.template_hint, template)]
        found = found or [each for each in formats if each.token_hint in tokens]
        return max(found, key=lambda each: each.priority, default=None)
    named = {alias: each for each in reversed(formats) for alias in (each.name, *each.aliases)}
    if name not in named:
        raise SetupError(
            f"{flag} {name[:100]} is not known. Leave it out to have the format recognised, "
            f"or give one of {', '.join(sorted(named))}"
        )
    return named[name]
