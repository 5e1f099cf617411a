"""The cards that `baton plan` knows by name, with the figures of their makers' data sheets."""

from typing import NamedTuple


class Card(NamedTuple):
    name: str
    memory_gb: float  # as cards are named, in units of 2^30 bytes
    bandwidth_gbs: float  # of its memory
    tflops: float  # of dense 16-bit products
    peer_gbs: float = 32  # to the other cards of a worker, in one direction; the default is PCIe 4
    eight_bit: bool = False  # True if Baton multiplies 8-bit activations on it by default


CARDS = {
    card.name: card
    for card in (
        Card("H100", 80, 3350, 989, 450, eight_bit=True),
        Card("H200", 141, 4800, 989, 450, eight_bit=True),
        Card("A100", 80, 2039, 312, 300),
        Card("A100-40GB", 40, 1555, 312, 300),
        # With error correction on, these three have a sixteenth less memory than their names say.
        Card("L40S", 45, 864, 362),
        Card("L4", 22.5, 300, 121),
        Card("A10", 22.5, 600, 125),
        Card("RTX4090", 24, 1008, 165),
    )
}
