"""The `Model`s of decoders that attend to an encoder's output: T5, BART and Whisper."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import Tensor

from baton.models.decoder import Decoder, DecoderLayer
from baton.models.families.encoder_decoder import EncoderDecoderSpec
from baton.models.layers.loader import Loader
from baton.models.layers.norm import Norm
from baton.models.layers.positions import RotaryTables
from baton.models.loading.sources import WeightSource
from baton.models.mixers.cross_attention import CrossAttention, SelfAttention
from baton.models.mlp.dense import DenseMlp
from baton.models.step import Step
from baton.models.traits import DecoderSpec, DenseMlpSpec


class CrossLayer(DecoderLayer):
    cross: CrossAttention | None = None


class CrossDecoder(Decoder):
    """A decoder that attends to an encoder's output, which comes through `cross_layers`.

    A step feeds only the decoder's tokens.
    """

    def cross_layers(self) -> Iterator[CrossAttention]:
        for layer in self._layers.values():
            if isinstance(layer, CrossLayer) and layer.cross:
                yield layer.cross

    def forward(self, step: Step) -> tuple[Tensor, list[Tensor]]:
        final, tapped = super().forward(replace(step, keep=None))
        return final if step.keep is None else final.index_select(0, step.keep), tapped


class EncoderDecoderLayer(CrossLayer):
    """One decoder layer of T5, BART or Whisper: self-attention, cross-attention and an MLP.

    Layers pass on a sum, so under `post_norm` each begins with the norm that closes the last.
    """

    def __init__(self, load: Loader, spec: DecoderSpec, index: int, rotary: RotaryTables) -> None:
        assert isinstance(spec, EncoderDecoderSpec)
        names, hidden, mlp = spec.names, spec.hidden_size, spec.mlps[index]
        assert isinstance(mlp, DenseMlpSpec)
        norms = [load / name for name in (names.mixer_norm, spec.cross_norm, names.mlp_norm)]
        if spec.post_norm:
            body = replace(load, prefix=load.prefix.removesuffix(f"{names.layers}.{index}."))
            closing = f"{names.layers}.{index - 1}.{names.mlp_norm}"
            norms = [body / (closing if index else "layernorm_embedding"), *norms[:2]]
        self._norms = [Norm(each, spec.norm, hidden) for each in norms]
        own = SelfAttention(load / spec.own.name, spec.own, hidden, index, rotary)
        cross = CrossAttention(load / spec.cross.name, spec.cross, hidden, index, rotary)
        dense = DenseMlp(load / mlp.name, mlp, hidden)
        self._blocks: list[Callable[[Tensor, Step, None], Tensor]] = [
            own,
            cross,
            lambda x, step, keep: dense(x, None),
        ]
        self.cross, self._post_norm = cross, spec.post_norm

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, keep: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        for norm, block in zip(self._norms, self._blocks, strict=True):
            normed, total = norm(x, residual)
            x, residual = block(normed, step, None), normed if self._post_norm else total
        assert residual is not None
        return x, residual


class EncoderDecoder(CrossDecoder):
    layer_class = EncoderDecoderLayer

    def __init__(self, load: Loader, spec: EncoderDecoderSpec, context: int) -> None:
        load = replace(load, weights=with_shared_table(load.weights, "decoder"))
        super().__init__(load, spec, context)
        self._last_position = spec.decoder_positions - 1
        if spec.learned_positions:
            rows = range(spec.first_position, spec.first_position + spec.decoder_positions)
            table = load.find(spec.names.body, "embed_tokens.weight") / spec.learned_positions
            self._positions = table.read("weight", (rows.stop, spec.hidden_size), rows)
        self._logit_bias = None
        if load.weights.has_buffer(load.prefix + (name := "final_logits_bias")):
            self._logit_bias = load.read(name, (1, spec.vocab_size))

    def unembed(self, states: Tensor) -> Tensor:
        logits = super().unembed(states)
        return logits if self._logit_bias is None else logits.add_(self._logit_bias)

    def _inputs(self, step: Step) -> Tensor:
        # The gateway keeps to the decoder's limit. The engine knows only the whole context.
        positions = step.positions.clamp(max=self._last_position)
        return super()._inputs(replace(step, positions=positions))


def with_shared_table(weights: WeightSource, side: str) -> WeightSource:
    """The weights, with an embedding under "encoder" or "decoder". A tied one is stored once."""
    body = "" if weights.lacks("model") else "model."
    owners = f"{side}.embed_tokens", "shared", "encoder.embed_tokens", "decoder.embed_tokens"
    wanted, *_ = names = [f"{body}{owner}.weight" for owner in owners]
    stored = next(filter(weights.has, names), wanted)
    return weights.renamed(lambda name: wanted if name == stored else name)
