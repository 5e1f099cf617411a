"""Reads `Panels` in a kernel, as vectors of float32 weights."""

import torch

from baton.kernels.cpu.compiler import host
from baton.kernels.cpu.language import (
    F32,
    I32,
    LANES,
    Pointer,
    Value,
    call,
    fma,
    from_lanes,
    joined,
    where,
)
from baton.kernels.linear.panels import PANEL, STEP, Form

# How far memory is read ahead. A panel that is read in several passes needs its next chunk whole.
_STEPS_AHEAD = 24


class Unpacker:
    """Slabs and steps are counted through all panels. `lane` is the first of 16 outputs."""

    def __init__(
        self, form: Form, codes: Value, high: Value, table: Value, factors: Value, units: Value
    ) -> None:
        kind, high_kind, scaling, self._is_uniform, self._planes, self._run = form
        self._codes, self._units = Pointer(codes, kind), Pointer(units)
        self._high = Pointer(high, high_kind) if high_kind else None
        self._factors = Pointer(factors, scaling or torch.float32)
        self._table = Pointer(table).load(16) if kind == torch.int32 and not high_kind else None
        self._step_size = PANEL if kind == torch.int32 else PANEL * STEP

    def factors(self, slab: Value, lanes: list[Value]) -> list[list[Value]]:
        """For each vector: its scales and its offsets, as far as it has them."""
        planes, found = self._planes, list[list[Value]]()
        _prefetch(self._factors + slab * (planes * PANEL), planes * PANEL)
        for lane in lanes:
            found.append([])
            for plane in range(planes):
                factor = _floats(self._factors + (slab * planes + plane) * PANEL + lane)
                if self._run:
                    factor *= _floats(
                        self._units + (slab // self._run * planes + plane) * PANEL + lane
                    )
                found[-1].append(factor)
        return found

    def prefetch(self, step: Value, part: Value, parts: int) -> None:
        """Asks for one of equal parts of a later step, so that memory works through all passes."""
        for start, size in ((self._codes, self._step_size), (self._high, PANEL)):
            if start:
                ahead = _STEPS_AHEAD * size * start.dtype.itemsize if parts > 1 else 0
                _prefetch(start + (step * parts + part) * (size // parts), size // parts, ahead)

    def weights(self, step: Value, column: Value, lane: Value, factors: list[Value]) -> Value:
        value = self._value(step, column, lane)
        return (
            fma(value, *factors) if len(factors) > 1 else value * factors[0] if factors else value
        )

    def _value(self, step: Value, column: Value, lane: Value) -> Value:
        at = self._codes + step * self._step_size + lane
        if at.dtype != torch.int32:
            return _floats(at + column * PANEL)
        low = at.load(LANES) >> (column * 4).cast("trunc", I32)
        if self._table:
            return _pick(self._table, self._is_uniform, low)
        assert self._high
        bits, rest = self._high.dtype.itemsize, (self._high + step * PANEL + lane).load(LANES)
        rest = rest << 4 >> (column * bits).cast("trunc", I32) & ((1 << bits) - 1 << 4)
        return (low & 15 | rest).cast("sitofp", F32)


def _floats(at: Pointer) -> Value:
    loaded = at.load(LANES)
    return loaded if loaded.is_float else loaded.cast("sitofp", F32)


def _prefetch(start: Pointer, count: int, distance: int = 0) -> None:
    """Without a `distance` in bytes, it takes what suits one pass on Zen 4 or on Zen 3."""
    distance = distance or (8192 if host().has("avx512f") else 1024)
    size = start.dtype.itemsize
    for ahead in range(distance, distance + count * size, 64):
        (start + ahead // size).prefetch()


def _pick(table: Value, is_uniform: bool, codes: Value) -> Value:
    """The entries of a table of 16 that the lowest four bits of each lane name."""
    if host().has("avx512f"):
        return call("llvm.x86.avx512.permvar.sf.512", table.ir.type, table, codes)
    if is_uniform:
        return (codes & 15).cast("sitofp", F32) + table[0]
    if not host().has("avx2"):
        return from_lanes([table[codes[lane] & 15] for lane in range(LANES)])
    picked = []
    for eight in codes.halves():
        low, high = (call("llvm.x86.avx2.permps", t.ir.type, t, eight) for t in table.halves())
        picked.append(where(eight << 28 < 0, high, low))
    return joined(picked)
