"""Qwen2.5-VL's tower, on Baton's kernels.

That of transformers calls attention once for each window of each layer, over 2,000 times for a
megapixel, and its MLP has a width for which cuBLAS has only slow kernels.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.attention.packed import Bounds
from baton.kernels.linear.quantized import dense
from baton.kernels.state.cache import upload
from baton.models.layers.loader import Loader
from baton.models.layers.norm import Norm
from baton.models.towers.tower import Tower
from baton.models.traits import NormSpec

_NORM = NormSpec("rms", 1e-6)  # fixed in transformers, whatever the config says
_ALIGNMENT = 64


class _Patches(NamedTuple):
    """Where a picture's patches lie, once they are sorted by window."""

    rotations: Tensor  # [patches, head_dim], cosines then sines
    indices: Tensor  # counts up, since each patch has a row of `rotations` to itself
    windows: Bounds
    whole: Bounds


class WindowedTower(Tower):
    """Qwen2.5-VL's tower, most of whose layers attend within windows.

    A token is a square of neighbouring patches, and a window is a square of tokens.
    """

    def load(self, load: Loader) -> None:
        config = self._config = self.spec.config.vision_config
        load, hidden = load.unrounded / "model.visual", config.hidden_size
        side, self._merged = config.patch_size, config.spatial_merge_size**2
        shape = hidden, config.in_channels, config.temporal_patch_size, side, side
        self._embedding = load.read("patch_embed.proj.weight", shape).flatten(1)
        self._layers = [_Layer(load / f"blocks.{index}", config) for index in range(config.depth)]
        self._norm, wide = Norm(load / "merger.ln_q", _NORM, hidden), hidden * self._merged
        self._up = _linear(load / "merger.mlp.0", wide, wide)
        self._down = _linear(load / "merger.mlp.2", config.out_hidden_size, wide)

        # One token compiles the kernels, so that no request waits for that.
        pixels = self._embedding.new_zeros(self._merged, self._embedding.shape[1])
        self._rows(pixels, 1, 1)

    def __call__(self, modality: str, inputs: dict[str, Tensor]) -> Tensor:
        ((_, height, width),) = inputs["image_grid_thw"].tolist()
        merge = self._config.spatial_merge_size
        return self._rows(inputs["pixel_values"], height // merge, width // merge)

    def _rows(self, pixels: Tensor, height: int, width: int) -> Tensor:
        """One picture's rows. `pixels` has the patches of `height` by `width` tokens, in order."""
        order, patches = self._arrange(height, width)
        pixels = pixels.view(height * width, -1)[order].view(pixels.shape)
        x, residual = F.linear(pixels, self._embedding), None
        for index, layer in enumerate(self._layers):
            sees_all = index in self._config.fullatt_block_indexes
            x, residual = layer(x, residual, patches, sees_all)
            self.on_progress()
        x = self._norm(x, residual)[0].view(height * width, -1)
        x = F.linear(F.gelu(F.linear(x, *self._up)), *self._down)
        return torch.empty_like(x).index_copy_(0, order, x)

    def _arrange(self, height: int, width: int) -> tuple[Tensor, _Patches]:
        """The tokens sorted by window, and their patches."""
        config, device = self._config, self._embedding.device
        merge, quarter = config.spatial_merge_size, config.hidden_size // config.num_heads // 4
        side = config.window_size // merge // config.patch_size
        tokens = np.indices((height, width)).reshape(2, -1)
        windows = tokens[0] // side * width + tokens[1] // side
        order = windows.argsort(kind="stable")
        windows = windows[order].repeat(self._merged)
        places = tokens[:, order, None] * merge + np.indices((merge, merge)).reshape(2, 1, -1)

        # Half of a head's pairs turn with the patch's row, and half with its column.
        exponents = torch.arange(quarter, device=device) / quarter
        rates = 1 / config.rope_parameters["rope_theta"] ** exponents
        angles = (upload(places.reshape(2, -1), device).T[:, :, None] * rates).flatten(1)
        vectors = [np.searchsorted(windows, windows, each) for each in ("left", "right")]
        vectors += [np.arange(count := len(windows)), np.zeros(count), np.full(count, count)]
        starts, ends, indices, *whole = (upload(each.astype(np.int32), device) for each in vectors)
        rotations = torch.cat((angles.cos(), angles.sin()), dim=1)
        patches = _Patches(rotations, indices, Bounds(starts, ends), Bounds(*whole))
        return upload(order, device), patches


class _Layer:
    def __init__(self, load: Loader, config: Any) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        self._norms = [Norm(load / name, _NORM, hidden) for name in ("norm1", "norm2")]
        self._qkv = _linear(load / "attn.qkv", 3 * hidden, hidden)
        self._output = _linear(load / "attn.proj", hidden, hidden)
        gate, up = (_linear(load / f"mlp.{name}_proj", inner, hidden) for name in ("gate", "up"))
        down, bias = _linear(load / "mlp.down_proj", hidden, inner)
        zeros = -inner % _ALIGNMENT
        self._gate_up = (
            torch.cat([F.pad(each[0], (0, 0, 0, zeros)) for each in (gate, up)]),
            torch.cat([F.pad(each[1], (0, zeros)) for each in (gate, up)]),
        )
        self._down = F.pad(down, (0, zeros)), bias
        self._kernels, self._shape = load.kernels, (config.num_heads, hidden // config.num_heads)

    def __call__(
        self, x: Tensor, residual: Tensor | None, patches: _Patches, sees_all: bool
    ) -> tuple[Tensor, Tensor]:
        kernels, dim = self._kernels, self._shape[1]
        x, residual = self._norms[0](x, residual)
        qkv = F.linear(x, *self._qkv).view(len(x), 3, *self._shape)
        # To the RoPE kernel, keys are further queries, and this is a cache with no KV heads.
        no_cache, slots = x.new_empty(2, 1, 0, 1, dim), patches.whole.starts
        queries, keys = kernels.rope_and_store(
            qkv[:, :2].flatten(1), patches.rotations, patches.indices, slots, no_cache, None, None
        ).chunk(2, dim=1)
        bounds = patches.whole if sees_all else patches.windows
        x = kernels.packed_attention(queries, keys, qkv[:, 2], bounds, dim**-0.5, 0, None)
        x, residual = self._norms[1](F.linear(x.flatten(1), *self._output), residual)
        x = kernels.activate(F.linear(x, *self._gate_up), "silu", True)
        return F.linear(x, *self._down), residual


def _linear(load: Loader, outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
    """A weight, which may be stored quantised, and its bias."""
    bias = load.read("bias", (outputs,))
    return dense(load.matrix(outputs, inputs, range(outputs))).to(bias.dtype), bias
