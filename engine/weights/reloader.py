"""Replaces one rank's weights in place, and works out their new identity."""

from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from baton.engine.media.tower_runner import TowerRunner
from baton.models.decoder import Decoder
from baton.models.heads import mtp
from baton.models.heads.draft_head import DraftHead
from baton.models.heads.tasks import TaskHeads, load_heads
from baton.models.layers.loader import Loader
from baton.models.loading.hub import Checkpoint
from baton.models.loading.refill import RefillStore, refill
from baton.models.loading.sources import WeightSource
from baton.models.loading.store import WeightStore
from baton.models.model import Model
from baton.models.registry import build_model
from baton.models.spec import ModelSpec
from baton.proto.errors import SetupError
from baton.proto.hashing import tagged_digest

# A trainer rewrites these settings when it saves a checkpoint, and they change no logit.
_INCIDENTAL = {"transformers_version", "dtype", "torch_dtype", "_name_or_path", "use_cache"}
_INCIDENTAL |= {"bos_token_id", "eos_token_id", "pad_token_id", "architectures"}


def settings_of(spec: ModelSpec) -> dict[str, Any]:
    """All of a model's config that new weights must share with the old, by dotted name."""

    def flat(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for key, value in config.items():
            if isinstance(value, dict):
                yield from flat(value, f"{prefix}{key}.")
            elif key not in _INCIDENTAL:
                yield f"{prefix}{key}", value

    configs = [spec.config, spec.tower.config] if spec.tower else [spec.config]
    settings = {key: value for each in configs for key, value in flat(each.to_dict())}
    return settings | {"quantization": spec.quantization}


def weights_identity(checkpoint: str, heads: TaskHeads) -> str:
    """A digest of all that decides an answer, whatever the ranks, the types and the draft."""
    return tagged_digest(checkpoint=checkpoint, embedding_head=" ".join(heads.identity)).hex()


@dataclass(frozen=True)
class NewWeights:
    source: WeightSource
    digest: str


@dataclass(kw_only=True)
class Reloader:
    """Replaces one rank's weights in place. No step may run while it checks or writes.

    The config, a separate draft model and sentence-transformers' modules stay as they were.
    """

    checkpoint: Checkpoint  # that the rank started with
    settings: dict[str, Any]  # see `settings_of`
    names: Set[str]  # of that checkpoint's tensors
    loader: Loader  # the target's, whose source is not used
    open_module: Callable[[Path], WeightSource]
    context: int
    store: WeightStore
    matrices: dict[str, Sequence[Any]]  # by name, as the stores gave them
    model: Model
    heads: TaskHeads
    own_head: DraftHead | None
    towers: TowerRunner | None
    identity: dict[str, str]  # of all that decides KV, by name

    @property
    def fingerprint(self) -> str:
        return tagged_digest(**self.identity).hex()

    @property
    def weights(self) -> str:
        return weights_identity(self.identity["target"], self.heads)

    def weights_of(self, new: NewWeights) -> str:
        """What `weights` would be after `write`."""
        return weights_identity(self._target(new), self.heads)

    def check(self, new: NewWeights) -> None:
        """Loads every tensor and writes none. Raises SetupError if `write` would fail."""
        self._load(new, writes_matrices=False, writes=False)

    def write(self, new: NewWeights) -> None:
        """Writes new weights. After any error the model may be a mixture, and must not be used."""
        with self.store.overwriting(self._target(new)) as is_needed:
            self._load(new, writes_matrices=is_needed, writes=True)
        self.identity["target"] = self._target(new)

    def _target(self, new: NewWeights) -> str:
        return f"{self.checkpoint.config_digest} {new.digest}"

    @torch.inference_mode()
    def _load(self, new: NewWeights, writes_matrices: bool, writes: bool) -> None:
        store, spec = RefillStore(self.matrices, self.store, writes_matrices), self.model.spec
        source = new.source.replacing(self.names)
        load = replace(self.loader, weights=source, store=store, adapters=None)
        try:
            model = build_model(load, spec, self.context)
            if model.generates != self.model.generates:
                raise SetupError("only one of the old and the new weights has an output head")
            heads = load_heads(self.checkpoint.folder, spec, load, self.open_module, model)
            head = self._own_head(load, model)
            refill((self.model, self.heads, self.own_head), (model, heads, head), writes)
            if self.towers:
                self.towers.reload(replace(load, store=WeightStore()), self._target(new), writes)
        except torch.OutOfMemoryError as error:
            raise SetupError(f"there is no memory to load a layer in: {error}") from error
        if new.source.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        if not new.source.is_unchanged():
            raise SetupError("the new weights were changed while they were being read")

    def _own_head(self, load: Loader, model: Model) -> DraftHead | None:
        """The MTP head in the new weights, or None.

        Trainers drop the head. The old one then drafts on, which changes no answer.
        """
        if not (self.own_head and isinstance(model, Decoder) and (spec := model.spec.mtp)):
            return None
        return mtp.Mtp(load, spec, model) if mtp.is_stored(load, spec) else None
