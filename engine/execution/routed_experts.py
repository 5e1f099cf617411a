"""The experts that each token was routed to, for trainers that replay the routing.

They are kept in the cache, as one more tensor beside the token's KV. So they are found, shared,
evicted and sent with it, and always tell how that KV was made.
"""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.engine.execution.rank import Rank
from baton.kernels.attention.plan import expand
from baton.kernels.state.cache import upload
from baton.models.parallel import Shard
from baton.models.spec import ModelSpec
from baton.models.state import LatentSpec
from baton.models.traits import DecoderSpec
from baton.proto.errors import SetupError
from baton.proto.steps import RoutedExperts, Span

NAME = "routed_experts"  # of the tensor in the cache
_FLAG = "--enable-return-routed-experts"


@dataclass(frozen=True)
class PendingExperts:
    """Rows that are on their way to the host."""

    rows: Tensor  # [tokens, layers, top_k]
    spans: dict[int, Span]  # those that they belong to, by their index in the step

    def read(self) -> dict[int, RoutedExperts]:
        rows: NDArray[Any] = self.rows.numpy()
        rows, found = rows.view(f"u{rows.itemsize}"), {}
        for index, span in self.spans.items():
            own, rows = np.split(rows, [span.routed_tokens])
            earlier, sampled = np.split(own, [len(own) - 1 - span.drafts])
            found[index] = RoutedExperts([row.tobytes() for row in sampled])
            if span.is_prompt:
                np.save(file := io.BytesIO(), earlier)
                found[index].prompt = file.getvalue()
        return found


class ExpertsRecorder:
    """Keeps each token's routed experts in the cache.

    Give `chosen` to the target's loader, and `state_specs` to the cache under `NAME`.
    """

    def __init__(self, rank: Rank, spec: ModelSpec) -> None:
        self._layers, top_k, experts = _mixtures(spec, rank.shard)
        self._rank, self._shape = rank, (spec.layers, top_k)
        dtype = "uint8" if experts <= 256 else "int16"
        self.state_specs = [LatentSpec(spec.layers * top_k, dtype=dtype)]
        self.chosen: list[Tensor] = []  # each mixture appends its `[tokens, top_k]`

    def store(self, slots: Tensor) -> None:
        """Caches the chosen experts. Call it after a pass in which every layer ran all tokens."""
        tensor = self._rank.cache[NAME]
        by_layer = dict(zip(self._layers, self.chosen, strict=True))
        dense = torch.zeros_like(self.chosen[0])  # the row of a layer without experts
        rows = torch.cat([by_layer.get(layer, dense) for layer in range(self._shape[0])], dim=1)
        self._rank.kernels.scatter(tensor, slots, rows.to(tensor.dtype)[None, None, None])
        self.chosen.clear()

    def fetch(self, spans: list[Span]) -> PendingExperts | None:
        """Starts to copy what the spans ask for. Call it before sampling changes their lengths."""
        if not (asking := {index: span for index, span in enumerate(spans) if span.routed_tokens}):
            return None
        rank = self._rank
        table = [
            (span.row, span.offset + span.count - span.routed_tokens, span.routed_tokens)
            for span in asking.values()
        ]
        rows, firsts, counts = np.array(table, np.int32).T
        owner, index = expand(counts)
        places = upload(rows[owner], rank.device), upload(firsts[owner] + index, rank.device)
        slots = rank.kernels.prepare_inputs(rank.table.rows, *places, rank.block_size)[2]
        found = rank.kernels.gather(rank.cache[NAME], slots).view(-1, *self._shape)
        return PendingExperts(found.to("cpu", non_blocking=True), asking)


def _mixtures(spec: ModelSpec, shard: Shard) -> tuple[list[int], int, int]:
    """The layers that have experts, how many a token gets, and how many there are."""
    if shard.stages > 1:
        raise SetupError(f"{_FLAG} does not work with --pipeline-parallel-size")
    mixtures = map(spec.mixture, range(len(spec.mlps))) if isinstance(spec, DecoderSpec) else ()
    if not (found := {layer: each for layer, each in enumerate(mixtures) if each}):
        raise SetupError(f"{_FLAG} needs a mixture of experts that Baton's own code runs")
    first = next(iter(found.values()))
    return list(found), first.top_k, first.num_experts
