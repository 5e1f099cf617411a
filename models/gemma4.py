"""The `Model` of Gemma 4, whose layers have a structure of their own."""

from dataclasses import replace

from torch import Tensor

from baton.models.decoder import Decoder, with_progress
from baton.models.families.gemma4 import Gemma4Spec
from baton.models.layers.embedding import Embedding
from baton.models.layers.linear import ColumnLinear
from baton.models.layers.loader import Loader
from baton.models.layers.norm import Norm
from baton.models.layers.positions import RotaryTables
from baton.models.mixers.attention import Attention
from baton.models.mlp.dense import DenseMlp
from baton.models.mlp.experts import ExpertsMlp
from baton.models.parallel import Shard
from baton.models.step import Step
from baton.models.traits import ExpertsSpec
from baton.proto.errors import SetupError


class Gemma4(Decoder):
    """The decoder of Gemma 4.

    Pipeline stages divide the layers that store KV. The last stage also has all the others.
    """

    spec: Gemma4Spec

    def _load_layers(self, body: Loader, rotary: RotaryTables) -> None:
        spec, own = self.spec, _stage_layers(self.spec, body.shard)
        self.state_specs = self.state_specs[: spec.kv_layers]  # the engine divides them likewise
        self._own_layers = {
            index: _Layer(body / f"layers.{index}", spec, index, rotary)
            for index in with_progress(own, spec.layers)
        }
        self._per_layer = _PerLayerInputs(body, spec) if spec.per_layer_size else None
        if self._per_layer and not hasattr(self, "_embedding"):  # every stage needs it then
            self._embedding = Embedding(body / "embed_tokens", spec.vocab_size, spec.hidden_size)

    def forward(self, step: Step) -> tuple[Tensor, list[Tensor]]:
        spec, keep = self.spec, step.keep if self._is_last else None
        # Once the last KV is stored, only the kept tokens matter. That skips most of a prompt's
        # work in models that share KV. Adapters name tokens by their places, so they forbid it.
        drops_early = (
            keep is not None and not step.taps and (step.adapters is None or not len(keep))
        )
        x, per_layer, tapped = self._inputs(step), None, {}
        if self._per_layer:
            ids = step.token_ids
            embedded = x if self._is_first else self.embed(ids) * spec.embedding_scale
            if step.media:  # in the per-layer table, a picture's tokens count as padding
                ids = ids.index_fill(0, step.media.places, spec.config.pad_token_id)
                embedded.index_copy_(0, step.media.places, step.media.rows)
            per_layer = self._per_layer(ids, embedded, step.adapters)
        for index, layer in self._own_layers.items():
            if index in step.taps:
                tapped[index] = x
            kept = keep if drops_early and index >= spec.kv_layers - 1 else None
            if not len(
                x := layer(x, None if per_layer is None else per_layer[:, index], step, kept)
            ):
                return x, []
        if not self._is_last:
            return x, []
        if keep is not None and not drops_early:
            x = x.index_select(0, keep)
        tapped[self.spec.layers] = x
        return self._final_norm(x)[0] if len(x) else x, [tapped[tap] for tap in step.taps]


def _stage_layers(spec: Gemma4Spec, shard: Shard) -> range:
    """This stage's layers. Raises SetupError if a layer would read the KV of another stage."""
    sources = {mixer.kv_layer for mixer in spec.mixers} - {None}
    most = spec.kv_layers
    while not sources <= set(Shard(stage=most - 1, stages=most).layers(spec.kv_layers)):
        most -= 1
    if shard.stages > most:
        raise SetupError(f"--pipeline-parallel-size can be at most {most} for this model")
    own = shard.layers(spec.kv_layers)
    return range(own.start, spec.layers) if shard.is_last_stage else own


class _Layer:
    def __init__(self, load: Loader, spec: Gemma4Spec, index: int, rotary: RotaryTables) -> None:
        hidden, mixer, mlp = spec.hidden_size, spec.mixers[index], spec.mlps[index]
        self._input_norm, self._attention_norm, self._mlp_input_norm, self._mlp_norm = (
            Norm(load / f"{place}_layernorm", spec.norm, hidden)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self._attention = Attention(load / mixer.name, mixer, hidden, index, rotary)
        self._mlp = DenseMlp(load / mlp.name, mlp, hidden)
        self._experts = _Experts(load, spec, spec.experts) if spec.experts else None
        self._gate = _PerLayerGate(load, spec, mlp.activation) if spec.per_layer_size else None
        self._scalar, self._stores = load.read("layer_scalar", (1,)), mixer.kv_layer is None

    def __call__(
        self, x: Tensor, per_layer: Tensor | None, step: Step, keep: Tensor | None
    ) -> Tensor:
        """The outputs at `keep` (None: all). If the layer stores no KV, `x` has only those."""
        attention, mlp, adapters = self._attention, self._mlp, step.adapters
        normed, _ = self._input_norm.for_product(x, None, attention.input_type, adapters)
        y = attention(normed, step, keep)
        if not len(y):
            return y
        if keep is not None and self._stores:
            x = x.index_select(0, keep)
        y, _ = self._attention_norm(y)
        normed, x = self._mlp_input_norm.for_product(y, x, mlp.input_type, adapters)
        y = mlp(normed, adapters)
        terms = self._experts(x, y, adapters) if self._experts else (y, None)
        x = self._mlp_norm(*terms)[0].add_(x)
        if self._gate and per_layer is not None:
            x += self._gate(x, per_layer if keep is None else per_layer[keep], adapters)
        return x.mul_(self._scalar)


class _Experts:
    """The experts beside a layer's MLP. Each of the two has its own norms."""

    def __init__(self, load: Loader, spec: Gemma4Spec, experts: ExpertsSpec) -> None:
        hidden = spec.hidden_size
        self._input_norm, self._dense_norm, self._output_norm = (
            Norm(load / f"{place}_feedforward_layernorm_{number}", spec.norm, hidden)
            for place, number in (("pre", 2), ("post", 1), ("post", 2))
        )
        self._router_gain = load.read("router.scale", (hidden,)).float() * hidden**-0.5
        self._experts, self._eps = ExpertsMlp(load, experts, hidden), spec.norm.eps
        self._add_norm, self._shard = load.kernels.add_norm, load.shard

    def __call__(self, x: Tensor, dense: Tensor, adapters: Tensor | None) -> tuple[Tensor, Tensor]:
        """The normed outputs of the MLP and of the experts, from the former and the residual."""
        router_input = self._add_norm(x, None, self._router_gain, None, self._eps)[0]
        routed = self._experts.partial(self._input_norm(x)[0], router_input, adapters)
        return self._dense_norm(dense)[0], self._output_norm(self._shard.all_reduce(routed))[0]


class _PerLayerInputs:
    """A small input for each layer, from the token's row of a table and from its embedding."""

    def __init__(self, body: Loader, spec: Gemma4Spec) -> None:
        self._size, hidden = spec.per_layer_size, spec.hidden_size
        width = spec.layers * self._size
        self._table = Embedding(body / "embed_tokens_per_layer", spec.vocab_size, width)
        self._project = ColumnLinear.whole(body, "per_layer_model_projection", hidden, width)
        # The projection is to be divided by sqrt(hidden), which changes only the norm's epsilon.
        norm = replace(spec.norm, eps=spec.norm.eps * hidden)
        self._norm = Norm(body / "per_layer_projection_norm", norm, self._size)

    def __call__(self, token_ids: Tensor, embedded: Tensor, adapters: Tensor | None) -> Tensor:
        """Each token's input to each layer, as `[tokens, layers, per_layer_size]`."""
        shape = len(token_ids), -1, self._size
        inputs = self._norm(self._project(embedded, adapters).reshape(-1, self._size))[0].view(
            shape
        )
        return inputs.add_(self._table(token_ids).view(shape), alpha=self._size**0.5).mul_(0.5**0.5)


class _PerLayerGate:
    """What a layer adds for its per-layer input."""

    def __init__(self, load: Loader, spec: Gemma4Spec, activation: str) -> None:
        hidden, size = spec.hidden_size, spec.per_layer_size
        self._in = ColumnLinear.whole(load, "per_layer_input_gate", hidden, size)
        self._out = ColumnLinear.whole(load, "per_layer_projection", size, hidden)
        self._norm = Norm(load / "post_per_layer_input_norm", spec.norm, hidden)
        self._activate, self._activation = load.kernels.activate, activation

    def __call__(self, x: Tensor, per_layer: Tensor, adapters: Tensor | None) -> Tensor:
        gates = self._activate(self._in(x, adapters), self._activation, False)
        return self._norm(self._out(gates.mul_(per_layer), adapters))[0]
