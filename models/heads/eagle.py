"""EAGLE and EAGLE-3 draft heads, in the layouts that are published."""

from collections.abc import Callable

import torch
from torch import Tensor

from baton.models.heads.draft_head import DraftHead
from baton.models.heads.eagle_config import Eagle3Spec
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
from baton.proto.errors import SetupError

_OLD_FC_NORMS = ("aux_norm_low", "aux_norm_mid", "aux_norm_high")


class _Layer:
    """A Llama layer without its first norm, whose attention reads `inputs` values a token."""

    def __init__(
        self, load: Loader, spec: DecoderSpec, index: int, rotary: RotaryTables, inputs: int
    ) -> None:
        mixer, mlp, hidden = spec.mixers[index], spec.mlps[index], spec.hidden_size
        assert isinstance(mixer, AttentionSpec)
        assert isinstance(mlp, DenseMlpSpec)
        self.state_spec = Attention.state_spec(mixer, load.shard)
        self._attention = Attention(load / mixer.name, mixer, hidden, index, rotary, inputs)
        self._norm = _norm(load / spec.names.mlp_norm, spec)
        self._mlp = DenseMlp(load / mlp.name, mlp, hidden)

    def __call__(self, x: Tensor, residual: Tensor, step: Step, keep: Tensor | None) -> Tensor:
        if not len(x := self._attention(x, step, keep)):
            return x
        residual = residual if keep is None else residual.index_select(0, keep)
        normed, residual = self._norm.for_product(x, residual, self._mlp.input_type)
        return self._mlp(normed, None) + residual


class Eagle1(DraftHead):
    """The draft head of EAGLE, and of EAGLE-2, which differs only in how drafts are arranged."""

    def __init__(self, load: Loader, spec: DecoderSpec, target: Model, context: int) -> None:
        hidden, rotary = spec.hidden_size, RotaryTables(spec, context, load.weights.device)
        parts = [load / f"layers.{index}" for index in range(spec.layers)]
        self._layers = [_Layer(part, spec, at, rotary, hidden) for at, part in enumerate(parts)]
        self.hidden_size, self.state_specs = hidden, [each.state_spec for each in self._layers]
        self._embed, self._target = _embedding(load, spec, target), target
        self._mix = ColumnLinear.replicated(load, "fc", 2 * hidden, hidden, load.has("fc.bias"))
        self._norms = [None, *(_norm(part / "input_layernorm", spec) for part in parts[1:])]

    def forward(self, step: Step, before: Tensor) -> Tensor:
        state = self._mix(torch.cat((self._embed(step.token_ids), before), dim=-1))
        for norm, layer in zip(self._norms, self._layers, strict=True):
            keep = step.keep if layer is self._layers[-1] else None
            state = layer(norm(state)[0] if norm else state, state, step, keep)
        return state

    def logits(self, states: Tensor) -> Tensor:
        return self._target.unembed(states)


class Eagle3(DraftHead):
    def __init__(self, load: Loader, head: Eagle3Spec, target: Model, context: int) -> None:
        if load.has("layers.1.post_attention_layernorm.weight"):
            raise SetupError("an EAGLE-3 head with several layers is not supported")
        spec, width, self._spec = head.layer, target.spec.hidden_size, head
        self.hidden_size, self.taps = (hidden := spec.hidden_size), head.taps
        fused = width * len(head.taps)
        self._input_norm = _norm(load / "input_norm", spec, fused) if head.norm_before_fc else None
        self._tap_norms = [
            _norm(load.find((f"fc_norm.{at}", *_OLD_FC_NORMS[at : at + 1]), "weight"), spec, width)
            for at in range(len(head.taps) * head.fc_norm)
        ]
        self._fuse = ColumnLinear.replicated(load, "fc", fused, hidden, load.has("fc.bias"))

        part = load.find(("midlayer", "layers.0"), "hidden_norm.weight")
        rotary = RotaryTables(spec, context, load.weights.device)
        self._layer = _Layer(part, spec, 0, rotary, 2 * hidden)
        self.state_specs, self._embed = [self._layer.state_spec], _embedding(load, spec, target)
        self._token_norm = _norm(part / "input_layernorm", spec)
        self._state_norm = _norm(part / "hidden_norm", spec)
        self._final_norm = _norm(load / "norm", spec)

        # It may score only the commonest tokens. `d2t` holds how far each one's real id lies ahead.
        known = head.draft_vocab_size or spec.vocab_size
        self._lm_head: Callable[[Tensor], Tensor] = target.unembed
        if not load.weights.lacks("lm_head") or (known, hidden) != (spec.vocab_size, width):
            self._lm_head = ColumnLinear.replicated(load, "lm_head", hidden, known)
        self._ids = torch.arange(known, device=load.weights.device)
        if load.has("d2t"):
            self._ids += load.read("d2t", (known,))
        if self._ids.min() < 0 or self._ids.max() >= spec.vocab_size:
            raise SetupError("it scores a token outside the vocabulary")

    def condense(self, final: Tensor, tapped: list[Tensor]) -> Tensor:
        if self._tap_norms:
            tapped = [norm(x)[0] for norm, x in zip(self._tap_norms, tapped, strict=True)]
        joined = torch.cat(tapped, dim=-1)
        return self._fuse(self._input_norm(joined)[0] if self._input_norm else joined)

    def forward(self, step: Step, before: Tensor) -> Tensor:
        token, state = self._token_norm(self._embed(step.token_ids))[0], self._state_norm(before)[0]
        residual = state if self._spec.norm_before_residual else before
        x = self._layer(torch.cat((token, state), dim=-1), residual, step, step.keep)
        return self._final_norm(x)[0] if self._spec.norm_output and len(x) else x

    def logits(self, states: Tensor) -> Tensor:
        scored = self._lm_head(states if self._spec.norm_output else self._final_norm(states)[0])
        logits = scored.new_full((len(scored), self._spec.layer.vocab_size), -torch.inf)
        return logits.index_copy_(1, self._ids, scored)


def _embedding(load: Loader, spec: DecoderSpec, target: Model) -> Callable[[Tensor], Tensor]:
    """The head's own table, or the target's if it has none and that one fits."""
    if load.has("embed_tokens.weight") or spec.hidden_size != target.spec.hidden_size:
        return Embedding(load / "embed_tokens", spec.vocab_size, spec.hidden_size)
    return target.embed


def _norm(load: Loader, spec: DecoderSpec, size: int | None = None) -> Norm:
    return Norm(load, spec.norm, size or spec.hidden_size)
