"""Each GPU kernel beside its limit, at Llama-3-8B's shape in bfloat16, on random numbers.

    python -m benchmarks.kernels_speed [GROUP ...]

The groups are products, quantized, attention, prefixes, sampling, copies, steps, norm, rope,
activation, experts, lora, masks, accept and inputs. The default is all.

Everything is timed inside a CUDA graph, over more weights and KV than L2 holds. A limit is the
bytes that must move over this card's measured read rate, or the operations over cuBLAS's measured
rate for a large square, whichever takes longer; a short burst can beat the latter. It needs 30 GB.
"""

import sys
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.attention.plan import AttentionBatch, Scoring, Tiling
from baton.models.quantization.ggml_types import TYPES
from baton.models.quantization.rounding import round_to
from baton.models.quantization.scheme import MXFP4, NF4, NVFP4, Scheme
from benchmarks import kernels_small
from benchmarks.kernels_timing import (
    BLOCK_SIZE,
    DIM,
    HEADS,
    HIDDEN,
    INNER,
    KV_HEADS,
    LAYERS,
    POOL_BLOCKS,
    VOCAB,
    Card,
    Result,
    randn,
    time_calls,
)
from tests.kernels.support import make_batch, make_rows, make_samples
from tests.support.ggml import random_matrix

KV_BYTES = 2 * KV_HEADS * DIM * 2  # a token, a layer
WEIGHTS = {
    "qkv": ((HEADS + 2 * KV_HEADS) * DIM, HIDDEN),
    "out": (HIDDEN, HEADS * DIM),
    "gate_up": (2 * INNER, HIDDEN),
    "down": (HIDDEN, INNER),
}
SCHEMES = {
    "4 bits": Scheme("int4", 1, 128),
    "4 bits, act-order": Scheme("int4", 1, 128, act_order=True),
    "NF4": NF4,
    "NVFP4": NVFP4,
    "MXFP4": MXFP4,
    "int8": Scheme("int8", 1, 0),
    "fp8": Scheme("float8", 1, 0),
    "int8, W8A8": Scheme("int8", 1, 0, w8a8=True),
    "fp8, W8A8": Scheme("float8", 1, 0, w8a8=True),
    "fp8 by block, W8A8": Scheme("float8", 128, 128, w8a8=True),
}
GGUF_TYPES = ("Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q8_0")

Shapes = Sequence[tuple[int, int]]  # each row's new tokens and its context


class Bench(Card):
    def __init__(self) -> None:
        super().__init__()
        self.tiling = Tiling.fit(HEADS, KV_HEADS, self.properties.multi_processor_count)
        self.head = randn(VOCAB, HIDDEN, std=0.02)

    @cached_property
    def layers(self) -> list[dict[str, Tensor]]:
        return [
            {k: randn(*shape, std=0.015) for k, shape in WEIGHTS.items()} for _ in range(LAYERS)
        ]

    def attention_limit(self, shapes: Shapes, kv_bytes: int = KV_BYTES) -> float:
        pairs = sum(new * (context - (new - 1) / 2) for new, context in shapes)
        return self.limit(sum(context for _, context in shapes) * kv_bytes, 4 * pairs * HEADS * DIM)

    def paged(self, shapes: Shapes) -> tuple[AttentionBatch, list[Tensor]]:
        """A batch on shuffled blocks, and as many separate caches for it as the pool holds."""
        width = -(-max(context for _, context in shapes) // BLOCK_SIZE)
        table = torch.randperm(len(shapes) * width, dtype=torch.int32, device="cuda")
        tokens = sum(new for new, _ in shapes)
        bucket = tokens if shapes[0][0] <= 16 else 0  # prompts run outside graphs, unpadded
        batch = make_batch(shapes, self.tiling, table.view(-1, width), bucket)
        return batch, list(self.pool.split(len(table), dim=1)[: POOL_BLOCKS // len(table)][:LAYERS])

    def products(self) -> Iterator[Result]:
        def cublas(x: Tensor, weight: Tensor, gated: bool) -> Tensor:
            return self.kernels.activate(F.linear(x, weight)) if gated else F.linear(x, weight)

        def ours(x: Tensor, weight: Tensor, gated: bool) -> Tensor:
            return (
                self.kernels.gated_linear(x, weight)
                if gated
                else self.kernels.linear(x, weight, None)
            )

        for name, (outputs, inputs) in WEIGHTS.items():
            gated = name == "gate_up"
            for rows in (1, 16, 64, 80) + (2048, 8192) * gated:
                x, weights = randn(rows, inputs), [layer[name] for layer in self.layers[:16]]
                own, library = (
                    time_calls([partial(product, x, weight, gated) for weight in weights])
                    for product in (ours, cublas)
                )
                limit = self.limit(weights[0].nbytes, 2 * rows * outputs * inputs)
                yield Result(f"{name}, {rows} rows", own, limit, library)

    def quantized(self) -> Iterator[Result]:
        """Times a layer's four products with quantised weights, beside Baton's in bfloat16."""

        def random_like(name: str, weight: Tensor) -> Any:
            return random_matrix(name, *weight.shape, weight.dtype, weight.device)

        def products(layer: dict[str, Any], x: dict[int, Tensor]) -> None:
            for name, weight in layer.items():
                if name == "gate_up":
                    self.kernels.gated_linear(x[HIDDEN], weight)
                else:
                    self.kernels.linear(x[WEIGHTS[name][1]], weight, None)

        size, plain = sum(rows * columns for rows, columns in WEIGHTS.values()), self.layers[:4]
        forms = [(name, each.bits, partial(round_to, each)) for name, each in SCHEMES.items()]
        forms += [(name, TYPES[name], partial(random_like, name)) for name in GGUF_TYPES]
        for name, bits, quantize in forms:
            packed = [
                {k: self.kernels.pack_weight(quantize(w)) for k, w in layer.items()}
                for layer in plain
            ]
            for rows in (1, 16, 64, 256, 1024, 8192):
                x = {inputs: randn(rows, inputs) for inputs in (HIDDEN, INNER)}
                own, library = (
                    time_calls([partial(products, layer, x) for layer in layers], 5)
                    for layers in (packed, plain)
                )
                limit = self.limit(size * bits / 8, 2 * rows * size)
                yield Result(f"a layer in {name}, {rows} rows", own, limit, library)

    def attention(self) -> Iterator[Result]:
        decoding = [
            (1, 1, 1024),
            (1, 1, 32768),
            (16, 1, 1024),
            (16, 5, 1024),
            (64, 1, 2048),
            (256, 1, 1024),
        ]
        for rows, new, context in [*decoding, (4, 2048, 2048), (1, 8192, 8192), (1, 16384, 16384)]:
            shapes = [(new, context)] * rows
            batch, caches = self.paged(shapes)
            queries = randn(rows * new, HEADS, DIM)
            attend, library = self.kernels.paged_attention, None
            micros = time_calls(
                [partial(attend, queries, cache, batch, Scoring()) for cache in caches[:16]]
            )
            if new == context:
                dense = [randn(rows, heads, new, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS)]
                causal = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
                with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
                    library = time_calls([partial(causal, *dense)] * 16)
            name = f"attention, {rows} x {new} new of {context}"
            yield Result(name, micros, self.attention_limit(shapes), library)
            small = [cache.to(torch.float8_e4m3fn) for cache in caches]
            micros = time_calls(
                [partial(attend, queries, cache, batch, Scoring()) for cache in small]
            )
            yield Result(f"{name}, float8 KV", micros, self.attention_limit(shapes, KV_BYTES // 2))

    def prefixes(self) -> Iterator[Result]:
        """Times decodes after one prefix, beside the same rows when each reads it by itself."""
        for rows, prefix, own in (4, 512, 512), (8, 8192, 1024), (64, 8192, 1024), (256, 2048, 256):
            apart, caches = self.paged(shapes := [(1, prefix + own)] * rows)
            table, blocks = apart.block_table, prefix // BLOCK_SIZE
            table[1:, :blocks] = table[0, :blocks]
            shared = make_batch(
                shapes, self.tiling, table, rows, shared=[0, *[prefix] * (rows - 1)]
            )
            attend = partial(self.kernels.paged_attention, randn(rows, HEADS, DIM))
            together, alone = (
                time_calls([partial(attend, cache, batch, Scoring()) for cache in caches[:16]])
                for batch in (shared, apart)
            )
            limit = self.limit((prefix + rows * own) * KV_BYTES)
            yield Result(f"attention, {rows} x {own} after {prefix}", together, limit, alone)

    def sampling(self) -> Iterator[Result]:
        warm = {"temperature": 0.8}
        for count in (1, 64):
            logits, samples = randn(count, VOCAB, std=2), make_samples(range(count))
            for name, settings in [
                ("greedy", {}),
                ("temperature", warm),
                ("top-p 0.9", warm | {"top_p": 0.9}),
                ("top-k 50", warm | {"top_k": 50}),
            ]:
                # How often a draw is repeated depends on the noise, so vary the seeds.
                seeds = torch.arange(16 * count).view(16, count)
                tables = [make_rows(count, seed_low=seed, **settings) for seed in seeds]
                micros = time_calls(
                    [partial(self.kernels.sample, logits, t, samples) for t in tables]
                )
                yield Result(f"sampling, {count} rows, {name}", micros, self.limit(logits.nbytes))

    def copies(self) -> Iterator[Result]:
        cache = self.pool.view(LAYERS, 2, -1, KV_HEADS, BLOCK_SIZE, DIM)
        blocks = torch.randperm(cache.shape[2], device="cuda")[:256, None]
        slots = (blocks * BLOCK_SIZE + torch.arange(BLOCK_SIZE, device="cuda")).int()
        source, target = slots.view(2, -1)
        dense = self.kernels.gather(cache, source)
        plain = time_calls([dense.clone] * 4)
        for name, call in [
            ("gather", partial(self.kernels.gather, cache, source)),
            ("scatter", partial(self.kernels.scatter, cache, target, dense)),
            ("copy_slots", partial(self.kernels.copy_slots, cache, source, cache, target)),
        ]:
            micros = time_calls([call] * 4)
            yield Result(
                f"{name}, {len(source)} tokens", micros, self.limit(2 * dense.nbytes), plain
            )

    def forward(self, x: Tensor, batch: AttentionBatch, caches: list[Tensor], last: int) -> Tensor:
        """Runs all layers, and returns the logits of the `last` tokens."""
        kernels, residual, positions = self.kernels, None, batch.positions
        for index, layer in enumerate(self.layers):
            cache = caches[index % len(caches)]
            x, residual = kernels.add_norm(x, residual, self.gain, None, 1e-5)
            x = kernels.linear(x, layer["qkv"], None)
            x = kernels.rope_and_store(x, self.rotations, positions, positions, cache)
            x = kernels.linear(
                kernels.paged_attention(x, cache, batch, Scoring()), layer["out"], None
            )
            x, residual = kernels.add_norm(x, residual, self.gain, None, 1e-5)
            x = kernels.linear(kernels.gated_linear(x, layer["gate_up"]), layer["down"], None)
        x, _ = kernels.add_norm(x, residual, self.gain, None, 1e-5)
        return kernels.linear(x[-last:], self.head, None)

    def step(self, rows: int, new: int, context: int) -> Result:
        """Times a whole step: all layers, the head and greedy sampling."""
        shapes, tokens = [(new, context)] * rows, rows * new
        sampled = rows if new == context else tokens
        x, paged = randn(tokens, HIDDEN), self.paged(shapes)
        state = make_rows(1), make_samples([0] * sampled)
        micros = time_calls([lambda: self.kernels.sample(self.forward(x, *paged, sampled), *state)])
        size = sum(outputs * inputs for outputs, inputs in WEIGHTS.values())
        layer = self.limit(2 * size, 2 * tokens * size) + self.attention_limit(shapes)
        limit = LAYERS * layer + self.limit(self.head.nbytes, 2 * sampled * self.head.numel())
        return Result(f"step, {rows} x {new} new of {context}", micros, limit)

    def steps(self) -> Iterator[Result]:
        for rows, new in [(1, 1), (1, 5), (16, 1), (16, 5), (256, 1)]:
            yield self.step(rows, new, 1024)
        yield self.step(64, 1, 2048)
        yield self.step(4, 2048, 2048)
        yield self.step(1, 16384, 16384)


def main(groups: Sequence[str]) -> None:
    large = Bench.products, Bench.quantized, Bench.attention, Bench.prefixes, Bench.sampling
    every = *large, Bench.copies, Bench.steps, *kernels_small.GROUPS
    known = {group.__name__: group for group in every}
    if not set(groups) <= set(known) or not torch.cuda.is_available():
        sys.exit(f"This needs a GPU, and takes any of: {', '.join(known)}")
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    bench = Bench()
    rates = f"{bench.bytes_a_micro / 1e3:.0f} GB/s, {bench.flops_a_micro / 1e6:.0f} TFLOP/s"
    print(f"{bench.properties.name}: {rates}\n")
    print("| Work | µs | Limit, µs | Share of the limit | Library, µs |\n|---|---|---|---|---|")
    for group in groups or known:
        for name, micros, limit, library in known[group](bench):
            other = f"{library:,.1f}" if library else ""
            print(
                f"| {name} | {micros:,.1f} | {limit:,.1f} | {limit / micros:.0%} | {other} |",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
