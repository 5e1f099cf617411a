"""gpt-oss: attention sinks, windows in every other layer, and experts with a clamped SwiGLU."""

from typing import Any

from baton.models.families.common import (
    attention,
    decoder,
    experts,
    require,
    require_if_given,
    windowed,
)
from baton.models.traits import DecoderSpec, RouterSpec
from baton.proto.errors import SetupError


def gpt_oss(config: Any) -> DecoderSpec:
    require(config, hidden_act="silu")
    require_if_given(config, swiglu_alpha=1.702)
    if not (limit := getattr(config, "swiglu_limit", 7.0)) > 0:
        raise SetupError(f"swiglu_limit {limit} is not supported")
    mlp = experts(
        config,
        num_experts=config.num_local_experts,
        intermediate_size=config.intermediate_size,
        renormalize=True,
        router=RouterSpec(name="router", bias=True),
        swiglu_limit=float(limit),
        bias=True,
        transposed=True,
        interleaved=True,
    )
    mixers = windowed(config, attention(config, bias=config.attention_bias, sinks=True))
    return decoder(config, mixers, mlp, fits_float16=False)
