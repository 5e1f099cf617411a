"""The norm, the activation and RoPE, against `transformers` in float64."""

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from tests.kernels.support import DEVICE, assert_close, ints, randn


@pytest.mark.parametrize("hidden", [64, 576, 4096])
@pytest.mark.parametrize("has_residual", [False, True])
def test_add_rms_norm(kernels, dtype, hidden, has_residual):
    x, weight = randn(3, hidden, dtype=dtype) * 20, randn(hidden, dtype=dtype)
    x[1] *= 1e-4  # so that epsilon matters
    residual = x.flip(1) if has_residual else None
    normed, total = kernels.add_rms_norm(x, residual, weight, 1e-5)

    reference = LlamaRMSNorm(hidden, eps=1e-5)
    reference.weight.data = weight.double()
    assert torch.equal(total, x + residual if has_residual else x)
    assert_close(normed, reference(total.double()))


@pytest.mark.parametrize("inner", [40, 2500])
def test_silu_gate(kernels, dtype, inner):
    gate, up = randn(3, inner, dtype=dtype) * 4, randn(3, inner, dtype=dtype)
    exact = gate.double() * gate.double().sigmoid() * up.double()
    assert_close(kernels.silu_gate(torch.cat((gate, up), dim=1)), exact)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(32, 8, 128), (9, 3, 64), (2, 2, 80)])
def test_rope_and_store(kernels, dtype, heads, kv_heads, dim):
    positions, slots = ints([0, 7, 99, 3]), ints([21, 47, 16, 32])
    angles = torch.arange(100, device=DEVICE)[:, None] * randn(dim // 2)
    qkv = randn(4, heads + 2 * kv_heads, dim, dtype=dtype)
    cache = randn(2, 3, kv_heads, 16, dim, dtype=dtype)

    queries, keys, values = qkv.double().split([heads, kv_heads, kv_heads], dim=1)
    turned = angles[positions].repeat(1, 2).double()
    queries, keys = apply_rotary_pos_emb(queries, keys, turned.cos(), turned.sin())
    exact = cache.double()
    for token, slot in enumerate(slots.tolist()):
        exact[:, slot // 16, :, slot % 16] = torch.stack((keys[token], values[token]))

    rotations = torch.cat((angles.cos(), angles.sin()), dim=1)
    rotated = kernels.rope_and_store(qkv.flatten(1), rotations, positions, slots, cache)
    assert_close(rotated, queries)
    assert_close(cache, exact)
