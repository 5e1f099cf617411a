"""Builds a model's step context: looks a batch up in the rows, and binds each layer's state."""

from torch import Tensor

from baton.engine.execution.batch import Batch
from baton.engine.execution.rank import Rank
from baton.engine.execution.state_plan import TARGET
from baton.kernels.attention.plan import AttentionBatch
from baton.kernels.latent.plan import LatentBatch
from baton.kernels.recurrent.plan import RecurrentBatch
from baton.models.state import KVSpec, LatentSpec, RecurrentSpec
from baton.models.step import KVState, LatentState, LayerState, RecurrentState, Step


def look_up(
    rank: Rank, batch: Batch, offsets: Tensor, group: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """The ids, positions and slots of the tokens at `offsets`, found on the device."""
    rows = rank.table.groups[group]
    return rank.kernels.prepare_inputs(rows, batch.token_rows, offsets, rank.block_size)


def make_step(rank: Rank, model: str, batch: Batch) -> tuple[Step, Tensor]:
    """The step context of the model of that name, and the tokens' slots in the first group."""
    ids, positions, first_slots = look_up(rank, batch, batch.offsets)
    chunks = batch.bucket.chunks if batch.bucket else batch.spans.chunks
    states: dict[int, LayerState] = {}
    latent: LatentBatch | None = None  # one for all layers, as it carries the selected keys on
    recurrent: RecurrentBatch | None = None
    for spec, layers, group, indices in rank.plan.layer_sets[model]:
        is_paged = group and not isinstance(spec, RecurrentSpec)
        slots = look_up(rank, batch, batch.offsets, group)[2] if is_paged else first_slots
        table = rank.table.groups[group].block_table
        tensors = [rank.cache.tensors[index] for index in indices]
        if isinstance(spec, KVSpec):
            work = batch.work[spec.num_heads, spec.num_kv_heads]
            attention = AttentionBatch(batch.spans, work[0], table, positions, *work[1:], chunks)
            for layer, cache in zip(layers, tensors[0].unbind(), strict=True):
                states[layer] = KVState(cache, slots, attention)
        elif isinstance(spec, LatentSpec):
            assert batch.latent_work is not None
            inputs = batch.spans, table, batch.token_rows, positions
            latent = latent or LatentBatch(*inputs, *batch.latent_work)
            for layer, cache in zip(layers, tensors[0].unbind(), strict=True):
                states[layer] = LatentState(cache[0, :, 0], slots, latent)
        else:
            recurrent = recurrent or _locate_spans(rank, batch, group)
            for at, layer in enumerate(layers):
                pairs = zip(spec.sections, tensors, strict=True)
                sections = {section.name: tensor[at, 0, :, :, 0] for section, tensor in pairs}
                states[layer] = RecurrentState(sections, rank.records.by_layer[layer], recurrent)
    return Step(ids, positions, states, batch.adapters), first_slots


def save_snapshots(rank: Rank, step: Step) -> None:
    """After the target's forward pass, takes the snapshots due at the ends of long spans."""
    for spec, layers, _, indices in rank.plan.layer_sets[TARGET]:
        if isinstance(spec, RecurrentSpec) and len(spans := step.recurrent(layers[0]).batch.long):
            for index in indices:
                rank.kernels.save_snapshots(rank.cache.tensors[index][:, 0, :, :, 0], spans)


def _locate_spans(rank: Rank, batch: Batch, group: int) -> RecurrentBatch:
    short, long, chunks = batch.recurrent_work
    facts = rank.table.groups[group], rank.table.row_states, rank.records.base, rank.block_size
    locate = rank.kernels.locate_spans
    return RecurrentBatch(locate(short, *facts), locate(long, *facts), chunks)
