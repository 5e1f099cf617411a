"""`Plan`: what the check found out about a model's code, and how ranks divide its linear layers."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import nn

from baton.models.parallel import Shard
from baton.models.state import KVSpec


class Split(NamedTuple):
    """A rank's share of a linear layer: some outputs (colwise) or some inputs (rowwise)."""

    style: Literal["colwise", "rowwise"]
    part: range


@dataclass
class Plan:
    """What the check has found in a model's code. Modules go by their names in the model."""

    attention: list[KVSpec] = field(default_factory=list)  # in the order of the calls
    attention_modules: dict[str, KVSpec] = field(default_factory=dict)
    linears: set[str] = field(default_factory=set)  # those that are called, not only read
    experts: dict[str, int] = field(default_factory=dict)  # with the experts for each token
    styles: dict[str, str] = field(default_factory=dict)  # of linears, from the model's `tp_plan`
    # Modules, such as an MLP, whose colwise and rowwise linears give the right sum over ranks.
    split_blocks: set[str] = field(default_factory=set)

    def split(self, name: str, linear: nn.Linear, shard: Shard) -> Split | None:
        """The rank's share by the `tp_plan`. In attention it follows the heads that it caches."""
        block, _, own_name = name.rpartition(".")
        if (style := self.styles.get(name)) not in ("colwise", "rowwise"):
            return None
        size = linear.out_features if style == "colwise" else linear.in_features
        part = shard.part(size)
        if kv := self.attention_modules.get(block):
            own = shard.heads(kv.num_heads, kv.num_kv_heads)
            is_kv = own_name in ("k_proj", "v_proj")
            heads, count = (own.kv, kv.num_kv_heads) if is_kv else (own.query, kv.num_heads)
            part = range(heads.start * size // count, heads.stop * size // count)
        return Split("colwise" if style == "colwise" else "rowwise", part)
