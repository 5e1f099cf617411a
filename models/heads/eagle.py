"""EAGLE and EAGLE-3 draft heads, in the layouts that their makers publish.

A head reads each token together with the hidden state before it. Its makers put that pair at the
state's position; here it is at the token's, so that a block of its KV depends on no later token.
RoPE sees only differences of position, so the result is the same once position 0 is hidden.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from baton.models.layers.embedding import Embedding
from baton.models.layers.linear import ColumnLinear
from baton.models.layers.loader import Loader
from baton.models.layers.norm import Norm
from baton.models.layers.positions import RotaryTables
from baton.models.mixers.attention import Attention
from baton.models.mlp.dense import DenseMlp
from baton.models.model import Model
from baton.models.step import Step
from baton.models.traits import AttentionSpec, DecoderSpec, DenseMlpSpec


class _Layer:
    """A Llama layer without its first norm, whose attention reads `inputs` values a token."""

    def __init__(
        self, load: Loader, spec: DecoderSpec, index: int, rotary: RotaryTables, inputs: int
    ) -> None:
        mixer, mlp, hidden = spec.mixers[index], spec.mlps[index], spec.hidden_size
        assert isinstance(mixer, AttentionSpec)
        assert isinstance(mlp, DenseMlpSpec)
        self.state_spec = Attention.state_spec(mixer, load.shard)
        self._attention = Attention(
            load / mixer.name, mixer, hidden, index, rotary, inputs, first_key=1
        )
        self._norm = _norm(load / spec.names.mlp_norm, spec)
        self._mlp = DenseMlp(load / mlp.name, mlp, hidden)

    def __call__(self, x: Tensor, residual: Tensor, step: Step) -> Tensor:
        x = self._attention(x, step, None)
        normed, residual = self._norm.for_product(x, residual, self._mlp.input_type)
        return self._mlp(normed, None) + residual


class Eagle(ABC):
    taps: tuple[int, ...] = ()  # the target's layers whose inputs it reads

    def __init__(self, load: Loader, spec: DecoderSpec, target: Model, layers: list[_Layer]):
        self.spec, self._target, self._layers = spec, target, layers
        self.state_specs = [layer.state_spec for layer in layers]
        self._embed: Callable[[Tensor], Tensor] = target.embed
        if load.has("embed_tokens.weight"):
            self._embed = Embedding(load / "embed_tokens", spec.vocab_size, spec.hidden_size)

    @abstractmethod
    def condense(self, final: Tensor, tapped: list[Tensor]) -> Tensor:
        """The state that the head reads, from the target's final states and tapped inputs."""

    @abstractmethod
    def forward(self, step: Step, before: Tensor) -> Tensor:
        """Predicts each token's state from the token and the state `before` it."""

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor: ...


class Eagle1(Eagle):
    """Also EAGLE-2, which differs only in how drafts are arranged."""

    def __init__(self, load: Loader, spec: DecoderSpec, target: Model, context: int) -> None:
        hidden, rotary = spec.hidden_size, RotaryTables(spec, context, load.weights.device)
        parts = [load / f"layers.{index}" for index in range(spec.layers)]
        layers = [_Layer(part, spec, index, rotary, hidden) for index, part in enumerate(parts)]
        super().__init__(load, spec, target, layers)
        self._mix = ColumnLinear.replicated(load, "fc", 2 * hidden, hidden, load.has("fc.bias"))
        self._norms = [None, *(_norm(part / "input_layernorm", spec) for part in parts[1:])]

    def condense(self, final: Tensor, tapped: list[Tensor]) -> Tensor:
        return final

    def forward(self, step: Step, before: Tensor) -> Tensor:
        state = self._mix(torch.cat((self._embed(step.token_ids), before), dim=-1))
        for norm, layer in zip(self._norms, self._layers, strict=True):
            state = layer(norm(state)[0] if norm else state, state, step)
        return state

    def logits(self, states: Tensor) -> Tensor:
        return self._target.unembed(states)


class Eagle3(Eagle):
    def __init__(
        self, load: Loader, spec: DecoderSpec, target: Model, context: int, draft_vocab_size: int
    ) -> None:
        hidden, depth, part = spec.hidden_size, target.spec.layers, load / "midlayer"
        rotary = RotaryTables(spec, context, load.weights.device)
        super().__init__(load, spec, target, [_Layer(part, spec, 0, rotary, 2 * hidden)])
        self.taps = (2, depth // 2, depth - 3)
        self._fuse = ColumnLinear.replicated(load, "fc", 3 * hidden, hidden)
        self._token_norm = _norm(part / "input_layernorm", spec)
        self._state_norm = _norm(part / "hidden_norm", spec)
        self._final_norm = _norm(load / "norm", spec)
        # It scores only the commonest tokens. `d2t` holds how far each one's real id lies ahead.
        self._lm_head = ColumnLinear.replicated(load, "lm_head", hidden, draft_vocab_size)
        self._ids = torch.arange(draft_vocab_size, device=load.weights.device)
        if load.has("d2t"):
            self._ids += load.read("d2t", (draft_vocab_size,))

    def condense(self, final: Tensor, tapped: list[Tensor]) -> Tensor:
        return self._fuse(torch.cat(tapped, dim=-1))

    def forward(self, step: Step, before: Tensor) -> Tensor:
        parts = (self._token_norm(self._embed(step.token_ids))[0], self._state_norm(before)[0])
        return self._layers[0](torch.cat(parts, dim=-1), before, step)

    def logits(self, states: Tensor) -> Tensor:
        scored = self._lm_head(self._final_norm(states)[0])
        logits = scored.new_full((len(scored), self.spec.vocab_size), -torch.inf)
        return logits.index_copy_(1, self._ids, scored)


def _norm(load: Loader, spec: DecoderSpec) -> Norm:
    return Norm(load, spec.norm, spec.hidden_size)
