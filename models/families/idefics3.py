"""Idefics3 and SmolVLM: a Llama under a tower that reads a picture in tiles."""

from dataclasses import replace
from typing import Any

from baton.models.families.common import require
from baton.models.families.llama import llama
from baton.models.towers.spec import TowerSpec
from baton.models.traits import DecoderSpec, Names


def idefics3(config: Any) -> DecoderSpec:
    require(config, model_type="llama")
    return replace(llama(config), names=Names(body=("model.text_model",)))


def idefics3_tower(config: Any) -> TowerSpec:
    return TowerSpec(
        config=config,
        modules=("model.vision_model", "model.connector"),
        processor_class="Idefics3Processor",
        # Without torchvision, transformers 5.17 hides it, though it needs none.
        image_processor=(
            "transformers.models.idefics3.image_processing_pil_idefics3:Idefics3ImageProcessorPil"
        ),
        pixel_layout="planes",  # one picture's tiles have one size, and so need no mask
        embeddings_frame="<fake_token_around_image><global-img>{}<fake_token_around_image>",
    )
