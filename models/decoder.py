"""The decoder that serves every model."""

import logging
import time
from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor

from baton.models.layers import (
    Attention,
    Embedding,
    Loader,
    Mlp,
    Norm,
    Tokens,
    Unembedding,
    rotation_table,
)
from baton.models.spec import ModelSpec

_PROGRESS_SECONDS = 5

_log = logging.getLogger(__name__)


class Layer(NamedTuple):
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp

    @classmethod
    def load(cls, load: Loader, spec: ModelSpec, rotations: Tensor, inputs: int) -> "Layer":
        attention = Attention(load / "self_attn", spec, rotations, inputs)
        return cls(
            attention, Norm(load / "post_attention_layernorm", spec), Mlp(load / "mlp", spec)
        )

    def finish(self, attended: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """All that follows attention. The layer's output is the sum of the two results."""
        x, residual = self.mlp_norm(self.attention.project(attended), residual)
        return self.mlp(x), residual


class Decoder:
    def __init__(self, load: Loader, spec: ModelSpec, context: int) -> None:
        self.spec = spec
        vocab, hidden, body = spec.vocab_size, spec.hidden_size, load / "model"
        self.embed = Embedding(body / "embed_tokens", vocab, hidden)
        table = self.embed if spec.tied_embeddings else Embedding(load / "lm_head", vocab, hidden)
        self.unembed = Unembedding(load, table, vocab)
        self._final_norm = Norm(body / "norm", spec)

        rotations = rotation_table(spec, context, load.weights.device)
        self._layers: list[tuple[Norm, Layer]] = []
        reported = time.monotonic()
        for index in range(spec.layers):
            part = body / f"layers.{index}"
            norm = Norm(part / "input_layernorm", spec)
            self._layers.append((norm, Layer.load(part, spec, rotations, hidden)))
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                _log.info("loaded %d of %d layers", index + 1, spec.layers)
                reported = time.monotonic()

    def __call__(
        self, tokens: Tokens, cache: Tensor, keep: Tensor | None, taps: Collection[int] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """The final states of the tokens at `keep` (None: all), and the inputs of layers `taps`.

        cache: `[layers, 2, blocks, kv_heads, block_size, head_dim]`
        """
        x, residual, tapped = self.embed(tokens.ids), None, {}
        for index, ((norm, layer), planes) in enumerate(zip(self._layers, cache, strict=True)):
            x, residual = norm(x, residual)
            if index in taps:
                tapped[index] = residual
            queries = layer.attention.store(x, tokens, planes)
            kept = keep if index == len(self._layers) - 1 else None
            if kept is not None and not len(kept):
                return x[:0], [tapped[tap] for tap in taps]
            x = layer.attention.attend(queries, tokens, planes)
            if kept is not None:
                x, residual = x.index_select(0, kept), residual.index_select(0, kept)
            x, residual = layer.finish(x, residual)
        return self._final_norm(x, residual)[0], [tapped[tap] for tap in taps]
