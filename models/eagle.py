"""EAGLE and EAGLE-3 heads, in the layouts that their makers publish.

A head reads each token together with the state before it. Its makers put that pair at the state's
position; here it is at the token's, so that a block of its KV depends on no later token. Rotary
attention sees only differences of position, so the result is the same once position 0 is hidden.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from baton.models.attention import kv_specs
from baton.models.decoder import Decoder
from baton.models.layer import Layer
from baton.models.layers import ColumnLinear, Embedding, Loader, Norm
from baton.models.positions import rotation_table
from baton.models.spec import ModelSpec
from baton.models.step import Step


class Eagle(ABC):
    taps: tuple[int, ...] = ()

    def __init__(self, load: Loader, spec: ModelSpec, target: Decoder) -> None:
        self.spec, self._target, self._embed = spec, target, target.embed
        self.state_specs = kv_specs(spec)
        if load.has("embed_tokens.weight"):
            self._embed = Embedding(load / "embed_tokens", spec.vocab_size, spec.hidden_size)

    @abstractmethod
    def condense(self, final: Tensor, tapped: list[Tensor]) -> Tensor:
        """The state that the head reads, from the target's."""

    @abstractmethod
    def forward(self, step: Step, before: Tensor) -> Tensor:
        """Its guess at each token's state."""

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor: ...


class Eagle1(Eagle):
    """Also EAGLE-2, which differs only in how drafts are arranged."""

    def __init__(self, load: Loader, spec: ModelSpec, target: Decoder, context: int) -> None:
        super().__init__(load, spec, target)
        hidden, rotations = spec.hidden_size, rotation_table(spec, context, load.weights.device)
        self._mix = ColumnLinear.whole(load, "fc", 2 * hidden, hidden, bias=load.has("fc.bias"))
        parts = [load / f"layers.{index}" for index in range(spec.layers)]
        self._layers = [Layer(part, spec, rotations, hidden) for part in parts]
        self._norms = [None, *(Norm(part / "input_layernorm", spec) for part in parts[1:])]

    def condense(self, final: Tensor, tapped: list[Tensor]) -> Tensor:
        return final

    def forward(self, step: Step, before: Tensor) -> Tensor:
        state = self._mix(torch.cat((self._embed(step.token_ids), before), dim=-1))
        for index, (norm, layer) in enumerate(zip(self._norms, self._layers, strict=True)):
            state = _through(layer, norm(state)[0] if norm else state, state, step, index)
        return state

    def logits(self, states: Tensor) -> Tensor:
        return self._target.unembed(states)


class Eagle3(Eagle):
    def __init__(
        self, load: Loader, spec: ModelSpec, target: Decoder, context: int, known: int
    ) -> None:
        super().__init__(load, spec, target)
        hidden, depth, part = spec.hidden_size, target.spec.layers, load / "midlayer"
        self.taps = (2, depth // 2, depth - 3)
        self._fuse = ColumnLinear.whole(load, "fc", 3 * hidden, hidden)
        self._token_norm = Norm(part / "input_layernorm", spec)
        self._state_norm = Norm(part / "hidden_norm", spec)
        rotations = rotation_table(spec, context, load.weights.device)
        self._layer = Layer(part, spec, rotations, 2 * hidden)
        self._final_norm = Norm(load / "norm", spec)
        # It scores the `known` commonest tokens. `d2t` holds how far each one's real id lies ahead.
        self._unembed = ColumnLinear.whole(load, "lm_head", hidden, known)
        self._ids = torch.arange(known, device=load.weights.device)
        if load.has("d2t"):
            self._ids += load.read("d2t", (known,))

    def condense(self, final: Tensor, tapped: list[Tensor]) -> Tensor:
        return self._fuse(torch.cat(tapped, dim=-1))

    def forward(self, step: Step, before: Tensor) -> Tensor:
        parts = (self._token_norm(self._embed(step.token_ids))[0], self._state_norm(before)[0])
        return _through(self._layer, torch.cat(parts, dim=-1), before, step, 0)

    def logits(self, states: Tensor) -> Tensor:
        known = self._unembed(self._final_norm(states)[0])
        logits = known.new_full((len(known), self.spec.vocab_size), -torch.inf)
        return logits.index_copy_(1, self._ids, known)


def _through(layer: Layer, x: Tensor, residual: Tensor, step: Step, index: int) -> Tensor:
    queries = layer.attention.store(x, step, step.kv(index))
    x, residual = layer.finish(
        layer.attention.attend(queries, step.kv(index), first_key=1), residual
    )
    return x + residual
