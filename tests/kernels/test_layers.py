"""The norm, the activation and RoPE, against `transformers` in float64."""

import pytest
import torch
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from baton.kernels.attention import rope
from tests.kernels.support import DEVICE, assert_close, ints, randn, strided


@pytest.mark.parametrize("hidden", [64, 576, 4096])
@pytest.mark.parametrize("has_residual", [False, True])
def test_add_rms_norm(kernels, dtype, hidden, has_residual):
    x, weight = randn(3, hidden, dtype=dtype) * 20, randn(hidden, dtype=dtype)
    x[1] *= 1e-4  # so that epsilon matters
    residual = x.flip(1) if has_residual else None
    normed, total = kernels.add_norm(x, residual, weight, None, 1e-5)

    reference = LlamaRMSNorm(hidden, eps=1e-5)
    reference.weight.data = weight.double()
    assert torch.equal(total, x + residual if has_residual else x)
    assert_close(normed, reference(total.double()))


def test_an_rms_norm_with_a_float32_weight(kernels, dtype):
    x, weight = randn(3, 96, dtype=dtype), randn(96)
    normed, _ = kernels.add_norm(x, None, weight, None, 1e-5)
    assert normed.dtype == dtype
    assert_close(normed, torch.rms_norm(x.double(), [96], weight.double(), 1e-5))


@pytest.mark.parametrize("hidden", [64, 576])
def test_add_layer_norm(kernels, dtype, hidden):
    x, residual = randn(2, 3, hidden, dtype=dtype) + 2
    weight, bias = randn(2, hidden, dtype=dtype)
    normed, total = kernels.add_norm(x, residual, weight, bias, 0.1)
    assert torch.equal(total, x + residual)
    exact = torch.layer_norm(total.double(), [hidden], weight.double(), bias.double(), 0.1)
    assert_close(normed, exact)


@pytest.mark.parametrize("function", ["silu", "gelu", "gelu_tanh", "relu"])
@pytest.mark.parametrize(("inner", "gated"), [(40, True), (2500, True), (2500, False)])
def test_activate(kernels, dtype, function, inner, gated):
    gate, up = randn(3, inner, dtype=dtype) * 4, randn(3, inner, dtype=dtype)
    exact = ACT2FN[function.replace("gelu_tanh", "gelu_new")](gate.double())
    x = torch.cat((gate, up), dim=1) if gated else gate
    assert_close(kernels.activate(x, function, gated), exact * up.double() if gated else exact)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(32, 8, 128), (9, 3, 64), (2, 2, 80)])
@pytest.mark.parametrize("normed", [False, True])
def test_rope_and_store(kernels, dtype, heads, kv_heads, dim, normed):
    positions, slots = ints([0, 7, 99, 3]), ints([21, 47, 16, 32])
    angles = torch.arange(100, device=DEVICE)[:, None] * randn(dim // 2)
    qkv = randn(4, heads + 2 * kv_heads, dim, dtype=dtype)
    cache = randn(2, 3, kv_heads, 16, dim, dtype=dtype)
    cache = strided(cache) if normed else cache

    queries, keys, values = qkv.double().split([heads, kv_heads, kv_heads], dim=1)
    norm = rope.HeadNorm(randn(2, dim), 0.1) if normed else None
    if normed:
        queries, keys = (
            x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * gain
            for x, gain in zip((queries, keys), norm.gains, strict=True)
        )
    turned = angles[positions].repeat(1, 2).double()
    queries, keys = apply_rotary_pos_emb(queries, keys, turned.cos(), turned.sin())
    exact = cache.double()
    for token, slot in enumerate(slots.tolist()):
        exact[:, slot // 16, :, slot % 16] = torch.stack((keys[token], values[token]))

    rotations = torch.cat((angles.cos(), angles.sin()), dim=1)
    rotated = kernels.rope_and_store(qkv.flatten(1), rotations, positions, slots, cache, norm)
    assert_close(rotated, queries)
    assert_close(cache, exact)


@pytest.mark.parametrize("form", ["value norm", "across heads", "only queries"])
def test_other_norms_and_a_temperature_without_rope(kernels, dtype, form):
    kv_heads, positions = 0 if form == "only queries" else 2, ints([0, 6, 7, 99])
    qkv, cache = randn(4, 3 + 2 * kv_heads, 48, dtype=dtype), randn(2, 1, 2, 4, 48, dtype=dtype)
    exact, stored = qkv.double(), cache.double()
    if form == "across heads":
        norm = rope.HeadNorm(randn(5, 48), 0.1, randn(4, 2).square())
        exact[:, :5] *= (norm.mean_squares + 0.1).rsqrt()[:, [0, 0, 0, 1, 1], None] * norm.gains
    else:
        norm, planes = rope.HeadNorm(randn(1 + kv_heads, 48), 0.1), [0, 0, 0, 1, 1, 2, 2]
        exact = torch.rms_norm(exact, [48], eps=0.1) * norm.gains[planes[: qkv.shape[1]]]
    exact[:, :3] *= 1 + 0.3 * ints([1, 1, 2, 13]).log()[:, None, None]
    if kv_heads:
        stored[:, 0] = exact[:, 3:].unflatten(1, (2, 2)).permute(1, 2, 0, 3)

    written = ints(range(4)), cache[:, :, :kv_heads]
    queries = kernels.rope_and_store(qkv.flatten(1), None, positions, *written, norm, (0.3, 8, 1))
    assert_close(queries, exact[:, :3])
    assert_close(cache, stored)


@pytest.mark.parametrize("rounds", [False, True])
def test_a_float8_cache_takes_the_nearest_value_and_saturates(kernels, dtype, fp8, rounds):
    if rounds and DEVICE.type == "cpu" and kernels.rope_and_store is not rope.rope_and_store:
        pytest.skip("the interpreter drops the carry when it rounds to float8")
    qkv = (randn(16, 8, 64) * 4 ** torch.arange(-8, 8, device=DEVICE)[:, None, None] / 4).to(dtype)
    if not rounds:
        qkv = torch.where(qkv.abs() > 448, qkv, qkv.to(fp8).to(dtype))
    exact = qkv.double()
    cache = torch.zeros(2, 1, 2, 16, 64, device=DEVICE).to(fp8)
    unturned = (torch.arange(64, device=DEVICE) < 32).float()[None]
    queries = kernels.rope_and_store(
        qkv.flatten(1), unturned, ints([0] * 16), ints(range(16)), cache
    )
    assert torch.equal(queries.double(), exact[:, :4])

    stored = cache[:, 0].double().flatten(0, 1).transpose(0, 1)
    grid = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(fp8).double().nan_to_num()
    least_error = (exact[:, 4:, :, None] - grid).abs().amin(dim=-1)
    assert exact[:, 4:].abs().max() > 1000
    assert torch.equal((stored - exact[:, 4:]).abs(), least_error)
