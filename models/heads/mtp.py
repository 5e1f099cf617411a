"""The multi-token prediction head that some checkpoints carry: one more layer of their own kind."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from baton.models.decoder import Decoder, DecoderLayer, mixer_class
from baton.models.heads.draft_head import DraftHead
from baton.models.layers.embedding import Embedding
from baton.models.layers.linear import ColumnLinear
from baton.models.layers.loader import Loader
from baton.models.layers.norm import Norm
from baton.models.step import Step
from baton.models.traits import MtpSpec


def is_stored(load: Loader, mtp: MtpSpec) -> bool:
    """True if the checkpoint has its MTP head. transformers and most quantisers leave it out."""
    return not all(load.weights.lacks((load / root).prefix + mtp.projection) for root in mtp.roots)


class Mtp(DraftHead):
    """A multi-token prediction head, which shares the target's embedding and LM head.

    In a pipeline, the last stage has it.
    """

    def __init__(self, load: Loader, mtp: MtpSpec, target: Decoder) -> None:
        spec, self._target = target.spec, target
        self.hidden_size = hidden = spec.hidden_size
        self.state_specs = [mixer_class(mtp.mixer).state_spec(mtp.mixer, load.shard)]
        if not load.shard.is_last_stage:
            return
        self._embed: Callable[[Tensor], Tensor] = target.embed
        if not load.shard.is_first_stage:
            body = load.find(spec.names.body, f"{spec.names.embedding}.weight")
            self._embed = Embedding(body / spec.names.embedding, spec.vocab_size, hidden)

        load = load.find(mtp.roots, f"{mtp.token_norm}.weight")
        self._token_norm, self._state_norm, self._final_norm = (
            Norm(load / name, spec.norm, hidden)
            for name in (mtp.token_norm, mtp.state_norm, mtp.final_norm)
        )
        self._project = ColumnLinear.replicated(load, mtp.projection, 2 * hidden, hidden)
        names = replace(spec.names, mixer_norm=mtp.mixer_norm, mlp_norm=mtp.mlp_norm)
        own = replace(spec, mixers=(mtp.mixer,), mlps=(mtp.mlp,), names=names)
        self._layer = DecoderLayer(load / mtp.layer, own, 0, target.rotary)

    def forward(self, step: Step, before: Tensor) -> Tensor:
        parts = self._token_norm(self._embed(step.token_ids))[0], self._state_norm(before)[0]
        x, residual = self._layer(self._project(torch.cat(parts, dim=-1)), None, step, step.keep)
        return self._final_norm(x, residual)[0] if len(x) else x

    def logits(self, states: Tensor) -> Tensor:
        return self._target.unembed(states)
