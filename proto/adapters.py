"""A LoRA adapter's weights, as the first rank sends them to the others, which read no files."""

from msgspec import Struct


class Factors(Struct, array_like=True):
    """An adapter's change to one module, `b @ a` and a bias, scaled and in the model's dtype."""

    layer: int  # -1 outside the layers
    module: str
    rank: int  # 0 if only the bias changes
    a: bytearray  # [rank, inputs]; for a layer's routed experts, that for each in turn
    b: bytearray  # [outputs, rank]; likewise
    bias: bytearray  # [outputs], or empty
    replaces_bias: bool  # True if `bias` stands in for the model's own; else it is added


class Install(Struct, array_like=True):
    """Loads an adapter into a slot on the device, in place of whichever was there."""

    slot: int
    factors: list[Factors]
