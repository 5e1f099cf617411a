"""The `Model` of Qwen3-VL, whose tower also adds to the outputs of its first layers."""

from torch import Tensor

from baton.models.decoder import Decoder, DecoderLayer
from baton.models.layers.loader import Loader
from baton.models.layers.positions import RotaryTables
from baton.models.step import Step
from baton.models.traits import DecoderSpec


class _Layer(DecoderLayer):
    """A decoder layer that adds the tower's hidden state for it to the output of media tokens.

    After its embedding, a row of the tower holds one hidden state for each of the first layers.
    """

    def __init__(self, load: Loader, spec: DecoderSpec, index: int, rotary: RotaryTables) -> None:
        super().__init__(load, spec, index, rotary)
        self._columns = slice((index + 1) * spec.hidden_size, (index + 2) * spec.hidden_size)

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, keep: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        x, residual = super().__call__(x, residual, step, keep)
        if step.media and self._columns.stop <= step.media.rows.shape[1]:
            added = x.new_zeros(len(step.positions), x.shape[1])
            added.index_copy_(0, step.media.places, step.media.rows[:, self._columns])
            x = x + (added if keep is None else added.index_select(0, keep))
        return x, residual


class DeepstackDecoder(Decoder):
    layer_class = _Layer
