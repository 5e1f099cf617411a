"""The few words in which CPU kernels are written. Running a kernel's function emits its LLVM IR.

Python's own loops and conditions therefore happen at compile time, and `loop` and `when` at run
time. A `Value` is a scalar or a vector of any width, which LLVM maps to the registers that the host
has. Floats are float32 once loaded. Integer scalars have 64 bits, and integer lanes 32.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
from llvmlite import ir

LANES = 16  # of the widest vectors: one register of AVX-512, two of AVX2, four of NEON
F32, I64, I32, I16, I8 = ir.FloatType(), *map(ir.IntType, (64, 32, 16, 8))
VOID, POINTER = ir.VoidType(), ir.PointerType()
_STORED = {
    torch.float32: F32,
    torch.float16: ir.HalfType(),
    torch.bfloat16: I16,
    torch.float8_e4m3fn: I8,
    torch.int8: I8,
    torch.int16: I16,
    torch.int32: I32,
    torch.int64: I64,
}

builder: ContextVar[Any] = ContextVar("builder")  # of the function that is being emitted


def _operator(integer: str, real: str = "") -> Callable[["Value", "Value | float"], "Value"]:
    def emit(self: "Value", other: "Value | float") -> "Value":
        left, right = _alike(self, other)
        return Value(getattr(builder.get(), real if left.is_float else integer)(left.ir, right.ir))

    return emit


def _comparison(sign: str) -> Callable[["Value", "Value | float"], "Value"]:
    def emit(self: "Value", other: "Value | float") -> "Value":
        left, right = _alike(self, other)
        compare = builder.get().fcmp_ordered if left.is_float else builder.get().icmp_signed
        return Value(compare(sign, left.ir, right.ir))

    return emit


class Value:
    """A scalar meets a vector in each lane. `//`, `%` and `>>` are for numbers without a sign."""

    def __init__(self, value: Any) -> None:
        self.ir, self.lanes = value, getattr(value.type, "count", 1)
        self.element = getattr(value.type, "element", value.type)
        self.is_float = self.element == F32

    __add__, __sub__ = _operator("add", "fadd"), _operator("sub", "fsub")
    __mul__, __truediv__ = _operator("mul", "fmul"), _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __lshift__, __rshift__ = _operator("and_"), _operator("shl"), _operator("lshr")
    __or__, __xor__ = _operator("or_"), _operator("xor")
    equals, differs = _comparison("=="), _comparison("!=")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))

    def cast(self, instruction: str, element: Any) -> "Value":
        return Value(getattr(builder.get(), instruction)(self.ir, _type(element, self.lanes)))

    def viewed_as(self, element: Any) -> "Value":
        """The same bits, as integers of another width."""
        lanes = self.lanes * self.element.width // element.width
        return Value(builder.get().bitcast(self.ir, _type(element, lanes)))

    def spread(self, lanes: int) -> "Value":
        if lanes == self.lanes:
            return self
        emit, empty = builder.get(), _filled(self.element, lanes, ir.Undefined)
        first = emit.insert_element(empty, self.ir, I32(0))
        return Value(emit.shuffle_vector(first, empty, _filled(I32, lanes, None)))

    def part(self, first: int, lanes: int) -> "Value":
        return from_lanes([self[first + lane] for lane in range(lanes)])

    def halves(self) -> "tuple[Value, Value]":
        return self.part(0, self.lanes // 2), self.part(self.lanes // 2, self.lanes // 2)

    def __getitem__(self, lane: "int | Value") -> "Value":
        index = I32(lane) if isinstance(lane, int) else lane.ir
        return Value(builder.get().extract_element(self.ir, index)) if self.lanes > 1 else self


class Pointer:
    """An address of elements of one type. Nothing checks bounds: a kernel's caller does."""

    def __init__(self, address: Value, dtype: torch.dtype = torch.float32) -> None:
        self.dtype, self._stored = dtype, _STORED[dtype]
        is_number = address.element == I64
        self.ir = builder.get().inttoptr(address.ir, POINTER) if is_number else address.ir

    def __add__(self, elements: Value | int) -> "Pointer":
        index = elements.ir if isinstance(elements, Value) else I64(elements)
        moved = builder.get().gep(self.ir, [index], source_etype=self._stored)
        return Pointer(Value(moved), self.dtype)

    def load(self, lanes: int = 1) -> Value:
        raw = Value(builder.get().load(self.ir, typ=_type(self._stored, lanes), align=1))
        if self.dtype == torch.bfloat16:
            return (raw.cast("zext", I32) << 16).cast("bitcast", F32)
        if self.dtype == torch.float8_e4m3fn:  # as a float16, its bits are 256 times too small
            half = (raw.cast("sext", I16) << 7 & ~0x4000).cast("bitcast", ir.HalfType())
            return half.cast("fpext", F32) * 256
        if self.dtype.is_floating_point:
            return raw.cast("fpext", F32)
        return raw.cast("sext", I64 if lanes == 1 else I32)

    def store(self, value: Value) -> None:
        if self.dtype == torch.bfloat16:  # to the nearest, and a tie to the even one
            bits = value.cast("bitcast", I32)
            value = bits + (bits >> 16 & 1) + 0x7FFF >> 16
        value = value.cast("fptrunc" if value.is_float else "trunc", self._stored)
        builder.get().store(value.ir, self.ir, align=1)

    def prefetch(self) -> None:
        call("llvm.prefetch.p0", VOID, Value(self.ir), *(Value(I32(n)) for n in (0, 3, 1)))


class Variable:
    """A value that changes in a `loop` or under `when`. It lives in a register."""

    def __init__(self, first: Value) -> None:
        self._slot = _allocate(first.ir.type)
        self.set(first)

    def get(self) -> Value:
        return Value(builder.get().load(self._slot))

    def set(self, value: Value) -> None:
        builder.get().store(value.ir, self._slot)


def scratch(count: int, dtype: torch.dtype = torch.float32) -> Pointer:
    """Room on the stack."""
    slot = _allocate(ir.ArrayType(_STORED[dtype], count))
    slot.align, slot.type = 64, POINTER
    return Pointer(Value(slot), dtype)


def full(number: float, lanes: int = LANES) -> Value:
    return Value(F32(number)).spread(lanes)


def from_lanes(scalars: list[Value]) -> Value:
    if len(scalars) == 1:  # one lane is a scalar
        return scalars[0]
    vector = _filled(scalars[0].element, len(scalars), ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = builder.get().insert_element(vector, scalar.ir, I32(lane))
    return Value(vector)


def joined(vectors: list[Value]) -> Value:
    return from_lanes([each[lane] for each in vectors for lane in range(each.lanes)])


def integer(number: Value | int) -> Value:
    return number if isinstance(number, Value) else Value(I64(number))


def loop(start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
    """`range` at run time."""
    emit, index = builder.get(), Variable(integer(start))
    test, body, after = (emit.append_basic_block() for _ in range(3))
    emit.branch(test)
    emit.position_at_end(test)
    emit.cbranch((index.get() < stop).ir, body, after)
    emit.position_at_end(body)
    yield index.get()
    index.set(index.get() + step)
    emit.branch(test)
    emit.position_at_end(after)


def tiles(count: Value, rows: int) -> Iterator[tuple[Value, int]]:
    """Loops over each tile's first row and size: whole tiles of `rows`, then single rows."""
    rest = count - count % rows
    for first in loop(0, rest, rows):
        yield first, rows
    for first in loop(rest, count) if rows > 1 else ():
        yield first, 1


def when(condition: Value) -> AbstractContextManager[None]:
    block: AbstractContextManager[None] = builder.get().if_then(condition.ir)
    return block


def call(name: str, result: Any, *arguments: Value) -> Value:
    """Calls an intrinsic of LLVM, or a function of the C library."""
    module, values = builder.get().module, [each.ir for each in arguments]
    if name not in module.globals:
        ir.Function(module, ir.FunctionType(result, [each.type for each in values]), name)
    return Value(builder.get().call(module.globals[name], values))


def pinned(vector: Value) -> Value:
    """One of x86's registers, as it is. LLVM cannot regroup the operations on either side of it."""
    kind = vector.ir.type
    return Value(builder.get().asm(ir.FunctionType(kind, [kind]), "", "=x,0", [vector.ir], True))


def where(condition: Value, yes: Value, no: Value | float) -> Value:
    yes, no = _alike(yes, no)
    return Value(builder.get().select(condition.ir, yes.ir, no.ir))


def minimum(a: Value, b: Value | float) -> Value:
    """A NaN in `a` stays, here and in `maximum`."""
    a, b = _alike(a, b)
    return where(a > b, b, a)


def maximum(a: Value, b: Value | float) -> Value:
    a, b = _alike(a, b)
    return where(a < b, b, a)


def fma(a: Value, b: Value | float, c: Value | float) -> Value:
    """`a * b + c`"""
    a, b = _alike(a, b)
    name = f"llvm.fma.v{a.lanes}f32" if a.lanes > 1 else "llvm.fma.f32"
    return call(name, a.ir.type, a, b, _alike(a, c)[1])


def fold(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    """Combines the lanes, half with half."""
    while vector.lanes > 2:
        vector = combine(*vector.halves())
    return combine(vector[0], vector[1]) if vector.lanes > 1 else vector


def total(vector: Value) -> Value:
    return fold(Value.__add__, vector)


def transposed(square: list[Value]) -> list[Value]:
    """Swaps ever larger corners, since a shuffle takes two vectors."""
    size, square = len(square), square.copy()
    for bit in (1 << power for power in range(size.bit_length() - 1)):
        for row in (row for row in range(size) if not row & bit):
            pair = square[row].ir, square[row + bit].ir
            for shift in (0, bit):
                picks = [(at & ~bit) + shift + size * bool(at & bit) for at in range(size)]
                mask = ir.Constant(_type(I32, size), picks)
                square[row + shift] = Value(builder.get().shuffle_vector(*pair, mask))
    return square


def rsqrt(scalar: Value) -> Value:
    return full(1, 1) / call("llvm.sqrt.f32", F32, scalar)


def exp(x: Value) -> Value:
    """`2**n * exp(rest)`, to float32's precision. It is 0 below -87, and stops growing at 88."""
    bounded = minimum(maximum(x, -87), 88)
    shifted = fma(bounded, 1 / math.log(2), 1.5 * 2**23)  # has n in its lowest bits
    n, coarse = shifted - 1.5 * 2**23, 355 / 512  # a product with so few bits of ln 2 is exact
    rest = fma(n, coarse - math.log(2), fma(n, -coarse, bounded))
    series = full(1 / math.factorial(7), x.lanes)
    for power in reversed(range(7)):
        series = fma(series, rest, 1 / math.factorial(power))
    scale = (shifted.cast("bitcast", I32) + 127 << 23).cast("bitcast", F32)
    return where(x < -87, full(0, x.lanes), series * scale)


# Types and constants are kept, since each new one must format its text again.
@functools.cache
def _type(element: Any, lanes: int) -> Any:
    return ir.VectorType(element, lanes) if lanes > 1 else element


@functools.cache
def _filled(element: Any, lanes: int, content: Any) -> Any:
    """A constant vector that is `ir.Undefined`, or zero for None."""
    return ir.Constant(_type(element, lanes), content)


def _alike(a: Value, b: Value | float) -> tuple[Value, Value]:
    b = b if isinstance(b, Value) else Value(a.element(b))
    lanes = max(a.lanes, b.lanes)
    return a.spread(lanes), b.spread(lanes)


def _allocate(kind: Any) -> Any:
    """A slot in the function's first block, where LLVM looks for those to keep in registers."""
    with builder.get().goto_entry_block():
        return builder.get().alloca(kind)
