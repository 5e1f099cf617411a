"""Finds the `cache_control` marks of a Messages request, wherever they stand."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

_SECONDS = {"5m": 300.0, "1h": 3600.0}


class CacheControl(Struct):
    ttl: Literal["5m", "1h"] | None = None


class _Marked(Struct):
    """A tool, a message or a block."""

    cache_control: CacheControl | None = None

    def controls(self) -> Iterator[CacheControl | None]:
        yield self.cache_control


class _Block(_Marked):
    content: str | list[_Marked] | None = None

    def controls(self) -> Iterator[CacheControl | None]:
        yield self.cache_control
        for block in self.content if isinstance(self.content, list) else ():
            yield from block.controls()


class _Message(_Block):
    content: str | list[_Block] | None = None  # type: ignore[assignment]


class CacheControls(_Marked):
    system: str | list[_Marked] = ""
    tools: list[_Marked] = []
    messages: list[_Message] = []

    @property
    def seconds(self) -> float:
        """The longest lifetime that is asked for, or 0."""
        system = self.system if isinstance(self.system, list) else []
        places = (self, *system, *self.tools, *self.messages)
        controls = (control for place in places for control in place.controls() if control)
        return max((_SECONDS[control.ttl or "5m"] for control in controls), default=0)
