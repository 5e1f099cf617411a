"""Reads the keys of a `quantization_config`, and refuses by name those that cannot be followed."""

import re
from typing import Any

from baton.proto.errors import SetupError

# Makers add many keys that only record how a checkpoint was made, so unread keys are ignored.
# The exceptions name a feature that changes what the stored numbers mean: a rotation or another
# transform, sparsity, a kernel's own packing, a correcting adapter, or another kind of scale.
_CHANGES_NUMBERS = re.compile(
    r"rotat|hadamard|transform(?!ers)|spars|marlin|bitblas|adapter|mxfp|nvfp"
    r"|scale_semantics|store_dtype"
)


class ConfigKeys:
    """A JSON object whose keys are removed as they are read. `where` names it in errors."""

    def __init__(self, config: Any, where: str) -> None:
        if not isinstance(config, dict):
            raise SetupError(f"{where} is not a JSON object")
        self._unread, self._where = dict(config), where

    def take(self, key: str, default: Any = None) -> Any:
        """The value of `key`, with text in lower case, or `default` if it is absent or null."""
        value = self._unread.pop(key, None)
        return default if value is None else value.lower() if isinstance(value, str) else value

    def one_of(self, key: str, *known: Any) -> Any:
        """The value of `key`, which must be among `known`. The first of them is the default."""
        if (value := self.take(key, known[0])) not in known:
            only = ", ".join(str(each) for each in known if each is not None)
            raise self.refusal(key, value, f", only {only}" if only else "")
        return value

    def rename(self, **current_names: str) -> None:
        """Moves the values of older spellings to their current keys."""
        for old, current in current_names.items():
            if old in self._unread:
                self._unread.setdefault(current, self._unread.pop(old))

    def group_size(self, default: int) -> int:
        """How many inputs share a scale, where 0 is all."""
        size = self.take("group_size", default)
        if not isinstance(size, int) or not (size > 0 or size == -1):
            raise self.refusal("group_size", size)
        return max(size, 0)

    def block(self, key: str) -> tuple[int, int] | None:
        """The rows and columns that share a scale, if `key` gives them."""
        match value := self.take(key):
            case None:
                return None
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return rows, columns
        raise self.refusal(key, value)

    def refuse_unread_features(self) -> None:
        for key, value in self._unread.items():
            if value and _CHANGES_NUMBERS.search(key):
                raise self.refusal(key, value)

    def refusal(self, key: str, value: Any, hint: str = "") -> SetupError:
        return SetupError(f"{key} {value!r:.80} in {self._where} is not supported{hint}")
