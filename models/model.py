"""The `Model` interface: all that the engine knows of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from baton.models.spec import ModelSpec
from baton.models.state import StateSpec
from baton.models.step import Step


class Model(ABC):
    """One rank's part of a model. `registry.build_model` calls `cls(loader, spec, context)`.

    No method may wait for the device or copy to it, because steps are recorded in CUDA graphs.
    """

    spec: ModelSpec
    state_specs: Sequence[StateSpec | None]  # one for each layer, of all pipeline stages
    generates: bool  # False if the checkpoint has no LM head, and so only gives embeddings
    supports_graphs = True  # False if it breaks that rule after all, and must run eagerly

    @abstractmethod
    def embed(self, token_ids: Tensor) -> Tensor:
        """The tokens' rows of the embedding table. Only the first pipeline stage has the table."""

    @abstractmethod
    def forward(self, step: Step) -> tuple[Tensor, list[Tensor]]:
        """The final hidden states of the tokens `step.keep`, and the inputs of layers `step.taps`.

        A pipeline stage before the last returns the next stage's `input_embeddings` instead.
        """

    @abstractmethod
    def unembed(self, states: Tensor) -> Tensor:
        """The logits for final hidden states: `[tokens, vocab_size]`, the same on every rank."""

    def mrope_rotations(self, positions: Tensor, axes: Sequence[int]) -> Tensor | None:
        """`Step.rotations` for `[3, tokens]` positions. Only a model with M-RoPE is asked."""
        raise NotImplementedError
