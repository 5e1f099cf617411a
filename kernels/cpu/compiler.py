"""Compiles a function of `language` to machine code, with the LLVM in llvmlite's wheel."""

import functools
import platform
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir

from baton.kernels.cpu.language import I64, VOID, Value, builder

_compiling = threading.Lock()
_engines: list[Any] = []  # they own the code, which is never freed


class Target(NamedTuple):
    """A processor, as LLVM names it."""

    name: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"


@functools.cache
def host() -> Target:
    return Target(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def is_supported() -> bool:
    """True on 64-bit Arm, and on x86-64 with AVX2, which brings FMA and float16 conversions."""
    is_arm = platform.machine() in ("aarch64", "arm64")
    return is_arm or all(map(host().has, ("avx2", "fma", "f16c")))


def compile_function(emit: Callable[..., None], arguments: int) -> int:
    """The address of a C function of so many 64-bit integers, whose body `emit` writes."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(VOID, [I64] * arguments), "kernel")
    entry, start = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(entry).branch(start)
    builder.set(ir.IRBuilder(start))
    emit(*map(Value, function.args))
    builder.get().ret_void()

    with _compiling:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(*host(), jit=True)
        parsed = llvm.parse_assembly(str(module))
        parsed.verify()
        # Kernels are written as they should run. They only need their variables in registers.
        passes = llvm.create_new_function_pass_manager()
        passes.add_sroa_pass()
        options = llvm.create_pipeline_tuning_options()
        passes.run(parsed.get_function("kernel"), llvm.create_pass_builder(machine, options))
        _engines.append(engine := llvm.create_mcjit_compiler(parsed, machine))
        engine.finalize_object()
        return int(engine.get_function_address("kernel"))
