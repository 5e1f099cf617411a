"""A tiny config of each family that reads pictures. `test_towers.py` runs them all."""

from dataclasses import dataclass, field

from tests.models.cases import COMMON, GATED
from tests.support.checkpoints import VOCAB_SIZE

VOCAB = VOCAB_SIZE + 62  # a case's own tokens follow those of the byte tokenizer
TEXT = COMMON | GATED | {"vocab_size": VOCAB, "max_position_embeddings": 1024}


@dataclass(frozen=True)
class Case:
    config: dict
    tokens: dict  # each added token, by the config's field for its id, or by any name with a space
    marker: str  # how the chat template writes a picture
    image_processor: tuple  # the name of its class, and its settings
    processor: tuple  # the same
    tokenizer: dict = field(default_factory=dict)  # more names for the added tokens


SIGLIP = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIGLIP |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 4}
MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 3, 3]}

CASES = {
    "idefics3": Case(
        config={
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": SIGLIP,
            "scale_factor": 2,
            "pad_token_id": 0,
        },
        tokens={
            "image_token_id": "<image>",
            "a frame": "<fake_token_around_image>",
            "a whole": "<global-img>",
            "an end": "<end_of_utterance>",
        },
        marker="<image>",
        image_processor=(
            "Idefics3ImageProcessorPil",
            {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
        ),
        processor=("Idefics3Processor", {"image_seq_len": 16}),
    ),
    "qwen2_5_vl": Case(
        config={
            "text_config": TEXT | {"rope_parameters": MROPE},
            "vision_config": {"depth": 2, "hidden_size": 32, "intermediate_size": 48}
            | {"num_heads": 2, "out_hidden_size": 64, "patch_size": 4, "window_size": 16}
            | {"fullatt_block_indexes": [1]},
        },
        tokens={
            "image_token_id": "<|image_pad|>",
            "video_token_id": "<|video_pad|>",
            "vision_start_token_id": "<|vision_start|>",
            "vision_end_token_id": "<|vision_end|>",
        },
        marker="<|vision_start|><|image_pad|><|vision_end|>",
        image_processor=(
            "Qwen2VLImageProcessorPil",
            {"patch_size": 4, "min_pixels": 256, "max_pixels": 4096},
        ),
        processor=("Qwen2_5_VLProcessor", {}),
    ),
}
