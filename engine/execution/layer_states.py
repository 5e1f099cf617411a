"""Builds a model's step context: looks a batch up in the rows, and binds each layer's state."""

import torch
from torch import Tensor

from baton.engine.execution.batch import Batch
from baton.engine.execution.rank import Rank
from baton.kernels.attention.plan import AttentionBatch
from baton.kernels.latent.plan import LatentBatch
from baton.kernels.recurrent.plan import RecurrentBatch
from baton.models.state import KVSpec, LatentSpec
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
    for spec, layers, group, indices in rank.plan.layer_sets[model]:
        slots = look_up(rank, batch, batch.offsets, group)[2] if group else first_slots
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
            blocks = _state_blocks(rank, batch)
            recurrent = RecurrentBatch(batch.spans, positions, blocks, *batch.recurrent_work)
            for at, layer in enumerate(layers):
                pairs = zip(spec.sections, tensors, strict=True)
                sections = {section.name: tensor[at, 0, :, :, 0] for section, tensor in pairs}
                states[layer] = RecurrentState(sections, recurrent)
    return Step(ids, positions, states, batch.adapters), first_slots


def save_snapshots(rank: Rank, batch: Batch) -> None:
    """After a forward pass, copies each recurrent state that stands at the end of a block.

    The copy goes to that block's entry in the table, unless the entry is 0.
    """
    group, size = len(rank.table.groups) - 1, rank.block_size
    firsts, counts, _ = torch.cat(batch.recurrent_work[:2]).unbind(1)
    ends = (firsts + counts - 1).clamp_(min=0)
    slots = look_up(rank, batch, batch.offsets, group)[2][ends]
    targets = torch.where((counts > 0) & (slots % size == size - 1), slots // size, 0)
    sources = _state_blocks(rank, batch)[ends]
    for index in rank.cache.layout.shards_of(group):
        if len(tensor := rank.cache.tensors[index]):  # a pipeline stage may have none of its layers
            rank.kernels.copy_states(tensor[:, 0, :, :, 0], sources, targets)


def _state_blocks(rank: Rank, batch: Batch) -> Tensor:
    """For each token, the block of its recurrent state, or 0 if its sequence has ended."""
    rows, own = rank.table.rows, batch.token_rows
    is_live = rows.length[own] + batch.offsets < rows.limit[own] - 1
    return torch.where(is_live, rank.table.state_blocks[own], 0)
