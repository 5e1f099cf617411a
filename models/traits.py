"""The traits from which a family describes its decoder, layer by layer. Nothing here needs torch.

Defaults are Llama's. A name is a module's path in the checkpoint, and "" is an absent module.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from baton.models.spec import ModelSpec
from baton.proto.errors import SetupError

Shapes = dict[str, tuple[int, int]]  # by name within a layer: a matrix's outputs and inputs


@dataclass(frozen=True)
class NormSpec:
    kind: Literal["rms", "rms_plus_one", "rms_no_weight", "layer", "layer_no_bias"]
    eps: float


@dataclass(frozen=True, kw_only=True)
class BlockSpec(ABC):
    """Describes a layer's mixer or its MLP."""

    implementation: ClassVar[str]  # its `Mixer` or `Mlp`, as "module:class"
    name: str  # within a layer; "" if its projections lie in the layer itself

    @abstractmethod
    def projections(self, hidden_size: int) -> Shapes:
        """The matrices that a LoRA adapter may change."""

    def parameters(self, hidden_size: int, active: bool) -> int:
        """About how many parameters it has. If `active`, those that one token meets."""
        return sum(outputs * inputs for outputs, inputs in self.projections(hidden_size).values())

    @property
    def source_layer(self) -> int | None:
        """An earlier layer whose state or results it reads, and so must share a stage with."""
        return None

    def path(self, module: str) -> str:
        return f"{self.name}.{module}" if self.name else module


class Temperature(NamedTuple):
    """Multiplies a query by `1 + strength * ln(1 + (position + offset) // period)`."""

    strength: float
    period: int
    offset: int = 0


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(BlockSpec):
    implementation = "baton.models.mixers.attention:Attention"

    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int = 0  # 0 is none
    chunked: bool = False  # the window does not slide: it starts at a multiple of its size
    rope: bool = True  # False in a layer that leaves out the model's RoPE
    interleaved_rope: bool = False  # neighbours rotate together, not values half a head apart
    alibi: tuple[float, ...] = ()  # by head: what a score loses for each token of distance
    clip_qkv: float = 0  # the bound on the values of queries, keys and values; 0 is none
    temperature: Temperature | None = None
    qk_norm: NormSpec | None = None  # of each query and key head, before RoPE
    qk_norm_across_heads: bool = False  # instead, of all queries together and all keys together
    value_norm: bool = False  # each value head has that norm too, with no weight
    sinks: bool = False  # each head has a learned score that takes part of the softmax
    kv_layer: int | None = None  # the layer whose keys and values it reads, if it has none itself
    scale: float | None = None  # of the scores; None is 1 / sqrt(head_dim)
    softcap: float = 0
    first_key: int = 0  # earlier keys are seen only by their own query; 1 in a draft head
    # A token of a picture also sees the later ones of its run. Not with a cap, sinks or ALiBi.
    bidirectional_media: bool = False
    output_gate: bool = False  # after each query, q_proj has a gate for that head's output
    qkv_bias: bool = False
    output_bias: bool = False
    name: str = "self_attn"
    qkv: str = ""  # one matrix in place of q_proj, k_proj and v_proj
    grouped_qkv: bool = False  # `qkv` goes KV head by KV head: its queries, its key, its value
    value: str = "v_proj"  # "k_proj" if one matrix gives both
    output: str = "o_proj"

    @property
    def source_layer(self) -> int | None:
        return self.kv_layer

    def projections(self, hidden_size: int) -> Shapes:
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        widths = {"q_proj": queries * (1 + self.output_gate)}
        if self.kv_layer is None:
            widths |= {"k_proj": keys, self.value: keys}
        if self.qkv:
            widths = {self.qkv: sum(widths.values())}
        shapes = {self.path(name): (width, hidden_size) for name, width in widths.items()}
        return shapes | {self.path(self.output): (hidden_size, queries)}


@dataclass(frozen=True, kw_only=True)
class DenseMlpSpec(BlockSpec):
    implementation = "baton.models.mlp.dense:DenseMlp"

    intermediate_size: int
    activation: str  # a key of `kernels.activation.FUNCTIONS`
    bias: bool = False
    name: str = "mlp"
    gate: str = "gate_proj"  # if it equals `up`, the first half of that matrix
    up: str = "up_proj"
    down: str = "down_proj"

    def projections(self, hidden_size: int) -> Shapes:
        inner, ups = self.intermediate_size, [self.gate, self.up]
        shapes = {self.path(name): (inner * ups.count(name), hidden_size) for name in ups if name}
        return shapes | {self.path(self.down): (hidden_size, inner)}


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    """How a mixture scores its experts. Names are paths within the mixture."""

    name: str = "gate"
    bias: bool = False
    float32: bool = False  # its logits are not rounded to the model's type
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    selection_bias: str = ""  # a tensor that is added to the scores, only to choose experts
    # A token chooses among the experts of its `top_groups` best groups.
    num_groups: int = 1
    top_groups: int = 1
    group_top_k: Literal[1, 2] = 1  # a group's score is the sum of so many of its best
    scale: float = 1  # of the weights, after any renormalising
    expert_scales: str = ""  # a tensor with one more such factor for each expert


@dataclass(frozen=True, kw_only=True)
class LatentExpertsSpec:
    """Projections around the routed experts, which then work on fewer values."""

    size: int
    down: str
    up: str
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec(BlockSpec):
    """A mixture of experts. A checkpoint has modules for each one, or stacks all in two tensors."""

    implementation = "baton.models.mlp.experts:ExpertsMlp"

    num_experts: int
    top_k: int  # experts for each token
    intermediate_size: int
    # True if a token's weights are scaled to add up to one, as by a softmax of the top k logits.
    renormalize: bool
    router: RouterSpec = field(default_factory=RouterSpec)
    scales_inputs: bool = False  # a weight multiplies the expert's input, not its output
    activation: str = "silu"
    swiglu_limit: float = 0  # if set, the activation is gpt-oss's clamped SwiGLU
    bias: bool = False  # in the tensors STACKED_bias
    shared: DenseMlpSpec | None = None  # an expert that every token goes through
    shared_gate: str = ""  # a module whose sigmoid scales the shared expert
    latent: LatentExpertsSpec | None = None
    name: str = "mlp"
    experts: str = "experts"  # where the modules of each expert lie, or the stacked tensors
    gate: str = "gate_proj"  # "" if the experts have none
    up: str = "up_proj"
    down: str = "down_proj"
    stacked: tuple[str, str] = ("gate_up_proj", "down_proj")
    transposed: bool = False  # the stacked tensors are [experts, inputs, outputs]
    maybe_transposed: bool = False  # checkpoints have them either way, as their shapes show
    interleaved: bool = False  # in them, gates and up projections alternate

    def __post_init__(self) -> None:
        count, router = self.num_experts, self.router
        if not 0 < self.top_k <= count:
            raise SetupError(f"num_experts_per_tok is {self.top_k}, and there are {count} experts")
        groups, top = router.num_groups, router.top_groups
        if not 0 < top <= groups or count % groups or count // groups < router.group_top_k:
            raise SetupError(f"n_group {groups} and topk_group {top} do not fit {count} experts")
        if self.top_k > count // groups * top:
            raise SetupError(f"topk_group {top} leaves fewer than {self.top_k} experts to choose")

    @property
    def up_matrices(self) -> int:
        return 2 if self.gate else 1

    def projections(self, hidden_size: int) -> Shapes:
        """The matrices that a LoRA adapter may change, other than the routed experts'."""
        shapes = self.shared.projections(hidden_size) if self.shared else {}
        shapes[self.router.name] = self.num_experts, hidden_size
        if self.shared_gate:
            shapes[self.shared_gate] = 1, hidden_size
        if latent := self.latent:
            shapes |= {latent.down: (latent.size, hidden_size)}
            shapes |= {latent.up: (hidden_size, latent.size)}
        return {self.path(name): shape for name, shape in shapes.items()}

    def parameters(self, hidden_size: int, active: bool) -> int:
        routed = self.expert_size(hidden_size) * (self.top_k if active else self.num_experts)
        return routed + super().parameters(hidden_size, active)

    def expert_size(self, hidden_size: int) -> int:
        """The parameters of one routed expert."""
        return (self.up_matrices + 1) * self.width(hidden_size) * self.intermediate_size

    def width(self, hidden_size: int) -> int:
        """The width of a routed expert's input and output."""
        return self.latent.size if self.latent else hidden_size

    def stacked_rows(self, part: range) -> list[int]:
        """Where an expert's stacked matrix has the gates of `part`, and then its up projections."""
        if self.interleaved:
            return [2 * row + half for half in (0, 1) for row in part]
        inner = self.intermediate_size
        return [half * inner + row for half in range(self.up_matrices) for row in part]


@dataclass(frozen=True, kw_only=True)
class Names:
    """Where a checkpoint keeps the modules around its mixers and MLPs."""

    body: tuple[str, ...] = ("model", "")  # alternatives; here, "" is the top level
    head: tuple[str, ...] = ("lm_head",)
    # In the body:
    embedding: str = "embed_tokens"
    embedding_norm: str = ""
    positions: str = ""  # a table of learned positions
    layers: str = "layers"
    final_norm: str = "norm"
    # In a layer:
    mixer_norm: str = "input_layernorm"
    mixer_output_norm: str = ""
    mlp_norm: str = "post_attention_layernorm"
    mlp_output_norm: str = ""


@dataclass(frozen=True, kw_only=True)
class MtpSpec:
    """A multi-token prediction head. Of several, it is the first, which then makes every draft."""

    mixer: BlockSpec  # attention of any kind, with a `first_key` of 1
    mlp: BlockSpec | None
    roots: tuple[str, ...]  # alternatives. In the root:
    token_norm: str = "enorm"
    state_norm: str = "hnorm"
    projection: str = "eh_proj"  # of the normalised token, then the normalised state
    final_norm: str = "shared_head.norm"
    layer: str = ""
    # In the layer:
    mixer_norm: str = Names.mixer_norm
    mlp_norm: str = Names.mlp_norm


@dataclass(frozen=True, kw_only=True)
class DecoderSpec(ModelSpec):
    """A stack of pre-norm residual layers, each with a mixer and usually an MLP."""

    implementation = "baton.models.decoder:Decoder"

    mixers: tuple[BlockSpec, ...]  # by layer
    mlps: tuple[BlockSpec | None, ...]
    norm: NormSpec
    names: Names = field(default_factory=Names)
    transposed: bool = False  # the layers' matrices are stored as [inputs, outputs]
    parallel: bool = False  # the MLP reads the layer's input, as the mixer does
    first_position: int = 0  # the row of position 0 in the table of learned positions
    embedding_scale: float = 1
    residual_scale: float = 1  # of what the mixer and the MLP add
    head_bias: bool = False
    normalized_head: bool = False  # each row of the LM head is scaled to length one
    logit_scale: float = 1
    logit_softcap: float = 0
    mtp: MtpSpec | None = None  # the head that the config announces, which the files may lack

    @property
    def embedding_size(self) -> int:
        """The width of the embedding table and the LM head."""
        return self.hidden_size

    def layer_parameters(self, active: bool) -> int:
        blocks = filter(None, self.mixers + self.mlps)
        return sum(block.parameters(self.hidden_size, active) for block in blocks)

    @property
    def mtp_parameters(self) -> int:
        blocks = filter(None, (self.mtp.mixer, self.mtp.mlp)) if self.mtp else ()
        return sum(
            each.parameters(self.hidden_size, False) + self.hidden_size**2 for each in blocks
        )

    @property
    def routed_parameters(self) -> int:
        mixtures = filter(None, map(self.mixture, range(len(self.mlps))))
        return sum(each.num_experts * each.expert_size(self.hidden_size) for each in mixtures)

    def mixture(self, layer: int) -> ExpertsSpec | None:
        """A layer's experts, if it has any."""
        return mlp if isinstance(mlp := self.mlps[layer], ExpertsSpec) else None

    def projections(self, layer: int) -> Shapes:
        """The matrices of a layer that a LoRA adapter may change. Layer -1 is the body itself."""
        if layer < 0:
            return {}
        shapes, mlp = self.mixers[layer].projections(self.hidden_size), self.mlps[layer]
        return shapes | mlp.projections(self.hidden_size) if mlp else shapes

    def biased_norms(self, layer: int) -> list[str]:
        """The norms of a layer, or of the body, whose biases a LoRA adapter may change."""
        names = self.names
        in_body, in_layer = (
            [names.embedding_norm, names.final_norm],
            [names.mixer_norm, names.mlp_norm],
        )
        return [] if self.norm.kind != "layer" else in_body if layer < 0 else in_layer
