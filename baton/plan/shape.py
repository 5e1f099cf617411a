"""The sizes of a model that decide its memory and its speed, read from its config alone."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from baton.models.state import KVSpec, LatentSpec, RecurrentSpec, StateSpec
from baton.proto.errors import SetupError

if TYPE_CHECKING:
    from baton.models.spec import ModelSpec


class Attention(NamedTuple):
    """Layers that keep equal state for each token. Sizes are those of one layer."""

    layers: int
    heads: int
    kv_heads: int  # the parts into which ranks can divide the state
    token_bytes: int
    width: int  # of a head, or of a latent
    is_latent: bool = False
    window: int = 0  # the most tokens that it keeps; 0 is all
    reach: int = 0  # the most that a token attends to; 0 is all


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    name: str
    context: int
    hidden_size: int
    layers: int
    weight_bytes: int
    head_parameters: int  # only the tokens that are sampled meet these
    dense_parameters: int  # every token meets these
    dense_bytes: int
    attention: tuple[Attention, ...]
    state_bytes: int = 0  # of a sequence's recurrent layers
    most_ranks: int = 1  # that can divide its layers
    expert_layers: int = 0
    routed_parameters: int = 0
    routed_bytes: int = 0
    routed_share: float = 0  # of the experts, that one token meets
    eight_bit: bool = False  # True if its activations may be quantised


LLAMA_8B = ModelShape(
    name="Llama-3.1-8B",
    context=131_072,
    hidden_size=4096,
    layers=32,
    weight_bytes=16_059_990_016,
    head_parameters=525_336_576,
    dense_parameters=6_979_321_856,
    dense_bytes=13_958_643_712,
    attention=(Attention(32, 32, 8, 4096, 128),),
    most_ranks=32,
)


def read_shape(model: str, quantization: str | None = None, kv_bytes: int = 2) -> ModelShape:
    """Reads a model's sizes from its config. `kv_bytes` is the size of one value of KV."""
    from baton.models.families.encoder_decoder import CrossDecoderSpec
    from baton.models.loading.hub import fetch_checkpoint
    from baton.models.quantization.scheme import AT_LOAD
    from baton.models.registry import load_spec
    from baton.models.traits import DecoderSpec

    spec = load_spec(fetch_checkpoint(model, weights=False).folder)
    if isinstance(spec, CrossDecoderSpec) or not any(states := _state_specs(spec)):
        raise SetupError(f"{model} has an encoder, and `baton plan` knows only decoders")
    whole, active = (spec.layer_parameters(each) for each in (False, True))
    mixtures = list(map(spec.mixture, range(spec.layers))) if isinstance(spec, DecoderSpec) else []
    routed = spec.routed_parameters or whole - active
    dense, weight_bytes = whole - routed, spec.weight_bytes("auto", quantization)
    layer_bytes = weight_bytes - 2 * (spec.parameter_count - whole)
    dense_bytes, rounding = layer_bytes * dense // whole, AT_LOAD.get(quantization or "")
    if spec.quantization.experts_only:
        dense_bytes = int(dense * (rounding.stored_bits if rounding else 16) / 8)
    sections = [part for s in states if isinstance(s, RecurrentSpec) for part in s.sections]
    attention = tuple(
        Attention(n, s.num_heads, s.num_kv_heads, 2 * s.num_kv_heads * s.head_dim * kv_bytes,
                  s.head_dim, False, s.window, s.window)
        if isinstance(s, KVSpec)
        else Attention(n, s.num_heads, 1, s.width * kv_bytes, s.width, True, 0, s.top_k)
        for s, n in Counter(states).items()
        if isinstance(s, KVSpec | LatentSpec)
    )  # fmt: skip
    heads = [each.heads for each in attention]
    heads += [s.sections[-1].num_heads for s in states if isinstance(s, RecurrentSpec)]
    return ModelShape(
        name=model,
        context=spec.default_context,
        hidden_size=spec.hidden_size,
        layers=spec.layers,
        weight_bytes=weight_bytes,
        head_parameters=spec.hidden_size * spec.vocab_size,
        dense_parameters=dense,
        dense_bytes=dense_bytes,
        attention=attention,
        state_bytes=sum(4 * part.num_heads * part.width for part in sections),
        most_ranks=min(filter(None, heads)),
        expert_layers=sum(map(bool, mixtures)) or spec.layers * bool(routed),
        routed_parameters=routed,
        routed_bytes=layer_bytes - dense_bytes,
        routed_share=(active - dense) / routed if routed else 0,
        eight_bit=bool(rounding and rounding.w8a8) or spec.quantization.has_w8a8,
    )


def _state_specs(spec: "ModelSpec") -> list[StateSpec | None]:
    """What each layer remembers, as its own code says. That imports torch."""
    from baton.models.decoder import mixer_class
    from baton.models.fallback.check import check_model
    from baton.models.fallback.spec import FallbackSpec
    from baton.models.parallel import Shard
    from baton.models.traits import DecoderSpec

    if isinstance(spec, FallbackSpec):
        return list(check_model(spec, spec.default_context, 1).attention)
    mixers = spec.mixers if isinstance(spec, DecoderSpec) else ()
    return [mixer_class(each).state_spec(each, Shard()) for each in mixers]
