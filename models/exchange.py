"""Expert parallelism across data-parallel replicas: one set of experts for all of their tokens."""

from collections.abc import Callable
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.backend import Kernels
from baton.kernels.experts.moe import Experts
from baton.kernels.experts.routing import Choices
from baton.models.dispatch import Dispatcher
from baton.models.parallel import Shard, split_evenly
from baton.proto.errors import SetupError

# Received tokens that go through the experts at once. Their scratch memory is top_k times theirs.
_MIXED_AT_ONCE = 8192


class ExpertExchange:
    """One rank's side of expert parallelism. Every rank must run every layer in every pass.

    Until `finish_warm_up`, padding goes to experts at random, so that steps cost what real ones do.
    """

    def __init__(self, shard: Shard, dispatcher: Dispatcher, device: torch.device) -> None:
        self._shard, self.dispatcher = shard, dispatcher
        # How often this replica's tokens have chosen each expert, after one entry for padding.
        self._counts = torch.zeros(1, dtype=torch.int64, device=device)
        self._host_counts = torch.zeros(1, dtype=torch.int64)
        self._one = torch.ones_like(self._counts)
        # By a layer's number of experts: those that padding chooses in turn. Graphs read them.
        self._padding_choices: dict[int, Tensor] = {}
        # By the `id` of a layer's experts: its kernels, those experts, and the number of all.
        self._layers: dict[int, tuple[Kernels, Experts, int]] = {}

    @property
    def is_used(self) -> bool:
        """False if no layer has asked for its experts, as in a dense model."""
        return len(self._counts) > 1

    def add_layer(self, num_experts: int) -> range:
        """Returns the experts of that layer which this rank holds."""
        if (ranks := self._shard.size * self._shard.replicas) > num_experts:
            raise SetupError(f"{ranks} ranks are too many for {num_experts} experts")
        if (size := 1 + num_experts) > len(self._counts):
            self._counts = self._counts.new_zeros(size)
            pinned = self._counts.is_cuda
            self._host_counts = torch.zeros(size, dtype=torch.int64, pin_memory=pinned)
        seeded = torch.Generator().manual_seed(self._shard.replica)
        shuffled = torch.randperm(num_experts, generator=seeded, dtype=torch.int32)
        self._padding_choices[num_experts] = shuffled.to(self._counts.device)
        return split_evenly(range(num_experts), ranks, self._shard.process)

    def finish_warm_up(self, dtype: torch.dtype, step_tokens: int) -> None:
        """Compiles the experts' kernels for any number of received tokens. Call it after a pass."""
        device, most = self._counts.device, min(step_tokens * self._shard.replicas, _MIXED_AT_ONCE)
        # A tile serves a range of sizes in which the largest is at least twice the least.
        sizes = {most, *(2**power for power in range(most.bit_length()))}
        for (kernels, experts, count), size in product(self._layers.values(), sizes):
            x = torch.zeros(size, experts.down.shape[1], dtype=dtype, device=device)
            none = torch.full((size, experts.router.top_k), -1, dtype=torch.int32, device=device)
            kernels.mix_experts(x, Choices(none, none.float(), count), experts, None)
        for choices in self._padding_choices.values():
            choices.fill_(-1)
        self._counts.zero_()

    def begin_pass(self, is_padding: Tensor, is_even: bool) -> None:
        """Prepares for a forward pass.

        `is_padding` is `[tokens]`. `is_even` says that every replica has as many tokens.
        """
        self._is_padding = is_padding[:, None]
        self._dispatch = self.dispatcher.dispatch_fixed if is_even else self.dispatcher.dispatch

    def mix(self, kernels: Kernels, x: Tensor, logits: Tensor, experts: Experts) -> Tensor:
        """Like `Kernels.mix_experts`, over all experts. It gives this rank's term of the output.

        A replica's ranks all have the same tokens, so each dispatches only its share of them.
        """
        chosen, shares, count = kernels.choose_experts(logits, experts.router)
        self._layers[id(experts)] = kernels, experts, count
        of_padding = self._padding_choices[count].repeat(-(-chosen.numel() // count))
        chosen = torch.where(self._is_padding, of_padding[: chosen.numel()].view_as(chosen), chosen)
        self._counts.index_add_(0, chosen.flatten() + 1, self._one.expand(chosen.numel()))
        own = self._own_share(len(x))
        received = self._dispatch(own(x, 0), Choices(own(chosen, -1), own(shares, 0), count))
        mixed = received.combine(_mix_in_parts(kernels, received.x, received.choices, experts))
        if self._shard.size == 1:
            return mixed
        before = self._shard.rank * len(mixed)
        return F.pad(mixed, (0, 0, before, len(x)))[: len(x)]

    def expert_tokens(self) -> list[int]:
        """The tokens that this replica has sent to each expert, summed over the layers.

        It never waits for a GPU, and so may give the counts of the call before.
        """
        with torch.inference_mode():
            return self._host_counts.copy_(self._counts, non_blocking=True)[1:].tolist()

    def _own_share(self, tokens: int) -> Callable[[Tensor, int], Tensor]:
        """A function that cuts out this rank's rows, and pads them to the size of every rank's."""
        size = -(-tokens // self._shard.size)

        def cut(rows: Tensor, fill: int) -> Tensor:
            own = rows[self._shard.rank * size :][:size]
            return own if len(own) == size else F.pad(own, (0, 0, 0, size - len(own)), value=fill)

        return cut


def _mix_in_parts(kernels: Kernels, x: Tensor, choices: Choices, experts: Experts) -> Tensor:
    outputs = []
    for start in range(0, len(x), _MIXED_AT_ONCE):
        rows, chosen, shares = (  # copies, since kernels want them dense and aligned
            each[start : start + _MIXED_AT_ONCE].clone(memory_format=torch.contiguous_format)
            for each in (x, choices.experts, choices.shares)
        )
        part = Choices(chosen, shares, choices.num_experts)
        outputs.append(kernels.mix_experts(rows, part, experts, None))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs or [x.contiguous()])
