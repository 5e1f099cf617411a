"""`Scheme`: how a matrix is quantised."""

from typing import NamedTuple


class Scheme(NamedTuple):
    """`rows` by `columns` weights share a scale, where 0 is all."""

    kind: str  # int4, int8, float8 or mxfp4
    rows: int
    columns: int
    act_order: bool = False
    w8a8: bool = False  # True if activations are quantised to the same type

    @property
    def bits(self) -> int:
        return 4 if self.kind in ("int4", "mxfp4") else 8
