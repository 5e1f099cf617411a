"""BERT and its descendants."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from baton.models.encoder_spec import ClassifierSpec, EncoderNames, EncoderSpec
from baton.models.families.common import activation
from baton.models.rope_config import read_ropes
from baton.models.traits import DenseMlpSpec, NormSpec
from baton.proto.errors import SetupError


def bert(config: Any) -> EncoderSpec:
    if (kind := getattr(config, "position_embedding_type", "absolute")) != "absolute":
        raise SetupError(f"position_embedding_type {kind} is not supported, only absolute")
    matrices = "intermediate.dense", "output.dense"
    return EncoderSpec(
        config=config,
        max_positions=config.max_position_embeddings,
        names=EncoderNames(),
        norm=NormSpec("layer", config.layer_norm_eps),
        mlp=_plain_mlp(config.intermediate_size, config.hidden_act, *matrices),
        sequence_classifier=ClassifierSpec(dense="bert.pooler.dense"),
    )


def roberta(config: Any, padding_id: int | None = None) -> EncoderSpec:
    padding_id = padding_id or config.pad_token_id
    return replace(
        bert(config),
        max_positions=config.max_position_embeddings - padding_id - 1,
        names=EncoderNames(body="roberta"),
        padding_id=padding_id,
        sequence_classifier=ClassifierSpec("classifier.out_proj", "classifier.dense"),
    )


def mpnet(config: Any) -> EncoderSpec:
    names = EncoderNames(
        body="mpnet",
        token_types="",
        relative_bias="encoder.relative_attention_bias",
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        output="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )
    return replace(roberta(config, padding_id=1), names=names)


def distilbert(config: Any) -> EncoderSpec:
    return EncoderSpec(
        config=config,
        max_positions=config.max_position_embeddings,
        names=EncoderNames(
            body="distilbert",
            token_types="",
            layers="transformer.layer",
            qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
            output="attention.out_lin",
            attention_norm="sa_layer_norm",
            mlp_norm="output_layer_norm",
        ),
        norm=NormSpec("layer", 1e-12),
        mlp=_plain_mlp(config.hidden_dim, config.activation, "ffn.lin1", "ffn.lin2"),
        sequence_classifier=ClassifierSpec(dense="pre_classifier", activation="relu"),
    )


def modernbert(config: Any) -> EncoderSpec:
    classifier = ClassifierSpec(
        dense="head.dense",
        activation=activation(config.classifier_activation),
        dense_bias=config.classifier_bias,
        norm="head.norm",
        averages=config.classifier_pooling == "mean",
    )
    windows = {"full_attention": 0, "sliding_attention": config.local_attention // 2}
    return EncoderSpec(
        config=config,
        max_positions=config.max_position_embeddings,
        ropes=read_ropes(config),
        names=EncoderNames(
            body="model",
            embedding="embeddings.tok_embeddings",
            positions="",
            token_types="",
            embedding_norm="embeddings.norm",
            layers="layers",
            final_norm="final_norm",
            qkv=("attn.Wqkv",),
            output="attn.Wo",
            attention_norm="attn_norm",
            mlp_norm="mlp_norm",
        ),
        norm=NormSpec("layer" if config.norm_bias else "layer_no_bias", config.norm_eps),
        mlp=DenseMlpSpec(
            intermediate_size=config.intermediate_size,
            activation=activation(config.hidden_activation),
            bias=config.mlp_bias,
            gate="Wi",
            up="Wi",
            down="Wo",
        ),
        sequence_classifier=classifier,
        token_classifier=classifier,
        attention_bias=config.attention_bias,
        pre_norm=True,
        windows=tuple(windows[kind] for kind in config.layer_types),
    )


def _plain_mlp(size: int, function: str, up: str, down: str) -> DenseMlpSpec:
    names = {"name": "", "gate": "", "up": up, "down": down}
    return DenseMlpSpec(intermediate_size=size, activation=activation(function), bias=True, **names)


ENCODERS: dict[str, Callable[[Any], EncoderSpec]] = {
    "bert": bert,
    "distilbert": distilbert,
    "modernbert": modernbert,
    "mpnet": mpnet,
    "roberta": roberta,
    "xlm-roberta": roberta,
}


def encoder_family(config: dict[str, Any]) -> Callable[[Any], EncoderSpec] | None:
    """The family of a config.json, if it is an encoder's. A BERT may be set up as a decoder."""
    return None if config.get("is_decoder") else ENCODERS.get(str(config.get("model_type")))
