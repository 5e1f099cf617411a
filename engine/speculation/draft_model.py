"""Drafts with a smaller model that has the same tokenizer."""

from torch import Tensor

from baton.engine.batch import Batch
from baton.engine.rank import Rank
from baton.engine.speculation.drafter import StepwiseDrafter
from baton.models.decoder import Decoder


class ModelDrafter(StepwiseDrafter):
    def __init__(self, rank: Rank, model: Decoder, most_drafts: int | None) -> None:
        super().__init__(rank, model.spec, most_drafts, kinds=1)
        self.groups = (rank.kv_group("draft", model.spec),)
        self._model = model

    def lag_after(self, lag: int, drafts: int) -> int:
        # If all were accepted, it has read neither its last draft nor the token after that.
        return 2 if drafts else lag + 1

    def states(self, batch: Batch, depth: int) -> Tensor:
        return self._model(self._batcher.tokens(batch), self._rank.cache["draft"], batch.keep)[0]

    def logits(self, states: Tensor, depth: int) -> Tensor:
        return self._model.unembed(states)
