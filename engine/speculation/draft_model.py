"""Drafts with a smaller model that has the same tokenizer."""

import math

import torch.nn.functional as F
from torch import Tensor

from baton.engine.execution.batch import Batch
from baton.engine.execution.layer_states import make_step
from baton.engine.execution.rank import Rank
from baton.engine.speculation.drafter import DRAFT, StepwiseDrafter
from baton.models.model import Model


class ModelDrafter(StepwiseDrafter):
    def __init__(self, rank: Rank, model: Model, vocab_size: int, most_drafts: int | None) -> None:
        super().__init__(rank, model.state_specs, most_drafts, kinds=1)
        self._model, self._missing_ids = model, vocab_size - model.spec.vocab_size

    def lag_after(self, lag: int, drafts: int) -> int:
        # If all were accepted, it has read neither its last draft nor the token after that.
        return 2 if drafts else lag + 1

    def states(self, batch: Batch, depth: int) -> Tensor:
        step, _ = make_step(self._rank, DRAFT, batch)
        if self._missing_ids > 0:
            step.token_ids.clamp_(max=self._model.spec.vocab_size - 1)
        step.keep = batch.keep
        return self._model.forward(step)[0]

    def logits(self, states: Tensor, depth: int) -> Tensor:
        logits = self._model.unembed(states)
        # A negative padding cuts off.
        return (
            F.pad(logits, (0, self._missing_ids), value=-math.inf) if self._missing_ids else logits
        )
