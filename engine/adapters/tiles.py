"""Tells the device which of a step's tokens have which adapter."""

import numpy as np
import torch
from torch import Tensor

from baton.engine.execution.graphs import Bucket
from baton.kernels.attention.plan import Ints
from baton.kernels.linear.lora import plan_tiles
from baton.kernels.state.cache import staged, upload


class AdapterTiles:
    def __init__(self, slots: int, device: torch.device) -> None:
        self._slots, self._device = slots, device
        self._buffers: dict[Bucket, Tensor] = {}

    def load(self, slots: list[int], counts: Ints, bucket: Bucket | None) -> Tensor | None:
        """Uploads the tiles, given each span's slot and token count. None if no span has a slot.

        A bucket always gets the same tensor, because its CUDA graph reads a fixed address.
        """
        if not any(slots):
            return None
        tokens = np.repeat(np.array(slots, np.int32), counts)
        if bucket is None:
            return upload(plan_tiles(tokens), self._device)
        tiles = plan_tiles(np.pad(tokens, (0, bucket.tokens - len(tokens))), self._slots)
        if bucket not in self._buffers:
            self._buffers[bucket] = torch.empty(tiles.shape, dtype=torch.int32, device=self._device)
        return self._buffers[bucket].copy_(staged(tiles, self._device), non_blocking=True)
