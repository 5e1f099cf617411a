"""The `Model` of Mllama, whose cross-attention layers add their results through gates."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

from baton.models.encoder_decoder import CrossDecoder, CrossLayer
from baton.models.families.mllama import INPUT_ONLY_TOKENS
from baton.models.heads.lm_head import LMHead
from baton.models.layers.embedding import Embedding, read_table
from baton.models.layers.loader import Loader
from baton.models.layers.positions import RotaryTables
from baton.models.mixers.cross_attention import CrossAttention
from baton.models.step import Step
from baton.models.traits import DecoderSpec

_NEVER = -1e4  # a logit that is finite in every type, as log-probabilities must be


class MllamaLayer(CrossLayer):
    def __init__(self, load: Loader, spec: DecoderSpec, index: int, rotary: RotaryTables) -> None:
        super().__init__(load, spec, index, rotary)
        if isinstance(self._mixer, CrossAttention):
            self.cross = self._mixer
            self._after_mixer = load.read("cross_attn_attn_gate", (1,)).tanh().mul
            self._mlp_gate = load.read("cross_attn_mlp_gate", (1,)).tanh()

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, keep: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        x, residual = super().__call__(x, residual, step, keep)
        if self.cross:  # the MLP adds nothing to a token that no image precedes
            assert step.reach is not None
            follows_image = step.reach.num_views > 1
            x = x * (self._mlp_gate * follows_image[:, None])
        return x, residual


class Mllama(CrossDecoder):
    layer_class = MllamaLayer

    def _load_tables(self, load: Loader, body: Loader) -> None:
        spec, self.generates = self.spec, True
        self._embedding = Embedding(body / spec.names.embedding, spec.vocab_size, spec.hidden_size)
        head, size = load.find(spec.names.head, "weight"), spec.vocab_size - INPUT_ONLY_TOKENS
        self._lm_head = LMHead(load, partial(read_table, head, size, spec.hidden_size), size)

    def unembed(self, states: Tensor) -> Tensor:
        return F.pad(super().unembed(states), (0, INPUT_ONLY_TOKENS), value=_NEVER)
