"""The step context: all that a model gets for one forward pass."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from baton.kernels.attention.plan import AttentionBatch
from baton.kernels.attention.ranged import KeyRanges
from baton.kernels.latent.plan import LatentBatch
from baton.kernels.recurrent.plan import RecurrentBatch


class KVState(NamedTuple):
    """The cache and the step's metadata for a layer with a `KVSpec`."""

    cache: Tensor  # [2, blocks, kv_heads, block_size, head_dim]; dense within a block only
    slots: Tensor  # [tokens]: where each token's key and value go
    attention: AttentionBatch


class LatentState(NamedTuple):
    """The cache and the step's metadata for a layer with a `LatentSpec` that has heads."""

    cache: Tensor  # [blocks, block_size, width]
    slots: Tensor  # [tokens]
    attention: LatentBatch


class RecurrentState(NamedTuple):
    """The states of a layer with a `RecurrentSpec`, which updates them in place."""

    sections: Mapping[str, Tensor]  # by name: [blocks, own heads, width]
    records: Tensor  # [slots, record_width] in the activations' type; see `kernels.recurrent.plan`
    batch: RecurrentBatch


LayerState = KVState | LatentState | RecurrentState


class StepMedia(NamedTuple):
    """The tokens of a step that stand for rows of a tower's output."""

    places: Tensor  # [rows] of int64: their indices in the step
    rows: Tensor  # [rows, TowerSpec.width]
    run_left: Tensor  # [rows] of int64: the tokens of its run in the step, from its own on


class Reach(NamedTuple):
    """What each token attends to in a layer with a `CrossSpec`, by position in the cache."""

    own: KeyRanges
    encoded: KeyRanges
    num_views: Tensor  # [tokens]: how many of its item's views have begun


@dataclass(slots=True)
class Step:
    """The inputs of one forward pass.

    Under a CUDA graph, some tokens are padding. Their results are undefined and unused.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    states: Mapping[int, LayerState]  # by layer, for those of this stage that have a spec
    adapters: Tensor | None = None  # as `plan_tiles` makes them; None if no token has one
    # [tokens, hidden]: replaces the embedding of `token_ids`. A later stage of a pipeline gets
    # what the stage before it returned.
    input_embeddings: Tensor | None = None
    # Indices of the tokens whose final states are wanted; None is all. Of a prompt chunk, only
    # the last token may be named. Stages before the last ignore it.
    keep: Tensor | None = None
    # The layers whose inputs are wanted too, for all tokens. One past the last gives its output.
    taps: Collection[int] = ()
    # Call it with a layer's index once that layer's writes to its state are enqueued, so that
    # they can be sent while later layers run. A model may leave that out.
    on_stored: Callable[[int], None] | None = None
    media: StepMedia | None = None
    # With M-RoPE, each token's row in the table of rotations, in place of its position. In a step
    # with a picture, that table is `rotations` and not the layers' own.
    rope_positions: Tensor | None = None
    rotations: Tensor | None = None
    reach: Reach | None = None  # with it, `positions` count only the decoder's tokens

    def kv(self, layer: int) -> KVState:
        state = self.states[layer]
        assert isinstance(state, KVState)
        return state

    def latent(self, layer: int) -> LatentState:
        state = self.states[layer]
        assert isinstance(state, LatentState)
        return state

    def recurrent(self, layer: int) -> RecurrentState:
        state = self.states[layer]
        assert isinstance(state, RecurrentState)
        return state
