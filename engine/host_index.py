"""Which evicted blocks have a copy in host memory, and where. No tensors."""

from collections import OrderedDict
from collections.abc import Iterable

Key = tuple[bytes, ...]


class HostIndex:
    """A block is here or on the device, never both. Places are numbered from 1, as blocks are."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._empty = list(range(size, 0, -1))
        self._places: OrderedDict[Key, int] = OrderedDict()  # the oldest first

    def __contains__(self, key: Key) -> bool:
        return key in self._places

    def add(self, key: Key) -> tuple[int | None, Key | None]:
        """The place for it, if there is any, and the key that had to make way."""
        dropped = None
        if self._empty:
            self._places[key] = self._empty.pop()
        elif self._places:
            dropped, self._places[key] = self._places.popitem(last=False)
        return self._places.get(key), dropped

    def take(self, key: Key) -> int:
        """Its place, which nothing else gets until `vacate`."""
        return self._places.pop(key)

    def discard(self, keys: Iterable[Key]) -> None:
        for key in filter(self._places.__contains__, keys):
            self.vacate(self.take(key))

    def clear(self) -> list[Key]:
        """Returns the keys that were here."""
        self.discard(keys := list(self._places))
        return keys

    def vacate(self, place: int) -> None:
        self._empty.append(place)
