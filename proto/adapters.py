"""An adapter's weights on their way to the ranks, none of which reads its files."""

from msgspec import Struct


class Factors(Struct, array_like=True):
    """An adapter's change to one projection, `b @ a`, in the model's type and with its scale."""

    layer: int
    module: str
    rank: int
    a: bytearray  # [rank, inputs]
    b: bytearray  # [outputs, rank]


class Install(Struct, array_like=True):
    """An adapter takes over a slot on the device."""

    slot: int
    factors: list[Factors]
