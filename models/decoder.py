"""The decoder that serves every model."""

import logging
import re
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import product

import torch.nn.functional as F
from torch import Tensor

from baton.models.layer import Layer, scaled
from baton.models.layers import Embedding, Loader, Norm, Tokens, Unembedding, token_table
from baton.models.positions import rotation_tables
from baton.models.spec import ModelSpec
from baton.proto.errors import SetupError

_PROGRESS_SECONDS = 5

_log = logging.getLogger(__name__)


class Decoder:
    def __init__(self, load: Loader, spec: ModelSpec, context: int, lanes: int = 1) -> None:
        self.spec, shard = spec, load.shard
        tiers, self._is_last = shard.layers(-(-spec.layers // lanes)), shard.samples
        vocab, hidden, names = spec.vocab_size, spec.hidden_size, spec.names
        body = load.find(names.body, f"{names.embedding}.weight")
        # Models for embeddings are published without a head. Their steps sample all the same.
        is_bare = not re.search("CausalLM|LMHead", str(spec.config.architectures))
        headless = is_bare and all(map(load.weights.lacks, names.head))
        self.generates = spec.tied_embeddings or not headless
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
            if index // lanes not in tiers:
                continue
            part = replace(body / f"{names.layers}.{index}", transposed=spec.transposed)
            norm = Norm(part / names.attention_norm, spec)
            self._layers.append((norm, Layer(part, spec, rotations, hidden, index)))
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                _log.info("loaded %d of %d layers", index + 1, spec.layers)
                reported = time.monotonic()

    def __call__(
        self,
        tokens: Tokens,
        cache: Tensor,
        keep: Tensor | None,
        taps: Collection[int] = (),
        other_lanes: Sequence[Tokens] = (),
        states: Tensor | None = None,
        on_stored: Callable[[int], None] | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """The final states of the tokens at `keep` (None: all), and the inputs of layers `taps`.

        Of a prompt chunk, only the last token may be kept.
        cache: `[tiers, 2, blocks, kv_heads, block_size, head_dim]`. The layers of a tier are in
        one lane each, and so use other blocks: `other_lanes` has the same tokens with those.
        A pipeline's stage starts from the `states` that the one before returned, for all tokens.
        `on_stored` is told how many tiers have had their KV enqueued.
        """
        x, residual, tapped = self._inputs(tokens) if states is None else states, None, {}
        places, lanes = product(cache, (tokens, *other_lanes)), 1 + len(other_lanes)
        for index, ((norm, layer), (planes, tokens)) in enumerate(
            zip(self._layers, places, strict=False)
        ):
            input_type = layer.attention.input_type(tokens.adapters)
            normed, residual = norm.for_product(x, residual, input_type)
            if index in taps:
                tapped[index] = residual
            queries = layer.attention.store(normed, tokens, planes)
            if on_stored and (index + 1) % lanes == 0:
                on_stored((index + 1) // lanes)
            kept = keep if self._is_last and index == len(self._layers) - 1 else None
            if kept is not None and not len(kept):
                return x[:0], [tapped[tap] for tap in taps]
            if kept is not None:
                tokens = tokens._replace(attention=tokens.attention.ends_only())
            x = layer.attention.attend(queries, tokens, planes)
            x, residual = layer.finish(x, residual, tokens.adapters, kept)
        if not self._is_last:
            assert residual is not None
            return x + residual, []
        return self._final_norm(x, residual)[0], [tapped[tap] for tap in taps]

    def unembed(self, states: Tensor) -> Tensor:
        logits = scaled(self._unembed(states), self.spec.logit_scale)
        if cap := self.spec.logit_cap:
            return logits.float().div_(cap).tanh_().mul_(cap).to(logits.dtype)
        return logits

    def _inputs(self, tokens: Tokens) -> Tensor:
        x = scaled(self.embed(tokens.ids), self.spec.embedding_scale)
        if self._positions is not None:
            x += F.embedding(tokens.positions, self._positions)
        return self._first_norm(x)[0] if self._first_norm else x
