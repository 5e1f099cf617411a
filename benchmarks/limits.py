"""The card's limit for each serving workload of docs/performance.md: `python -m benchmarks.limits`.

It counts only products, attention and reads of memory, one after another, at measured rates.
"""

import tempfile

from baton.plan.cards import CARDS
from baton.plan.roofline import Roofline
from baton.plan.shape import read_shape
from benchmarks.plan_check import MEASURED
from tests.support.shapes import write_config

BYTES_A_SECOND = {"H100": 3107e9, "H200": 4458e9}
# FLOP/s on an H100, whose arithmetic the H200 shares: of cuBLAS, of torch's `_scaled_mm` in FP8,
# and of cuDNN's causal attention over 2,048 and 8,192 tokens.
PRODUCTS, FP8_PRODUCTS, SHORT_ATTENTION, LONG_ATTENTION = 685e12, 1303e12, 395e12, 582e12


class Limits:
    """Seconds for one shape on one card."""

    def __init__(self, shape, card):
        self.shape, self.bandwidth = shape, BYTES_A_SECOND[card]
        self.sequence_bytes = Roofline(shape, CARDS[card]).sequence_bytes
        active = shape.dense_parameters + shape.routed_share * shape.routed_parameters
        self.token = 2 * active / (FP8_PRODUCTS if shape.eight_bit else PRODUCTS)

    def prompt(self, tokens):
        keys = ((a, min(tokens / 2, a.window or tokens)) for a in self.shape.attention)
        flops = sum(4 * a.layers * a.heads * a.width * each for a, each in keys)
        return tokens * (
            self.token + flops / (LONG_ATTENTION if tokens > 4096 else SHORT_ATTENTION)
        )

    def state(self, context):
        """To read all that one sequence keeps, and to write its recurrent state back."""
        return (self.sequence_bytes(context) + self.shape.state_bytes) / self.bandwidth

    def step(self, sequences, context):
        """A step of decodes alone, whose tokens choose their experts evenly."""
        shape = self.shape
        experts = shape.routed_bytes * (1 - (1 - shape.routed_share) ** sequences)
        weights = shape.dense_bytes + experts + 2 * shape.head_parameters
        return weights / self.bandwidth + sequences * self.state(context)

    def figures(self):
        gap = self.step(64, 2048 + 256)
        # In `throughput`, decodes can always share the read of the weights with a prompt.
        request = self.prompt(1024) + 256 * (self.token + self.state(1024 + 128))
        return {
            "single, ms": 1000 * self.step(1, 1024 + 128),
            "prefill, tokens/s": 2048 / self.prompt(2048),
            "long, ms": 1000 * self.prompt(16384),
            "decode, gap in ms": 1000 * gap,
            "decode, output/s": 64 * 512 / (64 * self.prompt(2048) + 512 * gap),
            "throughput, output/s": 256 / request,
        }


if __name__ == "__main__":
    for name, quantization, card in MEASURED:
        with tempfile.TemporaryDirectory() as folder:
            figures = Limits(read_shape(write_config(folder, name), quantization), card).figures()
        print(f"{name}, {quantization or 'as published'}, {card}")
        print("  " + "; ".join(f"{label} {value:,.5g}" for label, value in figures.items()))
