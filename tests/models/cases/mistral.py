"""Mistral's later text models."""

from tests.models.cases import GATED, WINDOW

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "beta_fast": 4.0}
YARN |= {"original_max_position_embeddings": 32, "mscale": 1.0, "mscale_all_dim": 1.0}

CONFIGS = {
    "ministral": GATED
    | WINDOW
    | {"head_dim": 32, "layer_types": ["full_attention", "sliding_attention"]},
    "ministral3": GATED | {"head_dim": 32, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.4}},
}
