"""The `Mixer` interface."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import torch
from torch import Tensor

from baton.kernels.linear.w8a8 import Input
from baton.models.layers.loader import Loader
from baton.models.layers.positions import RotaryTables
from baton.models.parallel import Shard
from baton.models.state import StateSpec
from baton.models.step import Step
from baton.models.traits import BlockSpec

Spec = TypeVar("Spec", bound=BlockSpec)


class Mixer(ABC, Generic[Spec]):
    """One rank's part of a layer's mixer. A `BlockSpec` names its class as `implementation`."""

    # If set, the norm before the mixer may hand it its input already quantised to this type.
    input_type: torch.dtype | None = None

    @abstractmethod
    def __init__(
        self, load: Loader, spec: Spec, hidden_size: int, layer: int, rotary: RotaryTables
    ) -> None: ...

    @staticmethod
    @abstractmethod
    def state_spec(spec: Spec, shard: Shard) -> StateSpec | None:
        """What such a layer remembers. It is also asked for the layers of other stages."""

    @abstractmethod
    def __call__(self, x: Input, step: Step, keep: Tensor | None) -> Tensor:
        """Updates the layer's state in `step.states` with all tokens, then calls `step.on_stored`.

        x: `[tokens, hidden]`, normalised
        keep: the tokens whose outputs are wanted, which may be none; None is all
        returns: `[kept tokens, hidden]`, summed over ranks
        """
