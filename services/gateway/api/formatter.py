"""The interfaces through which each protocol writes a run's output."""

from typing import Protocol, runtime_checkable

from baton.services.gateway.errors import ApiError
from baton.services.gateway.request import Delta


class PlainText(str):
    """A response's body that is sent as it is, and not as JSON."""


class Formatter(Protocol):
    """Writes a run's output in one protocol's form."""

    def response(self, choices: list[Delta]) -> object:
        """The body when not streaming, from one delta for each choice. It may hold lazy arrays."""


@runtime_checkable
class StreamFormatter(Formatter, Protocol):
    """A formatter that can also stream. Each method returns server-sent events."""

    def chunk(self, delta: Delta) -> bytes: ...

    def end(self) -> bytes: ...

    def error_event(self, error: ApiError) -> bytes:
        """The events that end a failed stream, in place of `end`."""
