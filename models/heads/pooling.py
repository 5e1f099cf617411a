"""`PoolingHead`: turns the final hidden states of inputs into their vectors, in float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.attention.plan import Ints, expand
from baton.kernels.state.cache import upload

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Layer = Callable[[Tensor], Tensor]  # over `[vectors, width]`


class Pieces(NamedTuple):
    """Runs of a step's tokens, each of which is all or part of one input. None is empty."""

    firsts: Ints  # in the step
    counts: Ints
    positions: Ints  # of their first tokens, in their inputs

    def indices(self) -> Ints:
        owners, offsets = expand(self.counts)
        return self.firsts[owners] + offsets


@dataclass(frozen=True)
class PoolingHead:
    """Pools in each of `modes`, joins the results, and applies `layers`.

    With no mode, every token gets a vector: call `of_tokens`. Otherwise call `totals`, then `merge`
    if an input came in several pieces, then `finish`.
    """

    modes: Sequence[PoolingMode] = ()
    layers: Sequence[Layer] = ()

    @property
    def reads_all_tokens(self) -> bool:
        """True if every token of a prompt must be computed, since no cache keeps their states."""
        return list(self.modes) != ["lasttoken"]

    def of_tokens(self, states: Tensor, pieces: Pieces) -> Tensor:
        return self.project(states.index_select(0, upload(pieces.indices(), states.device)))

    def totals(self, states: Tensor, pieces: Pieces) -> Tensor:
        """Pools each piece's states in each mode, giving `[pieces, modes, hidden]`."""
        return torch.stack([_totals(mode, states, pieces) for mode in self.modes], dim=1)

    def merge(self, parts: Sequence[Tensor]) -> Tensor:
        """The totals of an input, `[modes, hidden]`, from those of its pieces in order."""
        if len(parts) == 1:
            return parts[0]
        by_mode = zip(self.modes, torch.stack(list(parts), dim=1), strict=True)
        return torch.stack([_merged(mode, totals) for mode, totals in by_mode])

    def finish(self, totals: Tensor, starts: Ints, ends: Ints) -> Tensor:
        """The vectors of inputs whose positions from `starts` up to `ends` were pooled."""
        counts = (ends - starts).astype(np.float64)
        by_mode = {
            "mean": counts,
            "mean_sqrt_len_tokens": np.sqrt(counts),
            "weightedmean": counts * (starts + ends + 1) / 2,
        }
        divisors = np.stack([by_mode.get(mode, np.ones_like(counts)) for mode in self.modes], 1)
        pooled = totals / upload(divisors.astype(np.float32), totals.device)[:, :, None]
        return self.project(pooled.flatten(1))

    def project(self, vectors: Tensor) -> Tensor:
        return reduce(lambda x, layer: layer(x), self.layers, vectors.float())


def _totals(mode: PoolingMode, states: Tensor, pieces: Pieces) -> Tensor:
    (firsts, counts, positions), device = pieces, states.device
    if mode in ("cls", "lasttoken"):
        chosen = firsts if mode == "cls" else firsts + counts - 1
        return states.index_select(0, upload(chosen, device)).float()
    weights = None
    if mode == "weightedmean":  # a token's weight is its position, counted from 1
        ranks = Pieces(positions + 1, counts, positions).indices()
        weights = upload(ranks.astype(np.float32), device)
    # A bag for each piece. Unlike a scatter, that adds in a fixed order.
    return F.embedding_bag(
        upload(pieces.indices().astype(np.int64), device),
        states.float(),
        upload(np.cumsum(counts, dtype=np.int64) - counts, device),
        mode="max" if mode == "max" else "sum",
        per_sample_weights=weights,
    )


def _merged(mode: PoolingMode, totals: Tensor) -> Tensor:
    if mode in ("cls", "lasttoken"):
        return totals[0 if mode == "cls" else -1]
    return totals.amax(0) if mode == "max" else totals.sum(0)
