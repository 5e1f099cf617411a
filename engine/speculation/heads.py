"""Drafts with a head that reads the target's hidden states: EAGLE, or an MLP speculator.

The states are kept in the cache beside the KV. So they are handed over and shared with it, and a
head that was paused finds all it has missed.
"""

import torch
from torch import Tensor

from baton.engine.batch import Batch
from baton.engine.rank import Rank
from baton.engine.speculation.drafter import StepwiseDrafter
from baton.kernels.cache import Group
from baton.models.heads.eagle import Eagle
from baton.models.heads.mlp_speculator import MlpSpeculator
from baton.models.spec import ModelSpec
from baton.proto.kv import GroupLayout


class HeadDrafter(StepwiseDrafter):
    """A token is read with the state before it: the target's at first, and then the head's own."""

    def __init__(
        self, rank: Rank, spec: ModelSpec, most_drafts: int | None, kinds: int, own_width: int
    ) -> None:
        super().__init__(rank, spec, most_drafts, kinds)
        layout = GroupLayout("states", 1, 1, 1, spec.hidden_size, rank.dtype_name)
        self.groups = (Group(layout, range(1)),)
        rows = rank.table.idle_row + 1
        self._own = torch.zeros(rows, own_width, dtype=rank.dtype, device=rank.device)

    @property
    def _stored(self) -> Tensor:
        """`[slots, hidden]`"""
        return self._rank.cache["states"].flatten(0, 4)

    def _states_before(self, batch: Batch, depth: int) -> Tensor:
        if depth:
            return self._own[batch.token_rows]
        _, _, slots = self._batcher.look_up(batch, batch.offsets - 1)
        # Nothing precedes a first token, and the slot for padding may hold a NaN.
        return self._stored[slots].masked_fill_(slots[:, None] == 0, 0)

    def _carry(self, batch: Batch, states: Tensor) -> Tensor:
        kept = states.index_select(0, batch.keep)
        self._own[batch.samples.rows] = kept
        return kept


class EagleDrafter(HeadDrafter):
    def __init__(self, rank: Rank, head: Eagle, most_drafts: int | None) -> None:
        super().__init__(rank, head.spec, most_drafts, 2, head.spec.hidden_size)
        self.groups += (rank.kv_group("draft", head.spec),)
        self.taps, self.reads_final_states = head.taps, not head.taps
        self._head = head

    def lag_after(self, lag: int, drafts: int) -> int:
        # The KV of accepted drafts came from guessed states, so it is made again from true ones.
        return 1 + (drafts or lag)

    def observe(self, slots: Tensor, final: Tensor, tapped: list[Tensor]) -> None:
        self._stored[slots] = self._head.condense(final, tapped)

    def states(self, batch: Batch, depth: int) -> Tensor:
        step = self._batcher.step(batch, "draft", range(self._head.spec.layers))
        return self._carry(batch, self._head.forward(step, self._states_before(batch, depth)))

    def logits(self, states: Tensor, depth: int) -> Tensor:
        return self._head.logits(states)


class MlpDrafter(HeadDrafter):
    keeps_kv = False
    reads_final_states = True

    def __init__(
        self, rank: Rank, head: MlpSpeculator, target: ModelSpec, most_drafts: int | None
    ) -> None:
        drafts = min(most_drafts or head.depth, head.depth)
        super().__init__(rank, target, drafts, drafts, head.width)
        self._head = head

    def observe(self, slots: Tensor, final: Tensor, tapped: list[Tensor]) -> None:
        self._stored[slots] = final

    def states(self, batch: Batch, depth: int) -> Tensor:
        ids, _, _ = self._batcher.look_up(batch, batch.offsets)
        return self._carry(batch, self._head(ids, self._states_before(batch, depth), depth))

    def logits(self, states: Tensor, depth: int) -> Tensor:
        return self._head.logits(states, depth)
