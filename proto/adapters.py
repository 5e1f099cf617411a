"""A LoRA adapter's weights, as the first rank sends them to the others, which read no files."""

from msgspec import Struct


class Factors(Struct, array_like=True):
    """An adapter's change to one projection, `b @ a`, already scaled and in the model's dtype."""

    layer: int
    module: str
    rank: int
    a: bytearray  # [rank, inputs]
    b: bytearray  # [outputs, rank]


class Install(Struct, array_like=True):
    """Loads an adapter into a slot on the device, in place of whichever was there."""

    slot: int
    factors: list[Factors]
