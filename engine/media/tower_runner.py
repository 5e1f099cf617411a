"""One rank's tower, and the pool that keeps its outputs."""

import logging
import pkgutil
import time
from collections.abc import Callable
from dataclasses import replace

import msgspec
import numpy as np
import torch
from torch import Tensor

from baton.engine.config import EngineConfig
from baton.kernels.state.cache import Cache, slots_of, upload
from baton.kernels.state.pool_layout import PoolLayout, StateShard
from baton.models.layers.loader import Loader
from baton.models.towers.spec import TowerSpec
from baton.models.towers.tower import Tower, as_patches
from baton.proto.codec import PROTOCOL_VERSION
from baton.proto.errors import SetupError
from baton.proto.hashing import tagged_digest
from baton.proto.kv import StateLayout
from baton.proto.media import EMBEDDINGS, MEDIA_BLOCK_ROWS, RunTower, TowerInputs

# What is left free on a GPU for a tower's activations, and at most this share of the card.
_WORKING_BYTES, _WORKING_SHARE = 2 * 10**9, 0.03

# Opens the checkpoint, and returns its loader and the identity of its config and weights.
OpenWeights = Callable[[], tuple[Loader, str]]

_log = logging.getLogger(__name__)


class TowerInputError(ValueError):
    """The tower refuses an item's inputs, as it would on every rank."""


class TowerRunner:
    """Runs one rank's tower, and keeps its outputs in a pool.

    The constructor raises SetupError if the checkpoint's tower cannot be used. Every rank has the
    whole tower, and computes all rows.
    """

    def __init__(self, spec: TowerSpec, config: EngineConfig, open_weights: OpenWeights) -> None:
        self.spec, self._open_weights = spec, open_weights
        load, self._identity = open_weights()
        self.device, self._dtype = load.weights.device, load.weights.dtype
        try:
            self.tower: Tower = pkgutil.resolve_name(spec.implementation)(spec, self._dtype)
        except Exception as error:  # the code of transformers, on the checkpoint's config
            raise SetupError(f"transformers cannot build the tower: {error}") from error
        if load.weights.renamed(self.tower.name_of).lacks(spec.modules[0]):
            raise SetupError(f"the checkpoint has no {spec.modules[0]}")
        self._is_loaded = False
        if not config.lazy_tower:
            self._load(load)

        dtype = str(self._dtype).removeprefix("torch.")
        # It has the shape of KV with one layer and one head, so that the connectors can move it.
        self.layout = StateLayout("media", 1, 1, 1, spec.width, dtype)
        self.num_blocks = -(-config.mm_cache_tokens // MEDIA_BLOCK_ROWS)
        shards = (StateShard(self.layout, range(1)),)
        self.cache = Cache(PoolLayout(shards, MEDIA_BLOCK_ROWS, self.num_blocks), self.device)
        self.rows = self.cache.tensors[0].view(-1, spec.width)  # by slot

    @property
    def fingerprint(self) -> str:
        """The tower's identity. Workers that share it compute equal rows, and can exchange them."""
        protocol = str(PROTOCOL_VERSION)
        return tagged_digest(tower=self._identity, dtype=self.layout.dtype, protocol=protocol).hex()

    def reload(self, load: Loader, identity: str, writes: bool) -> None:
        """Loads new weights, or only checks them. No graph has a tower's addresses."""
        tower: Tower = pkgutil.resolve_name(self.spec.implementation)(self.spec, self._dtype)
        tower.load(replace(load, weights=load.weights.renamed(tower.name_of)))
        if writes:
            tower.on_progress = self.tower.on_progress
            self.tower, self._identity, self._is_loaded = tower, identity, True

    @property
    def spare_bytes(self) -> int:
        """The GPU memory that the tower will need, beyond what it has taken so far."""
        if self.device.type != "cuda":
            return 0
        total = torch.cuda.get_device_properties(self.device).total_memory
        working = min(_WORKING_BYTES, int(_WORKING_SHARE * total))
        return working + (0 if self._is_loaded else self.tower.weight_bytes)

    @torch.inference_mode()
    def run(self, command: RunTower) -> None:
        """Stores an item's rows, and waits for that. Raises ValueError if it cannot."""
        try:
            rows = self._compute(command)
        except (SetupError, torch.OutOfMemoryError) as error:
            raise ValueError(f"the tower cannot run here: {error}") from error
        except Exception as error:  # the code of transformers, on a client's input
            raise TowerInputError(f"the tower refused the {command.modality}: {error}") from error
        slots = slots_of(command.blocks, MEDIA_BLOCK_ROWS, range(command.num_rows))
        self.rows.index_copy_(0, upload(slots.astype(np.int64), self.device), rows)
        if (
            self.device.type == "cuda"
        ):  # the blocks may soon be another item's, and written remotely
            torch.cuda.current_stream().synchronize()

    def _compute(self, command: RunTower) -> Tensor:
        inputs = self._tensors(msgspec.msgpack.decode(command.inputs, type=TowerInputs))
        if (rows := inputs.get(EMBEDDINGS)) is None:
            if not self._is_loaded:
                load, identity = self._open_weights()
                if identity != self._identity:
                    raise SetupError("the checkpoint has changed since this worker started")
                self._load(load)
            rows = self.tower(command.modality, inputs)
        if rows.shape != (expected := (command.num_rows, self.spec.width)):
            raise ValueError(f"its output is {list(rows.shape)}, not {list(expected)}")
        return rows.to(self._dtype)

    def _load(self, load: Loader) -> None:
        started = time.monotonic()
        self.tower.load(replace(load, weights=load.weights.renamed(self.tower.name_of)))
        self._is_loaded = True
        _log.info("loaded the tower in %.1f s", time.monotonic() - started)

    def _tensors(self, inputs: TowerInputs) -> dict[str, Tensor]:
        """The inputs on the device, with floats in the model's type."""
        tensors = {
            name: torch.tensor(np.frombuffer(each.data, each.dtype), device=self.device)
            .view(each.shape)
            for name, each in inputs.arrays.items()
        }  # fmt: skip
        if inputs.pixel_scale:
            pixels = tensors["pixel_values"]
            if self.spec.pixel_layout == "patches" and pixels.ndim == 3:
                pixels = as_patches(pixels, self.spec.config.vision_config)
            scale, shift = torch.tensor((inputs.pixel_scale, inputs.pixel_shift)).to(self.device)
            outer = pixels.shape[: -3 if self.spec.pixel_layout == "planes" else -1].numel()
            if self.spec.pixel_layout == "interleaved":
                outer = pixels.numel() // len(scale)
            by_channel = pixels.view(outer, len(scale), -1).float()
            by_channel.mul_(scale[:, None]).add_(shift[:, None])
            tensors["pixel_values"] = by_channel.view(pixels.shape)
        return {n: t.to(self._dtype) if t.is_floating_point() else t for n, t in tensors.items()}
