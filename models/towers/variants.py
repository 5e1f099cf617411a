"""The towers that need more than `get_image_features` and the modules that it calls."""

import torch
from torch import Tensor, nn

from baton.models.layers.loader import Loader
from baton.models.towers.tower import Tower, as_rows


class DeepstackTower(Tower):
    """Qwen3-VL's tower. A row is a token's embedding, then what each of the first layers adds."""

    def __call__(self, modality: str, inputs: dict[str, Tensor]) -> Tensor:
        made = self.features(modality, inputs)
        return torch.cat([*map(as_rows, (made.pooler_output, *made.deepstack_features))], dim=1)


class LlavaNextTower(Tower):
    """LLaVA-NeXT's tower, which ends each line of patches with a learned row.

    That row belongs to no module of its own.
    """

    def load(self, load: Loader) -> None:
        super().load(load)
        newline = load.read("model.image_newline", (self.spec.width,))
        self.root.model.image_newline = nn.Parameter(newline, requires_grad=False)


class Llama4Tower(Tower):
    """Llama 4's tower, which calls the projector itself.

    Releases of transformers differ in whether its `get_image_features` has the projector.
    """

    def __call__(self, modality: str, inputs: dict[str, Tensor]) -> Tensor:
        states = self.root.vision_model(inputs["pixel_values"]).last_hidden_state
        return as_rows(self.root.multi_modal_projector(states))
