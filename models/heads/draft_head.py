"""The interface of draft heads that keep KV: EAGLE and multi-token prediction.

A head reads each token together with the hidden state before it. Its makers put that pair at the
state's position; here it is at the token's, so that a block of its KV depends on no later token.
RoPE sees only differences of position, so the result is the same once position 0 is hidden.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from baton.models.state import StateSpec
from baton.models.step import Step


class DraftHead(ABC):
    hidden_size: int
    state_specs: Sequence[StateSpec | None]  # by layer
    taps: tuple[int, ...] = ()  # the target's layers whose inputs it reads, if not its final states

    def condense(self, final: Tensor, tapped: list[Tensor]) -> Tensor:
        """The state that the head reads, from the target's final states and tapped inputs."""
        return final

    @abstractmethod
    def forward(self, step: Step, before: Tensor) -> Tensor:
        """Stores all tokens' KV, and predicts the states of `step.keep` from those `before`."""

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor: ...
