"""Programmatic dependent launch: on Hopper a kernel may start while the one before it ends.

A kernel launched with `overlap(tensor)` must call `await_previous` before it reads anything that
the step has written, and before it writes anything at all.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@functools.cache
def is_hopper(device: torch.device) -> bool:
    """Whether `device` is a Hopper card or a later one for data centres."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)


def overlap(tensor: torch.Tensor) -> dict[str, bool]:
    """Launch arguments for a kernel that has the parameter `OVERLAP`."""
    return {"OVERLAP": True, "launch_pdl": True} if is_hopper(tensor.device) else {"OVERLAP": False}


@triton.jit
def await_previous(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
