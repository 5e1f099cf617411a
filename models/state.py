"""State specs: what a layer remembers between steps. Nothing here needs torch.

A model lists one spec for each of its layers, those of other pipeline stages included, or None for
a layer that remembers nothing. From that list the engine lays out the cache, and gives each layer
its tensors in `Step.states`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class KVSpec:
    """A key and a value for each token and KV head. Ranks divide them as `Shard.heads` does."""

    num_heads: int  # of queries, over all ranks
    num_kv_heads: int
    head_dim: int
    window: int = 0  # a token attends to this many keys, its own included; 0 is all of them
    chunked: bool = False  # the window does not slide: it starts at a multiple of its size


@dataclass(frozen=True)
class CrossSpec(KVSpec):
    """Keys and values for an encoder's output in a sequence's first positions, then for its tokens.

    Those for cross-attention are written once and never freed early, just as under full attention.
    So both kinds share that cache group, whose blocks then waste no room on either.
    """


@dataclass(frozen=True)
class LatentSpec:
    """One vector for each token, which every rank holds whole."""

    width: int
    # The query heads that attend to the vectors, over all ranks. With any, they count as KV.
    num_heads: int = 0
    top_k: int = 0  # the most vectors that a token attends to; 0 is all
    dtype: str = ""  # if it has no heads, and is not in the model's type


@dataclass(frozen=True)
class Section:
    """A part of a recurrent state that ranks divide by heads, independently of the other parts."""

    name: str
    num_heads: int  # over all ranks
    own_heads: range  # those of this rank
    width: int  # values in one head
    dtype: str = "float32"


@dataclass(frozen=True)
class RecurrentSpec:
    """A state of fixed size for each sequence, which every token overwrites."""

    sections: tuple[Section, ...]
    record_width: int  # the values that this rank records of a token that may be taken back


StateSpec = KVSpec | LatentSpec | RecurrentSpec
