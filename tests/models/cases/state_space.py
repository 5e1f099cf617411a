"""State-space models, alone and beside attention."""

from tests.models.cases import GATED

CONFIGS = {
    "mamba2": {"num_heads": 8, "head_dim": 16, "n_groups": 2, "state_size": 12, "use_bias": True},
    "bamba": GATED
    | {"num_hidden_layers": 3, "attn_layer_indices": [1], "mamba_chunk_size": 64}
    | {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 12},
}
