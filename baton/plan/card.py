"""The simulated hardware: a model of Llama-3.1-8B's shape, in bfloat16 on an H100 80GB.

The times are fitted to the steps and the attention that `benchmarks/kernels_speed.py` measures.
"""

from baton.engine.scheduling.budget import Budget
from baton.engine.speculation.costs import Curve
from baton.proto.steps import Span

CONTEXT = 131_072
BLOCK_SIZE, BLOCKS, ROWS = 16, 26_000, 256
KV_BYTES_A_TOKEN = 128 * 1024
PREFILL_RATE = 44_000.0
BUDGET = Budget(tokens=8192, samples=2 * ROWS, tokens_beside_decodes=1024, attention_parity=21_000)

# A step's seconds without attention, by the number of its tokens.
_PRODUCTS = Curve({1: 5.44e-3, 16: 5.57e-3, 64: 5.68e-3, 256: 7.58e-3, 8192: 176.2e-3})
_SECONDS_A_KEY_READ = 45e-9
_SECONDS_A_QUERY_AND_KEY = 1.08e-9


def step_seconds(spans: list[Span]) -> float:
    tokens, attention = 0, 0.0
    for span in spans:
        tokens += span.count
        pairs = span.count * (span.context - span.count / 2)
        attention += max(_SECONDS_A_KEY_READ * span.context, _SECONDS_A_QUERY_AND_KEY * pairs)
    return float(_PRODUCTS(tokens)) + attention
