"""The `Model` of OPT-350m: each norm follows its residual add, and embeddings are projected."""

from dataclasses import replace

from torch import Tensor

from baton.models.decoder import Decoder, DecoderLayer
from baton.models.families.opt import PostNormSpec
from baton.models.layers.linear import ColumnLinear, Projection
from baton.models.layers.loader import Loader
from baton.models.layers.norm import Norm
from baton.models.layers.positions import RotaryTables
from baton.models.mixers.attention import Attention
from baton.models.mlp.dense import DenseMlp
from baton.models.step import Step
from baton.models.traits import AttentionSpec, DecoderSpec, DenseMlpSpec


class PostNormLayer(DecoderLayer):
    """A decoder layer whose norms follow its residual adds.

    Layers pass on a sum, so each begins with the closing norm of the layer before it. The last
    layer's closing norm serves as the model's final norm.
    """

    def __init__(self, load: Loader, spec: DecoderSpec, index: int, rotary: RotaryTables) -> None:
        names, hidden, mixer, mlp = spec.names, spec.hidden_size, spec.mixers[0], spec.mlps[0]
        assert isinstance(mixer, AttentionSpec)
        assert isinstance(mlp, DenseMlpSpec)
        before = replace(load, prefix=load.prefix.removesuffix(f"{index}.")) / str(index - 1)
        self._input_norm = Norm(before / names.mlp_norm, spec.norm, hidden) if index else None
        self._attention = Attention(load / mixer.name, mixer, hidden, index, rotary)
        self._mixer_norm = Norm(load / names.mixer_norm, spec.norm, hidden)
        self._dense = DenseMlp(load / mlp.name, mlp, hidden)

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, keep: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        residual = self._input_norm(x, residual, step.adapters)[0] if self._input_norm else x
        x = self._attention(residual, step, keep)
        if keep is not None:
            if not len(keep):
                return x, x
            residual = residual.index_select(0, keep)
        residual = self._mixer_norm(x, residual, step.adapters)[0]
        return self._dense(residual, step.adapters), residual


class PostNormDecoder(Decoder):
    layer_class = PostNormLayer

    def __init__(self, load: Loader, spec: PostNormSpec, context: int) -> None:
        super().__init__(load, spec, context)
        body = load.find(spec.names.body, f"{spec.names.embedding}.weight").unrounded
        self._project_in, self._project_out = (  # whole on every rank
            ColumnLinear(body, inputs, Projection(name, outputs, range(outputs)))
            for name, (outputs, inputs) in spec.projections(-1).items()
        )

    def _inputs(self, step: Step) -> Tensor:
        if self._is_first:
            given = step.input_embeddings
            rows = self.embed(step.token_ids) if given is None else given
            step = replace(step, input_embeddings=self._project_in(rows, step.adapters))
        return super()._inputs(step)

    def _outputs(self, x: Tensor, residual: Tensor, step: Step) -> Tensor:
        return self._project_out(super()._outputs(x, residual, step), step.adapters)
