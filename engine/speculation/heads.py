"""Drafts with a head that reads the target's hidden states: EAGLE, MTP or an MLP speculator.

The states are kept in the cache beside the KV. So they are handed over and shared with it, and a
head that was paused finds all it has missed.
"""

import torch
from torch import Tensor

from baton.engine.execution.batch import Batch
from baton.engine.execution.layer_states import look_up, make_step
from baton.engine.execution.rank import Rank
from baton.engine.execution.state_plan import StateSpecs
from baton.engine.speculation.drafter import DRAFT, StepwiseDrafter
from baton.models.heads.draft_head import DraftHead
from baton.models.heads.mlp_speculator import MlpSpeculator
from baton.models.spec import ModelSpec
from baton.models.state import LatentSpec


class HeadDrafter(StepwiseDrafter):
    """Reads each token with the hidden state before it: the target's, and then the head's own."""

    def __init__(
        self,
        rank: Rank,
        specs: StateSpecs,
        most_drafts: int | None,
        kinds: int,
        widths: tuple[int, int],
    ) -> None:
        """`widths` are those of the target's states and of the head's own."""
        super().__init__(rank, specs, most_drafts, kinds)
        self.state_specs = {"states": [LatentSpec(widths[0])], **self.state_specs}
        self._own = torch.zeros(rank.num_rows + 1, widths[1], dtype=rank.dtype, device=rank.device)

    @property
    def _stored(self) -> Tensor:
        """The target's states: `[blocks, block_size, hidden]`."""
        return self._rank.cache["states"][0, 0, :, 0]

    def _places(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        return slots // self._rank.block_size, slots % self._rank.block_size

    def _states_before(self, batch: Batch, depth: int) -> Tensor:
        if depth:
            return self._own[batch.token_rows]
        _, _, slots = look_up(self._rank, batch, batch.offsets - 1)
        # Nothing precedes a first token, and the slot for padding may hold a NaN.
        return self._stored[self._places(slots)].masked_fill_(slots[:, None] == 0, 0)

    def _carry(self, batch: Batch, states: Tensor) -> Tensor:
        """Keeps the samples' states for the next pass."""
        self._own[batch.samples.rows] = states
        return states


class EagleDrafter(HeadDrafter):
    """Drafts with an EAGLE head, or with an MTP head, which differs only in its layers."""

    def __init__(self, rank: Rank, head: DraftHead, most_drafts: int | None) -> None:
        super().__init__(rank, head.state_specs, most_drafts, 2, (head.hidden_size,) * 2)
        self.taps, self.reads_final_states = head.taps, not head.taps
        self.head = head

    def lag_after(self, lag: int, drafts: int) -> int:
        # The KV of accepted drafts came from guessed states, so it is made again from true ones.
        return 1 + (drafts or lag)

    def observe(self, slots: Tensor, final: Tensor, tapped: list[Tensor]) -> None:
        self._stored[self._places(slots)] = self.head.condense(final, tapped)

    def states(self, batch: Batch, depth: int) -> Tensor:
        step, _ = make_step(self._rank, DRAFT, batch)
        step.keep = batch.keep
        return self._carry(batch, self.head.forward(step, self._states_before(batch, depth)))

    def logits(self, states: Tensor, depth: int) -> Tensor:
        return self.head.logits(states)


class MlpDrafter(HeadDrafter):
    keeps_kv = False
    reads_final_states = True

    def __init__(
        self, rank: Rank, head: MlpSpeculator, target: ModelSpec, most_drafts: int | None
    ) -> None:
        drafts = min(most_drafts or head.depth, head.depth)
        super().__init__(rank, (), drafts, drafts, (target.hidden_size, head.width))
        self._head = head

    def observe(self, slots: Tensor, final: Tensor, tapped: list[Tensor]) -> None:
        self._stored[self._places(slots)] = final

    def states(self, batch: Batch, depth: int) -> Tensor:
        ids, _, _ = look_up(self._rank, batch, batch.offsets)
        states = self._head(ids, self._states_before(batch, depth), depth)
        return self._carry(batch, states.index_select(0, batch.keep))

    def logits(self, states: Tensor, depth: int) -> Tensor:
        return self._head.logits(states, depth)
