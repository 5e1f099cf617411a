"""Compiles what the Triton kernels would launch on a given card, with no card.

`python -m tests.kernels.offline_compiler 90` prints a JSON line for each variant. An AMD
card is named like `gfx942`.
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from baton.kernels.attention.merge_triton import blend
from baton.kernels.attention.packed import Bounds
from baton.kernels.attention.plan import Scoring, Tiling
from baton.kernels.attention.ranged import KeyRanges
from baton.kernels.attention.rope import HeadNorm
from baton.kernels.backend import deterministic_kernels, triton_kernels
from baton.kernels.experts.moe import Experts
from baton.kernels.experts.routing import Router
from baton.kernels.latent.attention import LatentWeights
from baton.kernels.latent.plan import LatentTiling
from baton.kernels.linear.lora import Stack, plan_tiles
from baton.kernels.linear.mxfp4 import Mxfp4
from baton.kernels.linear.packed import Packed
from baton.kernels.linear.w8a8 import W8A8
from baton.kernels.overlap_triton import has_little_shared_memory
from baton.kernels.recurrent.delta import DeltaMemory, DeltaWeights
from baton.kernels.recurrent.plan import RecurrentBatch
from baton.kernels.recurrent.ssm import SsmInputs, SsmWeights
from tests.kernels.latent.support import make_latent_batch
from tests.kernels.support import make_batch, make_rows, make_samples

META = torch.device("meta")


class AbsentCard:
    def __init__(self, architecture):
        backend, lanes = ("hip", 64) if isinstance(architecture, str) else ("cuda", 32)
        self.target = GPUTarget(backend, architecture, lanes)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(architecture):
    """Returns a dictionary that fills with the compiled variants."""
    variants, run = {}, triton.JITFunction.run

    def compile_only(function, *args, warmup, **options):
        kernel = run(function, *args, warmup=True, **options)
        variants[kernel.hash] = kernel

    triton.runtime.driver.set_active(AbsentCard(architecture))
    triton.JITFunction.run = compile_only
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(multi_processor_count=132)
    return variants


def empty(*shape, dtype=None):
    """By default in the 16-bit type that the engine takes on this card."""
    is_turing = triton.runtime.driver.active.get_current_target().arch == 75
    half = torch.float16 if is_turing else torch.bfloat16
    return torch.empty(shape, dtype=dtype or half, device=META)


def attend(kernels, rows, shapes, dim=128, dtype=None, stored=None, **scoring):
    tiling = Tiling.fit(32, 8, 132, has_little_shared_memory(META))
    batch = make_batch(shapes, tiling, rows.block_table)
    queries = empty(len(batch.positions), 48, dim, dtype=dtype)[:, :32]
    kernels.paged_attention(
        queries, empty(2, 64, 8, 16, dim, dtype=stored or dtype), batch, Scoring(**scoring)
    )


def step(kernels, tokens, skew=0):
    """Every kernel at Llama-3-8B's shape. `skew` shifts the vectors that the host uploads."""
    rows, vector = make_rows(4, device=META), empty(tokens + skew, dtype=torch.int32)[skew:]
    samples = make_samples([0], device=META)._make([vector] * 4)
    x, cache = empty(tokens, 4096), empty(32, 2, 64, 8, 16, 128)
    kernels.prepare_inputs(rows, vector, vector, 16)
    kernels.add_norm(x, None, empty(4096), None, 1e-5)
    kernels.add_norm(x, x, empty(4096), None, 1e-5)
    qkv = kernels.linear(x, empty(6144, 4096), None)
    kernels.rope_and_store(qkv, empty(64, 128, dtype=torch.float32), vector, vector, cache[0])
    attend(kernels, rows, [(tokens, 2048), (1, 9000), (20, 20)])
    kernels.linear(x, empty(4096, 4096), None)
    kernels.linear(kernels.gated_linear(x, empty(28672, 4096)), empty(4096, 14336), None)
    kernels.activate(empty(tokens, 28672))
    kernels.sample(kernels.linear(x, empty(128256, 4096), None), rows, samples)
    kernels.processed_logits(empty(tokens, 128256), rows, samples)
    kernels.mask_logits(empty(tokens, 128256), empty(8, 4008, dtype=torch.int32), vector)
    kernels.accept(vector, rows, samples)
    kernels.scatter(cache, vector, kernels.gather(cache, vector))
    some_heads = cache[:, :, :, : 8 - 7 * skew]  # as between unequal degrees
    kernels.copy_slots(some_heads, vector, some_heads, vector)
    out, totals = empty(32, 32, 128), empty(32, 32, dtype=torch.float32)
    blend(out, out.float(), totals, (out, totals), first=not skew, last=bool(skew))


def use_float8(kernels):
    cache, vector = (
        empty(32, 2, 64, 8, 16, 128, dtype=torch.float8_e4m3fn),
        empty(4, dtype=torch.int32),
    )
    rotations = empty(64, 128, dtype=torch.float32)
    kernels.rope_and_store(empty(4, 6144), rotations, vector, vector, cache[0])
    attend(kernels, make_rows(4, device=META), [(1, 99), (20, 20)], stored=cache.dtype)
    kernels.copy_slots(cache, vector, cache, vector)


def use_encoder(kernels, tokens, dim=64, dtype=None, window=0, reach=0):
    qkv = empty(tokens, 3, 12, dim, dtype=dtype).unbind(1)
    bounds = Bounds(*empty(2, tokens, dtype=torch.int32))
    bias = empty(12, 2 * reach + 1, dtype=torch.float32) if reach else None
    kernels.packed_attention(*qkv, bounds, dim**-0.5, window, bias)


def use_other_families(kernels):
    rows, shapes = make_rows(4, device=META), [(1, 99), (20, 20)]
    attend(kernels, rows, shapes, window=4096)
    attend(kernels, rows, shapes, 256, window=4096, cap=50, scale=0.07)
    attend(kernels, rows, shapes, slopes=empty(32, dtype=torch.float32))
    x, vector, wide = (
        empty(4, 6144),
        empty(4, dtype=torch.int32),
        empty(2, 128, dtype=torch.float32),
    )
    kernels.rope_and_store(x, wide, vector, vector, empty(2, 64, 8, 16, 128), HeadNorm(wide, 1e-6))
    kernels.add_norm(x, x, empty(6144), empty(6144), 1e-5)
    for function in ("gelu", "gelu_tanh", "relu"):
        kernels.activate(x, function, function == "gelu_tanh")


def use_attention_traits(kernels):
    """Those of gpt-oss, Llama 4, MiniMax M2 and Gemma 4."""
    rows, shapes = make_rows(4, device=META), [(1, 99), (20, 20)]
    attend(kernels, rows, shapes, 64, window=128, sinks=empty(32, dtype=torch.float32))
    attend(kernels, rows, shapes, window=8192, chunked=True)
    if not has_little_shared_memory(META):
        attend(kernels, rows, shapes, 512, scale=1)
    x, vector = empty(4, 8192), empty(4, dtype=torch.int32)
    gains, squares = (empty(*shape, dtype=torch.float32) for shape in ((3, 512), (4, 2)))
    cache, wide = empty(2, 64, 8, 16, 128), empty(2, 64, 4, 16, 512)
    kernels.rope_and_store(x, None, vector, vector, cache, None, (0.1, 8192, 1))
    kernels.rope_and_store(x, gains, vector, vector, cache, HeadNorm(gains, 1e-6, squares))
    kernels.rope_and_store(x, gains, vector, vector, wide, HeadNorm(gains, 1e-6))
    kernels.rope_and_store(x, gains, vector, vector, wide[:, :, :0], HeadNorm(gains[:1], 1e-6))


def use_cross_attention(kernels, heads, kv_heads, dim, dtype=None, biases=None):
    tiling = Tiling.fit(heads, kv_heads, 132, has_little_shared_memory(META))
    batch = make_batch([(1, 99), (20, 20)], tiling, make_rows(4, device=META).block_table)
    queries, cache = (
        empty(21, heads, dim, dtype=dtype),
        empty(2, 64, kv_heads, 16, dim, dtype=dtype),
    )
    ranges = KeyRanges(batch.positions, batch.positions)
    kernels.ranged_attention(queries, cache, batch, ranges, 1, biases)


def mix(kernels, tokens, dtype=None):
    """At the shape of Qwen3-30B-A3B."""
    weights = (empty(128, *shape, dtype=dtype) for shape in ((1536, 2048), (2048, 768)))
    x, logits = empty(tokens, 2048, dtype=dtype), empty(tokens, 128, dtype=dtype)
    kernels.mix_experts(x, logits, Experts(*weights, 0, Router(8, True)))


def use_other_experts(kernels, tokens):
    """gpt-oss-20b, and half of the experts of a model like DeepSeek V3 with adapters."""

    def mxfp4(outputs):
        words, scales = (empty(32, 23, outputs, *each, dtype=torch.int32) for each in ([16], []))
        return Mxfp4(words, scales, empty(32, outputs, dtype=torch.float32), (32, outputs, 2880))

    biases = empty(32, 5760), empty(32, 2880)
    experts = Experts(mxfp4(5760), mxfp4(2880), 0, Router(4, True), "silu", 7.0, *biases)
    kernels.mix_experts(empty(tokens, 2880), empty(tokens, 32), experts)

    weights, vector = (
        (empty(128, 512, 7168), empty(128, 7168, 256)),
        empty(256, dtype=torch.float32),
    )
    lora = [
        Stack(
            empty(1024, rank, inputs), empty(1024, outputs, rank), empty(1024, outputs), (outputs,)
        )
        for rank, (_, outputs, inputs) in zip((32, 16), (w.shape for w in weights), strict=True)
    ]
    experts = Experts(*weights, 128, Router(8, True, True, vector, 8, 4, 2, vector), lora=lora)
    tiles = empty(*plan_tiles(np.arange(tokens) % 9).shape, dtype=torch.int32)
    kernels.mix_experts(
        empty(tokens, 7168), empty(tokens, 256, dtype=torch.float32), experts, tiles
    )


def adapt(kernels, tokens, rank=16, dtype=None):
    tiles = empty(*plan_tiles(np.arange(tokens) % 9).shape, dtype=torch.int32)
    for inputs, *widths in (4096, 4096, 1024, 1024), (4096, 14336, 14336), (14336, 4096):
        shapes = (8, len(widths) * rank, inputs), (8, sum(widths), rank), (8, sum(widths))
        stack = Stack(*(empty(*shape, dtype=dtype) for shape in shapes), tuple(widths))
        x, y = (empty(tokens, size, dtype=dtype) for size in (inputs, sum(widths)))
        kernels.add_adapters(y, x, stack, tiles, len(widths) == 2)


def packed(kind, matrices, outputs, inputs, slab=128):
    """Small slabs come with an order."""
    words = (matrices, inputs // 128, outputs, 4 * int(kind[-1]))
    shapes = (words, (matrices, inputs // slab, outputs), (matrices, inputs), (512,))
    words, scales, order, arrivals = (empty(*shape, dtype=torch.int32) for shape in shapes)
    order = order if slab < 128 else None
    return Packed(words, scales, order, arrivals, kind, (matrices, outputs, inputs))


def use_quantized(kernels, tokens):
    x = empty(tokens, 4096)
    kernels.linear(x, packed("int4", 1, 4096, 4096), None)
    kernels.gated_linear(x, packed("float8", 1, 28672, 4096))
    kernels.gated_linear(x, packed("int8", 1, 28672, 4096, slab=16))
    weights = packed("int8", 128, 1536, 2048), packed("int4", 128, 2048, 768, slab=16)
    kernels.mix_experts(
        empty(tokens, 2048), empty(tokens, 128), Experts(*weights, 0, Router(8, True))
    )


def use_gguf(kernels, tokens):
    """The kinds that have offsets. Q6_K, in slabs of 16, needs the most shared memory."""
    x = empty(tokens, 4096)
    kernels.gated_linear(x, packed("affine4", 1, 28672, 4096, slab=32))
    kernels.gated_linear(x, packed("affine6", 1, 28672, 4096, slab=16))
    weights = packed("affine8", 128, 1536, 2048, slab=16), packed("affine5", 128, 2048, 768, 32)
    kernels.mix_experts(
        empty(tokens, 2048), empty(tokens, 128), Experts(*weights, 0, Router(8, True))
    )


def use_tables(kernels, tokens):
    """NF4 and NVFP4, with two slabs in each word of scales."""
    x = empty(tokens, 4096)
    kernels.gated_linear(x, packed("nf4", 1, 28672, 4096))
    kernels.gated_linear(x, packed("fp4", 1, 28672, 4096, slab=32))
    weights = packed("fp4", 128, 1536, 2048, slab=32), packed("nf4", 128, 2048, 768)
    kernels.mix_experts(
        empty(tokens, 2048), empty(tokens, 128), Experts(*weights, 0, Router(8, True))
    )


def use_w8a8(kernels, tokens):
    def weight(*shape, kind=torch.float8_e4m3fn, groups=1):
        scales = empty(*shape[:-2], groups, shape[-2], dtype=torch.float32)
        return W8A8(empty(*shape, dtype=kind), scales)

    x = empty(tokens, 4096)
    normed, _ = kernels.add_norm_quantize(x, x, empty(4096), None, 1e-5, torch.float8_e4m3fn)
    kernels.gated_linear(normed, weight(28672, 4096))
    kernels.linear(x, weight(4096, 4096, kind=torch.int8), empty(4096))
    kernels.linear(x, weight(6144, 4096, groups=32), None)
    weights = weight(128, 1536, 2048), weight(128, 2048, 768, groups=6)
    kernels.mix_experts(
        empty(tokens, 2048), empty(tokens, 128), Experts(*weights, 0, Router(8, True))
    )


def use_gated_delta(kernels):
    """At the shape of Qwen3.5-9B."""
    rows, planned = make_rows(4, device=META), empty(2, 7, dtype=torch.int32)
    spans = kernels.locate_spans(planned, rows, rows.block_table, planned[0], 16)
    x, rates = empty(90, 12352).split([12288, 64], dim=1)
    by_head, gain = empty(32, dtype=torch.float32), empty(128)
    weights = DeltaWeights(empty(8192, 4), by_head, by_head, gain, 1e-6, 128, 2)
    states = [empty(2, 9, *shape, dtype=torch.float32) for shape in ((16, 1536), (32, 128**2))]
    memory = DeltaMemory(*(state[0] for state in states), empty(1024, 8256))
    kernels.gated_delta(x, rates, weights, memory, RecurrentBatch(spans, spans, planned))
    kernels.save_snapshots(states[1], spans)


def use_latents(kernels, shapes, top_k=0, stored=None):
    """At the shape of DeepSeek V3 on eight ranks, or with `top_k` of V3.2."""
    card = Tiling.fit(1, 1, 132, has_little_shared_memory(META))
    table = make_rows(4, blocks=64, device=META).block_table
    batch = make_latent_batch(shapes, LatentTiling.fit(16, top_k, 0, card), table)
    tokens, rotations = len(batch.positions), empty(64, 64, dtype=torch.float32)
    cache, keys = empty(64, 16, 704, dtype=stored).split([576, 128], dim=2)
    kernels.store_latents(empty(tokens, 576), 1e-6, rotations, batch.positions, batch.rows, cache)
    if top_k:
        indexing = empty(tokens, 64, 128), empty(tokens, 64), rotations, keys
        batch.selected = kernels.select_keys(*indexing, batch)
    weights = LatentWeights(empty(16, 256, 512), 128, rotations, 0.1)
    for each in (weights, weights._replace(hides_first=True)):
        kernels.latent_attention(empty(tokens, 16, 192), cache, each, batch)


def use_state_space(kernels, heads, head_dim, groups, size, dtype=None):
    """Mamba-2, or Mamba if a head is one channel."""
    inner, shared, wide = heads * head_dim, groups * 2 * size, {"dtype": torch.float32}
    batch, channels = RecurrentBatch(*[empty(2, 11, dtype=torch.int32)] * 3), inner + shared
    widths = [inner, channels, heads]
    gate, x, dt = empty(90, sum(widths), dtype=dtype).split(widths, dim=1)
    records = empty(8, 2 * channels + heads, dtype=dtype).tensor_split([channels], dim=1)
    states = [empty(9, 1, width, **wide) for width in (3 * inner, 3 * shared, inner * size)]
    conv, by_head = (
        (empty(channels, 4, dtype=dtype), empty(channels, dtype=dtype)),
        empty(heads, **wide),
    )
    xbc = kernels.causal_conv(x, *conv, states[:2], records[0], batch)
    weights = SsmWeights(empty(heads, size if head_dim == 1 else 1, **wide), by_head, by_head, size)
    inputs = SsmInputs(*xbc.tensor_split([inner], dim=1), dt, gate)
    y = kernels.selective_scan(inputs, weights, states[2], records[1], batch)
    kernels.section_norm(y, [inner // groups] * groups, empty(inner, dtype=dtype), 1e-5)


def use_deterministic(sizes):
    kernels, rows = deterministic_kernels(torch.device("cuda")), make_rows(4, device=META)
    for tokens in sizes:
        step(kernels, tokens)
        kernels.log_softmax(empty(tokens, 128256))
        kernels.float32_linear(empty(tokens, 2048), empty(128, 2048, dtype=torch.float32))
        kernels.gated_linear(empty(tokens, 576), empty(3072, 576))
    shapes = [(1, 999), (20, 20)]
    attend(kernels, rows, shapes, 64, window=128, sinks=empty(32, dtype=torch.float32))
    attend(kernels, rows, shapes, 256, window=4096, cap=50)
    attend(kernels, rows, shapes, 128, torch.float32, slopes=empty(32, dtype=torch.float32))
    attend(kernels, rows, shapes, 512)


def main(architecture):
    if isinstance(architecture, str):
        torch.version.hip = "stand-in"  # before the kernels that look at it are imported
    variants, kernels = compile_instead_of_launching(architecture), triton_kernels()
    for tokens in (16, 32, 64, 128, 256, 2048):
        step(kernels, tokens)
        mix(kernels, tokens)
        use_other_experts(kernels, tokens)
        use_quantized(kernels, tokens)
        if architecture == 90:
            use_w8a8(kernels, tokens)
    for tokens in (16, 256, 2048):
        use_gguf(kernels, tokens)
        use_tables(kernels, tokens)
    mix(kernels, 1)  # as the engine's warm-up does, and few pairs have a tile of their own
    mix(kernels, 16, torch.float32)
    for tokens in (1, 512, 8192):
        use_other_experts(kernels, tokens)
    for tokens in (16, 2048):
        adapt(kernels, tokens)
        adapt(kernels, tokens, 128, torch.float32)
    for dim, dtype in [(256, None), (128, torch.float32)]:
        attend(kernels, make_rows(4, device=META), [(1, 99), (20, 20)], dim, dtype)
    use_other_families(kernels)
    use_attention_traits(kernels)
    for traits in ({}, {"window": 64}, {"reach": 128}, {"dim": 32, "dtype": torch.float32}):
        use_encoder(kernels, 128, **traits)
    use_cross_attention(kernels, 32, 8, 128)  # Mllama
    use_cross_attention(kernels, 8, 4, 256)  # a picture in Gemma
    use_cross_attention(kernels, 16, 16, 64, biases=empty(16, 129, dtype=torch.float32))  # T5
    use_gated_delta(kernels)
    use_state_space(kernels, 128, 64, 8, 128)  # Nemotron-H-8B
    use_state_space(kernels, 8192, 1, 1, 16)  # Jamba
    if architecture in (89, 90):
        use_float8(kernels)
        use_latents(kernels, [(1, 900), (20, 20)], stored=torch.float8_e4m3fn)
    for top_k in (0, 2048):
        use_latents(kernels, [(1, 900), (20, 20)], top_k)
    if architecture in (80, 89, 90):
        use_deterministic((16, 32, 64, 128, 256, 512, 2048))
    warmed = set(variants)
    if architecture in (80, 89, 90):
        use_deterministic((1, 80, 129, 300, 1025))
    for tokens in (1, 5, 17, 33, 80, 129, 300, 1025):
        step(kernels, tokens, skew=1)
        use_encoder(kernels, 128 * tokens)
        use_latents(kernels, [(tokens, 2**20 // 9), (tokens, tokens)])
        use_latents(kernels, [(tokens, 5000)], 2048)
        adapt(kernels, tokens)
        mix(kernels, tokens)
        use_other_experts(kernels, tokens)
        use_quantized(kernels, tokens)
        if architecture == 90:
            use_w8a8(kernels, tokens)
    for key, kernel in variants.items():
        facts = {"name": kernel.name, "shared": kernel.metadata.shared, "late": key not in warmed}
        print(json.dumps(facts))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1].isdecimal() else sys.argv[1])
