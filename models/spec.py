"""`ModelSpec`: what the engine and the launcher know of any model's config. It needs no torch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from baton.models.quantization.method import LinearMethod
from baton.models.quantization.scheme import AT_LOAD
from baton.models.rope_config import Ropes, longest_context, rope_regime, unscaled_context
from baton.models.towers.spec import TowerSpec

# The tables of rotations and of rows are made for the context before the pool is sized. For the
# 10 million positions of Llama 4 Scout they would take 17 GB of each card.
_MOST_DEFAULT_CONTEXT = 2**20


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ABC):
    # The `Model` that runs it, as "module:class". Naming it, not importing it, keeps torch out.
    implementation: ClassVar[str]

    config: Any  # transformers' config of the text model
    max_positions: int  # the context before any RoPE scaling
    ropes: Ropes = field(default_factory=dict)
    fits_float16: bool = True  # False if its activations overflow in float16

    # The registry fills these in, in the same way for every family.
    tied_embeddings: bool = False
    eos_ids: tuple[int, ...] = ()
    dtype: str = "float32"  # of the checkpoint
    quantization: LinearMethod = field(default_factory=LinearMethod)
    tower: TowerSpec | None = None

    @cached_property
    def vocab_size(self) -> int:
        return int(self.config.vocab_size)

    @cached_property
    def hidden_size(self) -> int:
        return int(self.config.hidden_size)

    @cached_property
    def layers(self) -> int:
        return int(self.config.num_hidden_layers)

    @property
    def context(self) -> int:
        """The largest --max-model-len."""
        return longest_context(self.ropes, self.max_positions)

    @property
    def default_context(self) -> int:
        """The context without --max-model-len: the longest that changes no short text's logits."""
        return min(unscaled_context(self.ropes, self.max_positions), _MOST_DEFAULT_CONTEXT)

    def rope_regime(self, context: int) -> str:
        """Names the RoPE angles used for `context`. Only workers with the same ones share KV."""
        return rope_regime(self.ropes, self.max_positions, context)

    @property
    def prefers_float16(self) -> bool:
        """True if --dtype auto is float16 on a GPU, and not bfloat16."""
        return self.dtype == "float16"

    @property
    def code_identity(self) -> str:
        """Names the code that runs the model, unless it is Baton's. Other code gives other KV."""
        return ""

    @abstractmethod
    def layer_parameters(self, active: bool) -> int:
        """About how many parameters the layers have. If `active`, those that one token meets."""

    @property
    def parameter_count(self) -> int:
        return self._table_parameters + self.layer_parameters(active=False)

    @property
    def mtp_parameters(self) -> int:
        """About how many more parameters its multi-token prediction head has."""
        return 0

    @property
    def active_parameter_count(self) -> int:
        return self._table_parameters + self.layer_parameters(active=True)

    def weight_bytes(self, dtype: str = "auto", at_load: str | None = None) -> int:
        """About how much GPU memory the weights take, under --dtype and --quantization."""
        if dtype == "float32":
            return 4 * self.parameter_count
        layers, stored = self.layer_parameters(active=False), self.quantization.schemes
        other_bits = AT_LOAD[at_load].stored_bits if at_load else 16
        stored_bits = self.quantization.stored_bits if stored else other_bits
        count = self.routed_parameters if self.quantization.experts_only else layers
        bits = count * stored_bits + (layers - count) * other_bits
        return 2 * self._table_parameters + int(bits / 8)

    @property
    def routed_parameters(self) -> int:
        """How many of the layers' parameters are those of routed experts, if that is known."""
        return 0

    @property
    def _table_parameters(self) -> int:
        return self.hidden_size * self.vocab_size * (1 if self.tied_embeddings else 2)
