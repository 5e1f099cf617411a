"""`EncoderSpec`: describes a model whose tokens attend both ways, such as BERT. No torch."""

from dataclasses import dataclass
from typing import NamedTuple

from baton.models.spec import ModelSpec
from baton.models.traits import DenseMlpSpec, NormSpec


@dataclass(frozen=True, kw_only=True)
class EncoderNames:
    """Where a checkpoint keeps each module. The defaults are BERT's, and "" means it has none."""

    body: str = "bert"  # the prefix of the rest, in a checkpoint with a head
    embedding: str = "embeddings.word_embeddings"
    positions: str = "embeddings.position_embeddings"
    token_types: str = "embeddings.token_type_embeddings"
    embedding_norm: str = "embeddings.LayerNorm"
    relative_bias: str = ""
    layers: str = "encoder.layer"
    final_norm: str = ""
    # Within a layer. One name for `qkv` is a matrix that holds all three.
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    mlp_norm: str = "output.LayerNorm"


class ClassifierSpec(NamedTuple):
    """A classifier: perhaps a square matrix, an activation and a norm, then the labels' matrix."""

    output: str = "classifier"
    dense: str = ""
    activation: str = "tanh"  # or a key of `kernels.activation.FUNCTIONS`
    dense_bias: bool = True
    norm: str = ""
    averages: bool = False  # True if it reads the mean of an input's states, and not the first


@dataclass(frozen=True, kw_only=True)
class EncoderSpec(ModelSpec):
    implementation = "baton.models.encoder:Encoder"

    names: EncoderNames
    norm: NormSpec
    mlp: DenseMlpSpec
    sequence_classifier: ClassifierSpec
    token_classifier: ClassifierSpec = ClassifierSpec()  # noqa: RUF009
    attention_bias: bool = True
    # True if a norm comes before each block but the very first, and not after the residual sum.
    pre_norm: bool = False
    windows: tuple[int, ...] = ()  # by layer: the tokens that one sees on each side; 0 is all
    # As in RoBERTa: this token has the position of its own id, and the others count on from there.
    padding_id: int | None = None

    @property
    def prefers_float16(self) -> bool:
        """True unless the checkpoint is in bfloat16.

        The range of float16 suffices for these models, and bfloat16 would cost a vector three bits.
        """
        return self.dtype != "bfloat16"

    def layer_parameters(self, active: bool) -> int:
        mlp = sum(a * b for a, b in self.mlp.projections(self.hidden_size).values())
        return self.layers * (4 * self.hidden_size**2 + mlp)
