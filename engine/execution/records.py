"""The memory in which recurrent layers record tentative tokens (see `kernels.recurrent.plan`)."""

import torch

from baton.engine.execution.state_plan import TARGET, StatePlan
from baton.models.state import RecurrentSpec


class Records:
    """The buffers in which recurrent layers record tentative tokens.

    Steps with tentative tokens write the two halves in turn, and replay from the other. So the size
    follows from a step's samples, and not from the rows. That needs every decoding sequence to be
    in every step, which does not hold in a pipeline.
    """

    def __init__(
        self, plan: StatePlan, samples: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._half = samples
        self.base = torch.zeros(1, dtype=torch.int32, device=device)  # of the half being written
        self.by_layer = {
            layer: torch.zeros(2 * samples, spec.record_width, dtype=dtype, device=device)
            for spec, layers, *_ in plan.layer_sets[TARGET]
            if isinstance(spec, RecurrentSpec)
            for layer in layers
        }

    def turn(self) -> None:
        """Swaps the two halves. Call it before a step that has tentative tokens."""
        self.base ^= self._half
