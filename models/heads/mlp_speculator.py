"""The MLP speculator: a draft head with one small stage for each token. Ranks do not divide it."""

import math
from functools import cache
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from baton.models.layers.linear import ColumnLinear
from baton.models.layers.loader import Loader
from baton.models.spec import ModelSpec

_EPS = 1e-6


class MlpSpeculator:
    def __init__(self, load: Loader, config: dict[str, Any], target: ModelSpec) -> None:
        hidden, vocab = target.hidden_size, target.vocab_size
        self.depth: int = config["n_predict"]
        self.width: int = config.get("inner_dim") or hidden
        self._scales_input = config.get("scale_input", False)
        # So that the target's state still makes half of the last stage's, in variance.
        self._state_weight = 0.5 ** (0.5 / self.depth)
        self._token_weight = math.sqrt((1 - self._state_weight**2) * self.width / 2)

        load = load if load.has("proj.0.weight") else load / "speculator"
        read = cache(load.read)
        linear = cache(lambda name, inputs, n: ColumnLinear.replicated(load, name, inputs, n))
        tied, width = config.get("tie_weights", False), self.width
        # Tied stages share everything but the first projection, whose input is the target's.
        stages = [0 if tied else index for index in range(self.depth)]
        later = [1 if tied else index for index in range(1, self.depth)]
        self._project = [linear("proj.0", hidden, width)]
        self._project += [linear(f"proj.{index}", width, width) for index in later]
        self._unembed = [linear(f"head.{index}", width, vocab) for index in stages]
        self._embed = [read(f"emb.{index}.weight", (vocab, width)) for index in stages]
        self._gain = [read(f"ln.{index}.weight", (width,)) for index in stages]
        self._shift = [read(f"ln.{index}.bias", (width,)) for index in stages]

    def __call__(self, ids: Tensor, before: Tensor, depth: int) -> Tensor:
        if depth == 0 and self._scales_input:
            before = _normalize(before) / math.sqrt(2)
        mixed = self._project[depth](before) * self._state_weight
        mixed += F.embedding(ids, self._embed[depth]) * self._token_weight
        return F.gelu(_normalize(mixed) * self._gain[depth] + self._shift[depth])

    def logits(self, states: Tensor, depth: int) -> Tensor:
        return self._unembed[depth](states)


def _normalize(x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[1:], eps=_EPS).to(x.dtype)
