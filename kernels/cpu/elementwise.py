"""The norm, the activation and RoPE, each in one call. Their rarer forms go to the twins."""

import math

import torch
from torch import Tensor

from baton.kernels.attention import rope
from baton.kernels.attention.rope import HeadNorm, Temperature
from baton.kernels.cpu.language import (
    LANES,
    Pointer,
    Value,
    Variable,
    exp,
    fma,
    full,
    loop,
    rsqrt,
    total,
)
from baton.kernels.cpu.threads import address, kernel
from baton.kernels.elementwise import activation, norm


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    shape, dtype = x.shape, x.dtype
    is_alike = residual is None or (residual.shape == shape and residual.dtype == dtype)
    if bias is not None or not is_alike or shape[1:] != weight.shape:
        return norm.add_norm(x, residual, weight, bias, eps)
    x, weight = x.contiguous(), weight.contiguous()
    residual = None if residual is None else residual.contiguous()
    out, summed = torch.empty_like(x), x if residual is None else torch.empty_like(x)
    _add_norm(dtype=dtype, gains=weight.dtype, size=shape[1], eps=eps, adds=residual is not None)(
        shape[0],
        x.data_ptr(),
        address(residual),
        weight.data_ptr(),
        out.data_ptr(),
        summed.data_ptr(),
    )
    return out, summed


@kernel
def _add_norm(
    token: Value,
    x: Value,
    residual: Value,
    weight: Value,
    out: Value,
    summed: Value,
    *,
    dtype: torch.dtype,
    gains: torch.dtype,
    size: int,
    eps: float,
    adds: bool,
) -> None:
    lanes = math.gcd(size, LANES)
    first, second, sums, normed = (
        Pointer(p, dtype) + token * size for p in (x, residual, summed, out)
    )
    if adds:
        for at in loop(0, size, lanes):
            (sums + at).store((first + at).load(lanes) + (second + at).load(lanes))
    shrink = _inverse_rms(sums, size, eps)
    for at in loop(0, size, lanes):
        gain = (Pointer(weight, gains) + at).load(lanes)
        (normed + at).store((sums + at).load(lanes) * shrink * gain)


def _inverse_rms(x: Pointer, size: int, eps: float) -> Value:
    lanes = math.gcd(size, LANES)
    squares = Variable(full(0, lanes))
    for at in loop(0, size, lanes):
        value = (x + at).load(lanes)
        squares.set(fma(value, value, squares.get()))
    return rsqrt(total(squares.get()) / size + eps)


def activate(x: Tensor, function: str = "silu", gated: bool = True) -> Tensor:
    if not gated or function not in ("silu", "gelu_tanh"):
        return activation.activate(x, function, gated)
    x, (tokens, width) = x.contiguous(), x.shape
    out = torch.empty(tokens, width // 2, dtype=x.dtype)
    _gate(dtype=x.dtype, size=width // 2, function=function)(tokens, x.data_ptr(), out.data_ptr())
    return out


@kernel
def _gate(
    token: Value, x: Value, out: Value, *, dtype: torch.dtype, size: int, function: str
) -> None:
    """Both functions are the gate times a sigmoid."""
    lanes, row = math.gcd(size, LANES), Pointer(x, dtype) + token * (2 * size)
    for at in loop(0, size, lanes):
        gate, up = (row + at).load(lanes), (row + size + at).load(lanes)
        slope = (
            fma(gate * gate, 0.044715, 1) * -math.sqrt(8 / math.pi) if function != "silu" else -1
        )
        (Pointer(out, dtype) + token * size + at).store(gate / (exp(gate * slope) + 1) * up)


def rope_and_store(
    qkv: Tensor,
    rotations: Tensor | None,
    positions: Tensor,
    slots: Tensor,
    cache: Tensor,
    norm: HeadNorm | None = None,
    temperature: Temperature | None = None,
) -> Tensor:
    (tokens, width), (row_stride, unit) = qkv.shape, qkv.stride()
    _, _, kv_heads, block_size, dim = cache.shape
    is_plain = temperature is None and (norm is None or norm.mean_squares is None)
    if rotations is None or not is_plain or cache.dtype != qkv.dtype or unit != 1:
        return rope.rope_and_store(qkv, rotations, positions, slots, cache, norm, temperature)
    heads, gains = width // dim - 2 * kv_heads, None if norm is None else norm.gains.contiguous()
    rotations, positions, slots = rotations.contiguous(), positions.contiguous(), slots.contiguous()
    _rotate(
        types=(qkv.dtype, positions.dtype, slots.dtype),
        shape=(heads, kv_heads, block_size, dim),
        normed=0 if gains is None else gains.shape[0],
        eps=norm.eps if norm else 0,
    )(
        tokens,
        qkv.data_ptr(),
        rotations.data_ptr(),
        positions.data_ptr(),
        slots.data_ptr(),
        address(gains),
        cache.data_ptr(),
        row_stride,
        *cache.stride()[:2],
    )
    return qkv.as_strided((tokens, heads, dim), (row_stride, dim, 1))


@kernel
def _rotate(
    token: Value,
    qkv: Value,
    rotations: Value,
    positions: Value,
    slots: Value,
    gains: Value,
    cache: Value,
    row_stride: Value,
    plane_stride: Value,
    block_stride: Value,
    *,
    types: tuple[torch.dtype, torch.dtype, torch.dtype],
    shape: tuple[int, int, int, int],
    normed: int,  # how many of queries, keys and values have a norm
    eps: float,
) -> None:
    """Queries are rotated in place, and keys and values go to the cache."""
    heads, kv_heads, block_size, dim = shape
    half, lanes = dim // 2, math.gcd(dim // 2, LANES)
    angles = Pointer(rotations) + (Pointer(positions, types[1]) + token).load() * dim
    slot, row = (
        (Pointer(slots, types[2]) + token).load(),
        Pointer(qkv, types[0]) + token * row_stride,
    )
    keys = Pointer(cache, types[0]) + slot // block_size * block_stride + slot % block_size * dim
    parts = [
        (heads, row, row, dim),
        (kv_heads, row + heads * dim, keys, block_size * dim),
        (kv_heads, row + (heads + kv_heads) * dim, keys + plane_stride, block_size * dim),
    ]
    for plane, (count, sources, targets, stride) in enumerate(parts):
        for head in loop(0, count):
            source, target = sources + head * dim, targets + head * stride
            shrink = _inverse_rms(source, dim, eps) if plane < normed else None
            for at in loop(0, half, lanes):
                low, high = (source + at).load(lanes), (source + half + at).load(lanes)
                if shrink:
                    gain = Pointer(gains) + plane * dim + at
                    low = low * shrink * gain.load(lanes)
                    high = high * shrink * (gain + half).load(lanes)
                if plane < 2:
                    cos, sin = (angles + at).load(lanes), (angles + half + at).load(lanes)
                    low, high = low * cos - high * sin, high * cos + low * sin
                (target + at).store(low)
                (target + half + at).store(high)
