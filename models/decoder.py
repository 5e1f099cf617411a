"""The decoder that serves every model."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from baton.models.attention import kv_specs
from baton.models.layer import Layer, scaled
from baton.models.layers import Embedding, Loader, Norm, Unembedding, token_table
from baton.models.positions import rotation_tables
from baton.models.spec import ModelSpec
from baton.models.state import StateSpec
from baton.models.step import Step
from baton.proto.errors import SetupError

_PROGRESS_SECONDS = 5

_log = logging.getLogger(__name__)


class Decoder:
    def __init__(self, load: Loader, spec: ModelSpec, context: int) -> None:
        self.spec, shard = spec, load.shard
        self.state_specs: Sequence[StateSpec | None] = kv_specs(spec)
        self._stage, self._is_last = shard.layers(spec.layers), shard.samples
        vocab, hidden, names = spec.vocab_size, spec.hidden_size, spec.names
        body = load.find(names.body, f"{names.embedding}.weight")
        # Models for embeddings are published without a head. Their steps sample all the same.
        self.generates = spec.tied_embeddings or not all(map(load.weights.lacks, names.head))
        if not self.generates:
            _log.warning("the checkpoint has no %s, so it only gives embeddings", names.head[0])
        head = load.find(names.head, "weight")
        # As in transformers, a head that is stored counts even where the config ties it.
        has_head = head.has("weight") if spec.tied_embeddings else self.generates
        if shard.embeds or (shard.samples and not has_head):
            self.embed = Embedding(body / names.embedding, vocab, hidden)

        def head_table() -> Tensor:
            if not has_head:
                return self.embed.weight
            table = token_table(head, vocab, hidden)
            return self.embed.weight if shard.embeds and table.equal(self.embed.weight) else table

        if shard.samples:
            self._unembed = Unembedding(load, head_table, vocab)
        self._first_norm = Norm(body / names.embedding_norm, spec) if names.embedding_norm else None
        self._final_norm = Norm(body / names.final_norm, spec)

        self._positions = None
        if spec.positions == "learned":
            if context > spec.context:
                raise SetupError(f"it has {spec.context} positions, and the context is {context}")
            rows = range(spec.first_position, spec.first_position + spec.context)
            self._positions = (body / names.positions).read("weight", (rows.stop, hidden), rows)

        self._layers: list[tuple[Norm, Layer]] = []
        reported = time.monotonic()
        for index, rotations in enumerate(rotation_tables(spec, context, load.weights.device)):
            if index not in self._stage:
                continue
            part = replace(body / f"{names.layers}.{index}", transposed=spec.transposed)
            norm = Norm(part / names.attention_norm, spec)
            self._layers.append((norm, Layer(part, spec, rotations, hidden, index)))
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                _log.info("loaded %d of %d layers", index + 1, spec.layers)
                reported = time.monotonic()

    def forward(self, step: Step) -> tuple[Tensor, list[Tensor]]:
        """The final states of the tokens at `step.keep`, and the inputs of the layers `step.taps`.

        A stage before the last returns the next stage's `input_embeddings` instead.
        """
        x, residual, tapped = self._inputs(step), None, {}
        for index, (norm, layer) in zip(self._stage, self._layers, strict=True):
            input_type = layer.attention.input_type(step.adapters)
            normed, residual = norm.for_product(x, residual, input_type)
            if index in step.taps:
                tapped[index] = residual
            state = step.kv(index)
            queries = layer.attention.store(normed, step, state)
            if step.on_stored:
                step.on_stored(index)
            kept = step.keep if index == self.spec.layers - 1 else None
            if kept is not None and not len(kept):
                return x[:0], [tapped[tap] for tap in step.taps]
            if kept is not None:
                state = state._replace(attention=state.attention.ends_only())
            x = layer.attention.attend(queries, state)
            x, residual = layer.finish(x, residual, step.adapters, kept)
        if not self._is_last:
            assert residual is not None
            return x + residual, []
        return self._final_norm(x, residual)[0], [tapped[tap] for tap in step.taps]

    def unembed(self, states: Tensor) -> Tensor:
        logits = scaled(self._unembed(states), self.spec.logit_scale)
        if cap := self.spec.logit_cap:
            return logits.float().div_(cap).tanh_().mul_(cap).to(logits.dtype)
        return logits

    def _inputs(self, step: Step) -> Tensor:
        if (x := step.input_embeddings) is None:
            x = scaled(self.embed(step.token_ids), self.spec.embedding_scale)
        if self._stage.start:
            return x
        if self._positions is not None:
            x = x + F.embedding(step.positions, self._positions)
        return self._first_norm(x)[0] if self._first_norm else x
