"""The `ModelSpec` of a model that the code of transformers runs. It needs no torch."""

from dataclasses import dataclass
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from baton.models.rope_config import read_ropes
from baton.models.spec import ModelSpec
from baton.proto.errors import SetupError

_ATTENTION_TYPES = {"full_attention", "sliding_attention"}
_UNSTATED_CONTEXT = 2048


@dataclass(frozen=True, kw_only=True)
class FallbackSpec(ModelSpec):
    implementation = "baton.models.fallback.model:FallbackModel"

    whole_config: Any  # of which `config` is the text model's part
    code_digest: str  # of the checkpoint's own Python files if they run, else ""

    @property
    def code_identity(self) -> str:
        return f"transformers {self.code_digest}"

    def layer_parameters(self, active: bool) -> int:
        """An estimate from the usual keys, as if for gated MLPs: only the code knows better."""

        def first(*names: str, default: int) -> int:
            values = (getattr(self.config, name, None) for name in names)
            return next((each for each in values if isinstance(each, int) and each > 0), default)

        hidden, heads = self.hidden_size, int(self.config.num_attention_heads)
        attention = 2 * (heads + first("num_key_value_heads", default=heads)) * hidden // heads
        inner = first("moe_intermediate_size", "intermediate_size", "ffn_dim", default=2 * hidden)
        experts = first("num_experts", "num_local_experts", "n_routed_experts", default=1)
        if active:
            experts = min(first("num_experts_per_tok", "moe_k", default=1), experts)
        return self.layers * hidden * (attention + 3 * experts * inner)


def causal_lm_class(model_type: str) -> str | None:
    """The name of the class with which transformers generates text for `model_type`."""
    name: str | None = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    return name


def fallback_spec(whole: Any, code_digest: str) -> FallbackSpec:
    """Refuses what the config alone rules out. `check.py` examines the code itself, at load."""
    config = whole.get_text_config()
    if getattr(whole, "is_encoder_decoder", False):
        raise refusal(whole, "it is an encoder-decoder")
    if not getattr(config, "num_attention_heads", None):
        raise refusal(whole, "it has no attention heads")
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_TYPES:
        raise refusal(whole, f"it has layers of the type {min(others)!r}")
    has_rope = getattr(config, "rope_parameters", None)
    return FallbackSpec(
        config=config,
        whole_config=whole,
        code_digest=code_digest,
        max_positions=getattr(config, "max_position_embeddings", None) or _UNSTATED_CONTEXT,
        ropes=read_ropes(config, partial=True, any_type=True) if has_rope else {},
        fits_float16="gemma" not in whole.model_type,
    )


def refusal(config: Any, reason: str) -> SetupError:
    return SetupError(
        f"the model type {config.model_type!r} is not supported through transformers: {reason}"
    )
