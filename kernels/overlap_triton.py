"""Programmatic dependent launch: on Hopper a kernel may start before those ahead of it end.

A kernel launched with `overlap(tensor)` writes nothing until it has waited for them, and until then
reads only weights and the step's inputs (rows, positions, slots and work lists), which no
overlapping kernel writes. It waits even with no work to do, as the next waits for it alone.

A kernel may also run beside the one before it, if that calls `start_next` only after its own wait
and neither writes what the other uses. It then calls `await_inputs` and `end_after_previous`.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@functools.cache
def is_hopper(device: torch.device) -> bool:
    """Whether `device` is the kind of card that the kernels are tuned for."""
    if device.type == "cpu":
        return False
    return bool(triton.runtime.driver.active.get_current_target().arch == 90)


@functools.cache
def has_little_shared_memory(device: torch.device) -> bool:
    """True if a program gets only 64 KB of it, as on Turing and on AMD's cards."""
    if device.type == "cpu":
        return False
    target = triton.runtime.driver.active.get_current_target()
    return bool(target.backend == "hip" or target.arch < 80)


@functools.cache
def processors(device: torch.device) -> int:
    if device.type == "cpu":
        return 4  # for Triton's interpreter, any will do
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def overlap(tensor: torch.Tensor) -> dict[str, bool]:
    """Launch arguments for a kernel that has the parameter `OVERLAP`."""
    return {"OVERLAP": True, "launch_pdl": True} if is_hopper(tensor.device) else {"OVERLAP": False}


@triton.jit
def start_next(OVERLAP: tl.constexpr) -> None:
    """Lets the next kernel start, once every program of this one has called this or has ended."""
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def await_previous(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_wait()


@triton.jit
def await_inputs(beside: tl.tensor, OVERLAP: tl.constexpr) -> None:
    """Waits for the kernels ahead, except for the last of them if this one runs `beside` it."""
    if OVERLAP:
        if beside:  # the others have ended, so it only remains to drop what L1 holds from before
            tl.inline_asm_elementwise(
                "fence.acq_rel.gpu; // $0", "=r", [], tl.int32, is_pure=False, pack=1
            )
        else:
            gdc_wait()


@triton.jit
def end_after_previous(beside: tl.tensor, OVERLAP: tl.constexpr) -> None:
    """Has one program outlast the kernel that this one runs `beside`. The rest make room."""
    if OVERLAP:  # noqa: SIM102
        if beside & (tl.program_id(0) == tl.num_programs(0) - 1):
            gdc_wait()
