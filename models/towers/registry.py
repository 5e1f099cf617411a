"""Maps a checkpoint's `model_type` to its tower. Importing this does not import torch."""

from collections.abc import Callable
from typing import Any

from baton.models.families import idefics3, qwen_vl
from baton.models.towers.spec import TowerSpec

# Each takes transformers' config of the whole model. Its text model is in `FAMILIES`.
TOWERS: dict[str, Callable[[Any], TowerSpec]] = {
    "idefics3": idefics3.idefics3_tower,
    "qwen2_5_vl": qwen_vl.qwen2_5_vl_tower,
}
