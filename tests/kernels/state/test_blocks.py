"""Copies to and from paged caches, against copying a slot at a time."""

import pytest
import torch

from tests.kernels.support import DEVICE, ints, randn


def at(cache, slot):
    block, offset = divmod(int(slot), cache.shape[4])
    return cache[:, :, block, :, offset]


@pytest.mark.parametrize(
    ("shape", "heads"),
    [
        ((2, 2, 4, 3, 16, 64), slice(None)),
        ((3, 2, 16, 4, 4, 8), slice(1, 3)),
        ((1, 1, 4, 1, 16, 200), slice(None)),
    ],
)
def test_gather_and_scatter(kernels, dtype, shape, heads):
    cache, slots = randn(*shape, dtype=dtype), ints(torch.randperm(64)[:37])
    view, expected = cache[:, :, :, heads], cache.clone()
    dense = kernels.gather(view, slots)
    assert dense.is_contiguous()
    assert torch.equal(dense, torch.stack([at(view, slot) for slot in slots], dim=3))

    for slot in slots:
        at(expected[:, :, :, heads], slot).neg_()
    kernels.scatter(view, slots, -dense)
    assert torch.equal(cache, expected)


@pytest.mark.parametrize("within_one_cache", [False, True])
def test_copy_slots(kernels, dtype, within_one_cache):
    source = randn(2, 2, 5, 4, 16, 64, dtype=dtype)
    target = source if within_one_cache else randn(2, 2, 16, 3, 5, 64, dtype=dtype)
    source_slots, target_slots = ints(torch.randperm(80)[:70]).view(2, -1)
    expected = target.clone()
    for read, written in zip(source_slots, target_slots, strict=True):
        at(expected, written)[:, :, 1:3] = at(source, read)[:, :, 2:]
    kernels.copy_slots(source[:, :, :, 2:], source_slots, target[:, :, :, 1:3], target_slots)
    assert torch.equal(target, expected)


def test_float8_moves_bit_for_bit(kernels, fp8):
    source = torch.randint(256, (2, 2, 3, 2, 16, 64), dtype=torch.uint8, device=DEVICE)
    slots, target = ints(torch.randperm(48)), torch.zeros_like(source)
    dense = kernels.gather(source.view(fp8), slots[:20])
    kernels.scatter(target.view(fp8), slots[:20], dense)
    kernels.copy_slots(source.view(fp8), slots[20:], target.view(fp8), slots[20:])
    assert torch.equal(target, source)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
def test_copy_slots_to_and_from_registered_host_memory(kernels):
    cache = randn(2, 2, 64, 2, 16, 64, dtype=torch.bfloat16)
    host, back = torch.zeros_like(cache, device="cpu"), torch.zeros_like(cache)
    slots, host_slots = ints(torch.randperm(1024)), ints(torch.randperm(1024))
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0))
    try:
        kernels.copy_slots(cache, slots, host, host_slots)
        kernels.copy_slots(host, host_slots, back, slots)
        torch.cuda.synchronize()
    finally:
        torch.cuda.cudart().cudaHostUnregister(host.data_ptr())
    assert torch.equal(at(host, host_slots[0]), at(cache, slots[0]).cpu())
    assert torch.equal(back, cache)
