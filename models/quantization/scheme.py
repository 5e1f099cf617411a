"""`Scheme`: how a matrix is quantised."""

from typing import NamedTuple


class Scheme(NamedTuple):
    """How a matrix is quantised. `rows` by `columns` weights share a scale, where 0 is all."""

    kind: str  # int4, int8, float8, mxfp4, nvfp4, nf4 or bnb_fp4
    rows: int
    columns: int
    act_order: bool = False
    w8a8: bool = False  # True if activations are quantised to the same type

    @property
    def bits(self) -> int:
        return int(self.kind[-1])

    @property
    def is_fp4(self) -> bool:
        """True if the codes are E2M1."""
        return self.kind in ("mxfp4", "nvfp4")

    @property
    def stored_bits(self) -> float:
        """About what a weight takes on a GPU. Most kinds have 32 bits of scale for 128 weights."""
        return self.bits + (16 / self.columns if self.kind == "nvfp4" else 0.25)


MXFP4, NVFP4, NF4 = Scheme("mxfp4", 1, 32), Scheme("nvfp4", 1, 16), Scheme("nf4", 1, 64)
# By the value of --quantization.
AT_LOAD = {"fp8": Scheme("float8", 1, 0, w8a8=True), "bitsandbytes": NF4}
