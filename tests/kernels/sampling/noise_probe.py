"""A kernel that shows the noise, which the sampler never stores."""

import triton
import triton.language as tl

from baton.kernels.sampling.noise_triton import gumbel


@triton.jit
def write_noise(keys, out, VOCAB: tl.constexpr):
    key, ids = keys + tl.program_id(0) * 4, tl.arange(0, VOCAB)
    noise = gumbel(tl.load(key), tl.load(key + 1), tl.load(key + 2), tl.load(key + 3), ids)
    tl.store(out + tl.program_id(0) * VOCAB + ids, noise)
