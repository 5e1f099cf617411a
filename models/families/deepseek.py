"""DeepSeek V2, V3 and V3.2, and the families that have taken over their latent attention."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from baton.models.families import common
from baton.models.traits import BlockSpec, DecoderSpec, DenseMlpSpec, RouterSpec, Shapes
from baton.proto.errors import SetupError


@dataclass(frozen=True)
class IndexerSpec:
    num_heads: int
    head_dim: int  # with the rotary values, which come first
    interleaved_rope: bool


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(BlockSpec):
    """Multi-head latent attention: all heads' keys and values come from one cached vector."""

    implementation = "baton.models.mixers.latent:LatentAttention"

    num_heads: int
    query_rank: int  # 0 if one matrix makes the queries
    latent_rank: int
    key_dim: int  # of a head, without the rotary values
    rotary_dim: int  # of the part of a key that all heads share
    value_dim: int
    scale: float  # of the scores
    interleaved_rope: bool
    top_k: int = 0  # the most keys that a token attends to; 0 is all
    indexer: IndexerSpec | None = None  # which selects those keys
    indexer_layer: int | None = None  # without one: the last layer before it that has one
    first_key: Literal[0, 1] = 0  # as in `AttentionSpec`
    name: str = "self_attn"

    @property
    def source_layer(self) -> int | None:
        return self.indexer_layer

    def projections(self, hidden_size: int) -> Shapes:
        """The matrices that a LoRA adapter may change.

        kv_b_proj is left out: all of a step's sequences share it in the absorbed form.
        """
        queries, rank = self.num_heads * (self.key_dim + self.rotary_dim), self.query_rank
        shapes = {"q_proj": (queries, hidden_size)}
        if rank:
            shapes = {"q_a_proj": (rank, hidden_size), "q_b_proj": (queries, rank)}
        shapes["kv_a_proj_with_mqa"] = self.latent_rank + self.rotary_dim, hidden_size
        shapes["o_proj"] = hidden_size, self.num_heads * self.value_dim
        return {self.path(name): shape for name, shape in shapes.items()}

    def parameters(self, hidden_size: int, active: bool) -> int:
        others = self.num_heads * (self.key_dim + self.value_dim) * self.latent_rank
        if indexer := self.indexer:
            others += (indexer.num_heads * self.query_rank + hidden_size) * indexer.head_dim
        return super().parameters(hidden_size, active) + others


def without_kimis_names(raw: dict[str, Any]) -> dict[str, Any]:
    """A config.json of Kimi K2, or of K2.5's text model, as that of DeepSeek V3, which they are."""
    if raw.get("model_type") == "kimi_k25" and isinstance(text := raw.get("text_config"), dict):
        outer = ("dtype", "eos_token_id", "quantization_config", "tie_word_embeddings")
        raw = text | {key: raw[key] for key in outer if raw.get(key) is not None}
    return raw | {"model_type": "deepseek_v3"} if raw.get("model_type") == "kimi_k2" else raw


def deepseek_v2(config: Any) -> DecoderSpec:
    # transformers ignores norm_topk_prob here, and DeepSeek's own code does not.
    common.require_if_given(config, scoring_func="softmax", norm_topk_prob=False)
    router = RouterSpec(float32=True, scale=config.routed_scaling_factor)
    if config.topk_method == "group_limited_greedy":
        router = replace(router, num_groups=config.n_group, top_groups=config.topk_group)
    else:
        common.require(config, topk_method="greedy")
    mixer = _attention(config, interleaved_rope=True)
    return common.decoder(config, mixer, _mlps(config, router))


def deepseek_v3(config: Any) -> DecoderSpec:
    """The spec of DeepSeek V3, Kimi K2 and GLM-4.7-Flash."""
    return _v3(config, [_attention(config, config.rope_interleave)] * config.num_hidden_layers)


def deepseek_v32(config: Any) -> DecoderSpec:
    return _sparse(config, ["full"] * config.num_hidden_layers, interleaved_indexer=False)


def glm_moe_dsa(config: Any) -> DecoderSpec:
    return _sparse(config, config.indexer_types, interleaved_indexer=True)


def _sparse(config: Any, indexer_types: list[str], interleaved_indexer: bool) -> DecoderSpec:
    common.require_if_given(config, indexer_rope_interleave=interleaved_indexer)
    if not config.q_lora_rank or config.index_topk < 1:
        raise SetupError("sparse attention needs a q_lora_rank and an index_topk")
    if config.index_head_dim <= config.qk_rope_head_dim:
        raise SetupError("index_head_dim is not above qk_rope_head_dim")
    if set(indexer_types) - {"full", "shared"} or indexer_types[0] != "full":
        raise SetupError(f"indexer_types {indexer_types} is not supported")
    if unknown := set(config.layer_types) - {"indexed_attention", "deepseek_sparse_attention"}:
        raise SetupError(f"the layer type {unknown.pop()!r} is not supported")
    sparse = replace(_attention(config, interleaved_rope=True), top_k=config.index_topk)
    indexer = IndexerSpec(config.index_n_heads, config.index_head_dim, interleaved_indexer)
    mixers = []
    for layer, kind in enumerate(indexer_types):
        if kind == "full":
            own, shared = replace(sparse, indexer=indexer), replace(sparse, indexer_layer=layer)
        mixers.append(own if kind == "full" else shared)
    return _v3(config, mixers)


def _attention(config: Any, interleaved_rope: bool) -> LatentAttentionSpec:
    heads, rotary = config.num_attention_heads, config.qk_rope_head_dim
    common.require(config, attention_bias=False, num_key_value_heads=heads, head_dim=rotary)
    common.require_if_given(config, rope_interleave=interleaved_rope)
    if rotary < 2 or rotary % 2:
        raise SetupError(f"qk_rope_head_dim {rotary} is not supported")
    scale, rope = (config.qk_nope_head_dim + rotary) ** -0.5, config.rope_parameters
    # The angles' table has YaRN's factor for the rotary values. This one is for all values.
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2
    return LatentAttentionSpec(
        num_heads=heads,
        query_rank=config.q_lora_rank or 0,
        latent_rank=config.kv_lora_rank,
        key_dim=config.qk_nope_head_dim,
        rotary_dim=rotary,
        value_dim=config.v_head_dim,
        scale=scale,
        interleaved_rope=interleaved_rope,
    )


def _v3(config: Any, mixers: list[LatentAttentionSpec]) -> DecoderSpec:
    common.require_if_given(config, scoring_func="sigmoid", topk_method="noaux_tc")
    mlps = _mlps(config, common.grouped_sigmoid_router(config))
    # Like the first layer, the head has an indexer of its own if any layer has.
    mtp = common.next_layer_mtp(config, replace(mixers[0], first_key=1), mlps[-1])
    return common.decoder(config, mixers, mlps, mtp=mtp, names=common.MAYBE_WRAPPED)


def _mlps(config: Any, router: RouterSpec) -> list[BlockSpec]:
    """Each layer's MLP: dense in the first few, and experts after them."""
    common.require_if_given(config, moe_layer_freq=1, mlp_bias=False)
    dense, size = common.gated_mlp(config), config.moe_intermediate_size
    kinds = getattr(config, "mlp_layer_types", None) or [
        "dense" if layer < config.first_k_dense_replace else "sparse"
        for layer in range(config.num_hidden_layers)
    ]
    if unknown := set(kinds) - {"dense", "sparse"}:
        raise SetupError(f"the MLP layer type {unknown.pop()!r} is not supported")
    shared: DenseMlpSpec | None = None
    if count := config.n_shared_experts:
        shared = replace(dense, name="shared_experts", intermediate_size=count * size)
    traits = {"num_experts": config.n_routed_experts, "intermediate_size": size, "shared": shared}
    traits |= {"router": router, "renormalize": bool(config.norm_topk_prob)}
    return [dense if kind == "dense" else common.experts(config, **traits) for kind in kinds]
