"""Reads the `params.json` of Mistral's own layout as the `config.json` of the same model."""

from typing import Annotated, Any, Literal

import msgspec

from baton.proto.errors import SetupError

Count = Annotated[int, msgspec.Meta(gt=0)]
_DEFAULT_CONTEXT = 128_000  # vLLM's, for a file that states none


class _Keys(msgspec.Struct, forbid_unknown_fields=True):
    """The base of the structs for params.json. An unknown key may be a switch, so it is refused."""


class _Yarn(_Keys):
    factor: float
    original_max_position_embeddings: Count
    beta: float = 32
    alpha: float = 1
    apply_scale: bool = True


class _Llama4Scaling(_Keys):
    original_max_position_embeddings: Count
    beta: float


class _Moe(_Keys):
    num_experts: Count
    num_experts_per_tok: Count


class _Quantization(_Keys):
    qformat_weight: Literal["fp8_e4m3"]
    qscheme_act: Literal["TENSOR", "NO_SCALES"] | None = None


class _Params(_Keys):
    dim: Count
    n_layers: Count
    head_dim: Count
    hidden_dim: Count
    n_heads: Count
    n_kv_heads: Count
    norm_eps: float
    vocab_size: Count
    model_type: Literal["transformer"] = "transformer"
    activation: str = "silu"
    causal: bool = True
    tied_embeddings: bool = False
    dtype: str = "bfloat16"
    rope_theta: float = 1e6
    max_position_embeddings: int = 0
    max_seq_len: int = 0
    sliding_window: Count | list[Count | None] | None = None  # a list repeats over the layers
    yarn: _Yarn | None = None
    llama_4_scaling: _Llama4Scaling | None = None
    moe: _Moe | None = None
    quantization: _Quantization | None = None
    quantization_config: dict[str, Any] | None = None
    # Text passes through none of these.
    vision_encoder: Any = None
    multimodal: Any = None
    max_batch_size: Any = None


def config_from_params(raw: dict[str, Any]) -> dict[str, Any]:
    """Converts a params.json to a config.json.

    Raises SetupError, with the key's name, for whatever the config could not express.
    """
    # A key that is null or false switches nothing on. Some files write `_sliding_window`.
    keys = {
        name.removeprefix("_"): value
        for name, value in raw.items()
        if value is not None and (value is not False or name == "causal")
    }
    try:
        params = msgspec.convert(keys, _Params)
    except msgspec.ValidationError as error:
        raise SetupError(f"params.json is not supported: {error}") from error
    context = params.max_position_embeddings or params.max_seq_len or _DEFAULT_CONTEXT
    config = {
        "model_type": "ministral3" if params.llama_4_scaling else "mistral",
        "hidden_size": params.dim,
        "num_hidden_layers": params.n_layers,
        "head_dim": params.head_dim,
        "intermediate_size": params.hidden_dim,
        "num_attention_heads": params.n_heads,
        "num_key_value_heads": params.n_kv_heads,
        "rms_norm_eps": params.norm_eps,
        "vocab_size": params.vocab_size,
        "hidden_act": params.activation,
        "is_causal": params.causal,
        "tie_word_embeddings": params.tied_embeddings,
        "dtype": params.dtype,
        "max_position_embeddings": context,
        "rope_parameters": _rope(params),
        "quantization_config": params.quantization_config,
    }
    if params.quantization:
        config["quantization_config"] = {"quant_method": "fp8"}
    if moe := params.moe:
        config["model_type"], config["num_local_experts"] = "mixtral", moe.num_experts
        config["num_experts_per_tok"] = moe.num_experts_per_tok
    return config | _windows(params)


def _rope(params: _Params) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": params.rope_theta}
    if yarn := params.yarn:
        rope |= {"rope_type": "yarn", "factor": yarn.factor}
        rope |= {"beta_fast": float(yarn.beta), "beta_slow": float(yarn.alpha)}
        rope["original_max_position_embeddings"] = yarn.original_max_position_embeddings
        if not yarn.apply_scale:
            rope["attention_factor"] = 1.0
    if scaling := params.llama_4_scaling:
        rope["llama_4_scaling_beta"] = scaling.beta
        length = scaling.original_max_position_embeddings
        if rope.setdefault("original_max_position_embeddings", length) != length:
            raise SetupError("yarn and llama_4_scaling in params.json must have the same length")
    return rope


def _windows(params: _Params) -> dict[str, Any]:
    if not isinstance(pattern := params.sliding_window, list):
        return {"sliding_window": pattern}
    if len(sizes := set(pattern) - {None}) != 1 or params.n_layers % len(pattern):
        raise SetupError(f"sliding_window {pattern} in params.json is not supported")
    kinds = ["sliding_attention" if size else "full_attention" for size in pattern]
    return {"sliding_window": sizes.pop(), "layer_types": kinds * (params.n_layers // len(kinds))}
