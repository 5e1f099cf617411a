"""The `Model` of every family that a `DecoderSpec` describes."""

import logging
import pkgutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.linear.panels import Table, are_equal
from baton.kernels.linear.quantized import Matrix
from baton.models.heads.lm_head import LMHead
from baton.models.layers.embedding import Embedding, read_table
from baton.models.layers.loader import Loader
from baton.models.layers.norm import Norm
from baton.models.layers.positions import RotaryTables
from baton.models.mixers.base import Mixer
from baton.models.mlp.base import Mlp
from baton.models.model import Model
from baton.models.parallel import Shard
from baton.models.step import Step
from baton.models.traits import BlockSpec, DecoderSpec
from baton.proto.errors import SetupError

_PROGRESS_SECONDS = 5

_log = logging.getLogger(__name__)


class Decoder(Model):
    spec: DecoderSpec
    layer_class: "type[DecoderLayer] | None" = None  # for a subclass with layers of its own

    def __init__(self, load: Loader, spec: DecoderSpec, context: int) -> None:
        self.spec, shard, names = spec, load.shard, spec.names
        self.state_specs = [mixer_class(each).state_spec(each, shard) for each in spec.mixers]
        self._is_first, self._is_last = shard.is_first_stage, shard.is_last_stage
        body = load.find(names.body, f"{names.embedding}.weight")
        self._load_tables(load, body)

        def norm(name: str) -> Norm:
            return Norm(body / name, spec.norm, spec.hidden_size)

        self._first_norm = norm(names.embedding_norm) if names.embedding_norm else None
        self._final_norm = norm(names.final_norm)
        self._positions = _learned_positions(body, spec, context) if names.positions else None

        self.rotary = RotaryTables(spec, context, load.weights.device)
        self._load_layers(body, self.rotary)

    def _load_layers(self, body: Loader, rotary: RotaryTables) -> None:
        """Loads this stage's layers. A model with layers of its own overrides it and `forward`."""
        spec = self.spec
        _check_stages(spec, body.shard)
        self._layers: dict[int, DecoderLayer] = {}
        layer_class = self.layer_class or DecoderLayer
        for index in with_progress(body.shard.layers(spec.layers), spec.layers):
            layer = replace(body / f"{spec.names.layers}.{index}", transposed=spec.transposed)
            self._layers[index] = layer_class(layer, spec, index, rotary)

    def _load_tables(self, load: Loader, body: Loader) -> None:
        """Loads the embedding and the LM head, as far as this pipeline stage needs them."""
        spec, names = self.spec, self.spec.names
        shape = spec.vocab_size, spec.embedding_size
        # Embedding models are published without a head. Their steps sample all the same.
        self.generates = spec.tied_embeddings or not all(map(load.weights.lacks, names.head))
        if not self.generates:
            _log.warning("the checkpoint has no %s, so it generates no text", names.head[0])
        head = load.find(names.head, "weight")
        # As in transformers, a head that is stored counts even where the config ties it.
        has_head = head.has("weight") if spec.tied_embeddings else self.generates
        if self._is_first or (self._is_last and not has_head):
            self._embedding = Embedding(body / names.embedding, *shape)

        def head_table() -> Table | Matrix:
            if not has_head:
                return self._embedding.weight
            if load.quantization.packs_head and not spec.normalized_head:
                return head.unrounded.matrix(*shape, load.shard.part(spec.vocab_size))
            table = read_table(head, *shape)
            if spec.normalized_head:
                rows = (
                    table if isinstance(table, Tensor) else table.rows(torch.arange(table.shape[0]))
                )
                table = load.kernels.pack_table(F.normalize(rows.float()).to(rows.dtype))
            is_copy = self._is_first and are_equal(table, self._embedding.weight)
            return self._embedding.weight if is_copy else table

        if self._is_last:
            biased = head if spec.head_bias and self.generates else None
            self._lm_head = LMHead(load, head_table, spec.vocab_size, biased)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._embedding(token_ids)

    def forward(self, step: Step) -> tuple[Tensor, list[Tensor]]:
        keep, last = step.keep if self._is_last else None, self.spec.layers - 1
        # The last layer drops the other tokens, unless adapters name tokens by their places.
        drops_early = keep is not None and (step.adapters is None or not len(keep))
        drops_early &= last + 1 not in step.taps
        x, residual, tapped = self._inputs(step), None, {}
        for index, layer in self._layers.items():
            if index in step.taps:
                tapped[index] = x if residual is None else x + residual
            x, residual = layer(x, residual, step, keep if drops_early and index == last else None)
        assert residual is not None
        if not self._is_last:
            return x + residual, []
        if last + 1 in step.taps:
            tapped[last + 1] = x + residual
        if len(x):
            x = self._outputs(x, residual, step)
        if keep is not None and not drops_early:
            x = x.index_select(0, keep)
        return x, [tapped[tap] for tap in step.taps]

    def unembed(self, states: Tensor) -> Tensor:
        logits = _scaled(self._lm_head(states), self.spec.logit_scale)
        if cap := self.spec.logit_softcap:
            return logits.float().div_(cap).tanh_().mul_(cap).to(logits.dtype)
        return logits

    def mrope_rotations(self, positions: Tensor, axes: Sequence[int]) -> Tensor | None:
        return self.rotary.mixed(positions, axes)

    def _inputs(self, step: Step) -> Tensor:
        if (x := step.input_embeddings) is None:
            x = _scaled(self._embedding(step.token_ids), self.spec.embedding_scale)
            if step.media:
                x.index_copy_(0, step.media.places, step.media.rows[:, : x.shape[1]])
        if not self._is_first:
            return x
        if self._positions is not None:
            x = x + F.embedding(step.positions, self._positions)
        return self._first_norm(x, None, step.adapters)[0] if self._first_norm else x

    def _outputs(self, x: Tensor, residual: Tensor, step: Step) -> Tensor:
        return self._final_norm(x, residual, step.adapters)[0]


class DecoderLayer:
    """One layer of a decoder: a mixer, and usually an MLP.

    Its input, and its output, is the sum of two tensors. The next norm's kernel adds them.
    """

    def __init__(self, load: Loader, spec: DecoderSpec, index: int, rotary: RotaryTables) -> None:
        names, hidden, mixer = spec.names, spec.hidden_size, spec.mixers[index]
        self._mixer_norm = Norm(load / names.mixer_norm, spec.norm, hidden)
        self._mixer = mixer_class(mixer)(load / mixer.name, mixer, hidden, index, rotary)
        self._after_mixer = _output_transform(load, spec, names.mixer_output_norm)
        self._mlp: Mlp | None = None
        if mlp := spec.mlps[index]:
            self._mlp_norm = Norm(load / names.mlp_norm, spec.norm, hidden)
            self._mlp = pkgutil.resolve_name(mlp.implementation)(load / mlp.name, mlp, hidden)
            self._after_mlp = _output_transform(load, spec, names.mlp_output_norm)
        self._parallel = spec.parallel

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, keep: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Updates the state for all tokens, and returns the outputs at `keep` (None: all)."""
        mixer, mlp, adapters = self._mixer, self._mlp, step.adapters
        normed, residual = self._mixer_norm.for_product(x, residual, mixer.input_type, adapters)
        x = mixer(normed, step, keep)
        if keep is not None:
            if not len(keep):
                return x, x
            residual = residual.index_select(0, keep)
        if self._after_mixer:
            x = self._after_mixer(x)
        if mlp is None:
            return x, residual
        if self._parallel:
            return x + mlp(self._mlp_norm(residual, None, adapters)[0], adapters), residual
        normed, residual = self._mlp_norm.for_product(x, residual, mlp.input_type, adapters)
        x = mlp(normed, adapters)
        return self._after_mlp(x) if self._after_mlp else x, residual


def _check_stages(spec: DecoderSpec, shard: Shard) -> None:
    for stage in range(shard.stages):
        layers = replace(shard, stage=stage).layers(spec.layers)
        for layer in layers:
            if (source := spec.mixers[layer].source_layer) is not None and source not in layers:
                raise SetupError(
                    f"--pipeline-parallel-size {shard.stages} is not supported for this model: "
                    f"it parts layer {layer} from layer {source}, which that reads"
                )


def with_progress(layers: range, total: int) -> Iterator[int]:
    """The indices of the layers to load. Now and then, it logs how far loading has come."""
    reported = time.monotonic()
    for index in layers:
        yield index
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            _log.info("loaded %d of %d layers", index + 1, total)
            reported = time.monotonic()


def mixer_class(spec: BlockSpec) -> type[Mixer[BlockSpec]]:
    found: type[Mixer[BlockSpec]] = pkgutil.resolve_name(spec.implementation)
    return found


def _output_transform(
    load: Loader, spec: DecoderSpec, norm_name: str
) -> Callable[[Tensor], Tensor] | None:
    """The norm or scale, if any, between a mixer or an MLP and the residual."""
    if norm_name:
        norm = Norm(load / norm_name, spec.norm, spec.hidden_size)
        return lambda x: norm(x)[0]
    return None if spec.residual_scale == 1 else lambda x: x * spec.residual_scale


def _learned_positions(body: Loader, spec: DecoderSpec, context: int) -> Tensor:
    if context > spec.context:
        raise SetupError(f"it has {spec.context} positions, and the context is {context}")
    rows = range(spec.first_position, spec.first_position + spec.context)
    return (body / spec.names.positions).read("weight", (rows.stop, spec.hidden_size), rows)


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale
