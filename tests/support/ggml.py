"""Random matrices in ggml's tensor types, of which the `gguf` package can write only a few."""

import gguf
import numpy as np
import torch

from baton.models.quantization.ggml_blocks import unpack_blocks

# Where a block has float16 scales. Any other byte may have any value.
_SCALES_AT = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,)}
_SCALES_AT |= {"Q4_K": (0, 2), "Q5_K": (0, 2), "TQ1_0": (52,), "TQ2_0": (64,)}


def random_blocks(name, outputs, inputs, deviation=1.0, seed=0):
    """`[outputs, bytes of a row]`, whose weights have about that root mean square."""
    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng(seed)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(outputs * inputs // weights, size), dtype=np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = 125 + round(np.log2(deviation)) + blocks[:, 0] % 2
        return blocks.reshape(outputs, -1)
    places = _SCALES_AT.get(name, (0,))
    scales = random.uniform(0.5, 1, (len(blocks), 1))
    # A second scale is that of the offsets, and these centre the weights.
    ratios = (1, {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}.get(name))

    def write(rows, factor):
        for at, ratio in zip(places, ratios, strict=False):
            blocks[rows, at : at + 2] = (scales[rows] * factor * ratio).astype("f2").view("u1")

    write(slice(64), 1)
    write(slice(None), deviation / np.sqrt(np.mean(gguf.dequantize(blocks[:64], kind) ** 2)))
    return blocks.reshape(outputs, -1)


def random_matrix(name, outputs, inputs, dtype, device="cpu", seed=0):
    """What Baton unpacks such blocks to."""
    blocks = torch.from_numpy(random_blocks(name, outputs, inputs, inputs**-0.5, seed))
    return unpack_blocks(blocks.to(device), gguf.GGMLQuantizationType[name], dtype)
