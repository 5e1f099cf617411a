"""A tiny config of each family that reads pictures. `test_towers.py` runs them all."""

from dataclasses import dataclass, field, replace

from tests.models.cases import COMMON, GATED, WINDOW, experts, gated_delta, gemma4, mistral
from tests.support.checkpoints import VOCAB_SIZE

VOCAB = VOCAB_SIZE + 62  # a case's own tokens follow those of the byte tokenizer
TEXT = COMMON | GATED | {"vocab_size": VOCAB, "max_position_embeddings": 1024}


@dataclass(frozen=True)
class Case:
    config: dict
    tokens: dict  # each added token, by the config's field for its id, or by any name with a space
    marker: str  # how the chat template writes a picture
    image_processor: tuple  # its class in transformers or as "module:class", and its settings
    processor: tuple  # the same
    tokenizer: dict = field(default_factory=dict)  # more names for the added tokens
    oracle: dict = field(default_factory=dict)  # settings of only the reference's image processor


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


def qwen(text, vision, processor="Qwen3VLProcessor"):
    config = {"text_config": TEXT | text, "vision_config": vision}
    return replace(CASES["qwen2_5_vl"], config=config, processor=(processor, {}))


PATCHES = {"depth": 2, "num_heads": 2, "patch_size": 4}
QWEN_3 = PATCHES | {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64}
QWEN_3 |= {"num_position_embeddings": 36}
DEEPSTACK = QWEN_3 | {"deepstack_visual_indexes": [0, 1]}
INTERLEAVED = {"head_dim": 16, "rope_parameters": MROPE | {"mrope_section": [4, 2, 2]}}
HALF_ROTARY = {"rope_parameters": MROPE | {"partial_rotary_factor": 0.5}}
QWEN_3_5 = gated_delta.HYBRID | HALF_ROTARY | {"max_position_embeddings": 1024}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}

CASES |= {
    "qwen2_vl": qwen(
        {"rope_parameters": MROPE},
        PATCHES | {"embed_dim": 32, "hidden_size": 64},
        "Qwen2VLProcessor",
    ),
    "qwen3_vl": qwen(INTERLEAVED | {"num_hidden_layers": 3}, DEEPSTACK),
    "qwen3_vl_moe": qwen(INTERLEAVED | EXPERTS | {"num_experts": 5}, DEEPSTACK),
    "qwen3_5": qwen(QWEN_3_5, QWEN_3),
    "qwen3_5_moe": qwen(QWEN_3_5 | gated_delta.EXPERTS, QWEN_3),
}


def glm(text):
    rope = MROPE | {"partial_rotary_factor": 0.5, "mrope_section": [1, 1, 2]}
    vision = PATCHES | {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64}
    return Case(
        config={
            "text_config": TEXT | {"rope_parameters": rope} | text,
            "vision_config": vision | {"image_size": 24},
        },
        tokens={
            "image_token_id": "<|image|>",
            "video_token_id": "<|video|>",
            "image_start_token_id": "<|begin_of_image|>",
            "image_end_token_id": "<|end_of_image|>",
            "video_start_token_id": "<|begin_of_video|>",
            "video_end_token_id": "<|end_of_video|>",
        },
        marker="<|begin_of_image|><|image|><|end_of_image|>",
        image_processor=(
            "Glm4vImageProcessorPil",
            {"patch_size": 4, "size": {"shortest_edge": 512, "longest_edge": 8192}},
        ),
        processor=("Glm4vProcessor", {}),
    )


CASES |= {
    "glm4v": glm({}),
    "glm4v_moe": glm(EXPERTS | {"n_routed_experts": 5, "head_dim": 16}),
}


def gemma_4(text, vision, **others):
    names = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    names |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    pooled = {"patch_size": 4, "pooling_kernel_size": 2}
    return Case(
        config={
            "text_config": TEXT | text | {"max_position_embeddings": 1024},
            "vision_config": vision | pooled,
        },
        tokens={f"{name}_id".replace("eoa_", "eoa "): token for name, token in names.items()},
        marker="<|image|>",
        image_processor=("Gemma4ImageProcessorPil", pooled | {"max_soft_tokens": 70}),
        processor=("Gemma4Processor", {}),
        tokenizer=names,
        **others,
    )


GEMMA_4 = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
GEMMA_4 |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 64}
GEMMA_3_NAMES = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>"}
GEMMA_3_NAMES |= {"eoi_token": "<end_of_image>"}
# What a picture's tokens see in the last layer changes no answer.
THREE_LAYERS = {"num_hidden_layers": 3, "layer_types": [gemma4.LOCAL, gemma4.GLOBAL, gemma4.GLOBAL]}
SQUARE = {"height": 32, "width": 32}

# A picture of each is longer than a step of the tests, and than the window.
CASES |= {
    "gemma3": Case(
        config={
            "text_config": TEXT
            | WINDOW
            | {"head_dim": 16, "query_pre_attn_scalar": 24, "num_hidden_layers": 3}
            | {"layer_types": [gemma4.LOCAL, gemma4.GLOBAL, gemma4.LOCAL]},
            "vision_config": SIGLIP | {"image_size": 48, "vision_use_head": False},
            "mm_tokens_per_image": 36,
        },
        tokens={f"{name}_index": token for name, token in GEMMA_3_NAMES.items()},
        marker="<start_of_image>",
        image_processor=("Gemma3ImageProcessorPil", {"size": {"height": 48, "width": 48}}),
        processor=("Gemma3Processor", {"image_seq_length": 36}),
        tokenizer=GEMMA_3_NAMES,
    ),
    "gemma4": gemma_4(
        gemma4.CONFIGS["gemma4_text experts"] | THREE_LAYERS,
        GEMMA_4 | {"standardize": True},
    ),
    "gemma4 per-layer": gemma_4(
        gemma4.CONFIGS["gemma4_text"] | {"vocab_size_per_layer_input": VOCAB},
        GEMMA_4 | {"use_clipped_linears": True},
    ),
    "gemma4_unified": gemma_4(
        gemma4.LARGE | THREE_LAYERS,
        {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 64},
        oracle={"patch_size": 8, "pooling_kernel_size": 1},
    ),
}


def pixtral(text, merge, **config):
    return Case(
        config={"text_config": TEXT | text | {"max_position_embeddings": 1024}}
        | {"vision_config": SIGLIP | {"model_type": "pixtral", "image_size": 48, "head_dim": 16}}
        | config,
        tokens={"image_token_index": "[IMG]", "a break": "[IMG_BREAK]", "an end": "[IMG_END]"},
        marker="[IMG]",
        image_processor=("PixtralImageProcessorPil", {"size": {"longest_edge": 24 * merge}}),
        processor=("PixtralProcessor", {"patch_size": 4, "spatial_merge_size": merge}),
    )


def llava(name, text, image_processor, settings, **config):
    sizes = {"size": {"shortest_edge": 20}, "crop_size": {"height": 20, "width": 20}}
    counting = {"patch_size": 4, "num_additional_image_tokens": 1}
    return Case(
        config={"text_config": TEXT | text}
        | {"vision_config": SIGLIP | {"model_type": "clip_vision_model", "image_size": 20}}
        | config,
        tokens={"image_token_index": "<image>"},
        marker="<image>",
        image_processor=(image_processor, sizes | settings),
        processor=(name, counting | {"vision_feature_select_strategy": "default"}),
    )


PINPOINTS = {"image_grid_pinpoints": [[20, 40], [40, 20], [40, 40]]}
INTERNVL_NAMES = {"context_image_token": "<IMG_CONTEXT>", "start_image_token": "<img>"}
INTERNVL_NAMES |= {"end_image_token": "</img>", "video_token": "<video>"}
LLAMA_4_FRAMES = ("image", "image_start", "image_end", "tile_x_separator", "tile_y_separator")

CASES |= {
    "mistral3": pixtral(mistral.CONFIGS["ministral3"] | {"model_type": "ministral3"}, 2),
    "llava pixtral": pixtral(
        {"model_type": "mistral"}, 1, vision_feature_select_strategy="full", vision_feature_layer=-1
    ),
    "llava": llava("LlavaProcessor", {"model_type": "llama"}, "CLIPImageProcessorPil", {}),
    "llava_next": llava(
        "LlavaNextProcessor",
        {"model_type": "mistral"},
        "LlavaNextImageProcessorPil",
        PINPOINTS,
        **PINPOINTS,
    ),
    "internvl": Case(
        config={
            "text_config": TEXT | {"model_type": "qwen2"},
            "vision_config": SIGLIP,
            "tie_word_embeddings": False,
        },
        tokens=dict(
            zip(
                ("image_token_id", "a start", "an end", "a video"),
                INTERNVL_NAMES.values(),
                strict=True,
            )
        ),
        marker="<IMG_CONTEXT>",
        image_processor=("GotOcr2ImageProcessorPil", {"size": SQUARE, "max_patches": 3}),
        processor=("InternVLProcessor", {"image_seq_length": 16}),
        tokenizer=INTERNVL_NAMES,
    ),
    "llama4": Case(
        config={
            "text_config": TEXT
            | experts.CONFIGS["llama4_text"]
            | {"max_position_embeddings": 1024},
            "vision_config": SIGLIP
            | {"intermediate_size": 128, "vision_output_dim": 48}
            | {"projector_input_dim": 48, "projector_output_dim": 48},
        },
        tokens={"image_token_index": "<|patch|>"} | {f"a {n}": f"<|{n}|>" for n in LLAMA_4_FRAMES},
        marker="<|image|>",
        image_processor=(
            "baton.models.towers.pillow_processors:Llama4Tiler",
            {"size": SQUARE, "max_patches": 4},
        ),
        processor=("Llama4Processor", {"patch_size": 4}),
    ),
}
