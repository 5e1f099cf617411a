"""Plans which rank sends which layers and heads to which. Pure functions, with no tensors."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from baton.proto.kv import Endpoint, Part


class Region(NamedTuple):
    """Some layers and heads of one tensor, numbered across all ranks."""

    tensor: int
    layers: range
    heads: range

    @classmethod
    def of(cls, tensor: int, part: Part) -> "Region":
        return cls(tensor, range(*part.layers), range(*part.heads))


class Assignment(NamedTuple):
    """One region that one sending rank owes one receiving rank."""

    sender: int
    receiver: int
    region: Region


def plan_transfer(senders: Sequence[Endpoint], receivers: Sequence[Endpoint]) -> list[Assignment]:
    """Assigns one sender to every head of every layer of every receiver.

    Where several ranks hold a head, they take turns among the receivers. Raises ValueError if no
    sender holds one.
    """
    assignments = []
    for receiver, endpoint in enumerate(receivers):
        if len(endpoint.parts) != len(senders[0].parts):
            raise ValueError("the two sides have different state tensors")
        for tensor, part in enumerate(endpoint.parts):
            wanted = Region.of(tensor, part)
            held = [Region.of(tensor, sender.parts[tensor]) for sender in senders]
            for layers in _by_stage(held, wanted.layers):
                chosen = ((_holder(held, layers[0], head, receiver), head) for head in wanted.heads)
                for sender, run in groupby(chosen, key=lambda pair: pair[0]):
                    heads = [head for _, head in run]
                    region = Region(tensor, layers, range(heads[0], heads[-1] + 1))
                    assignments.append(Assignment(sender, receiver, region))
    return assignments


def split_at(
    assignments: Sequence[Assignment], ends: Sequence[int] | None
) -> tuple[list[Assignment], list[Assignment]]:
    """Splits assignments into the layers below `ends[tensor]`, and the rest.

    If `ends` is None, all layers are in the first list.
    """
    if ends is None:
        return list(assignments), []
    below, rest = list[Assignment](), list[Assignment]()
    for assignment in assignments:
        layers = assignment.region.layers
        count = max(ends[assignment.region.tensor] - layers.start, 0)
        for side, part in ((below, layers[:count]), (rest, layers[count:])):
            if part:
                side.append(assignment._replace(region=assignment.region._replace(layers=part)))
    return below, rest


def _by_stage(held: list[Region], layers: range) -> Iterator[range]:
    """Splits `layers` at the boundaries between the senders' pipeline stages."""
    ends = sorted({each.layers.stop for each in held if each.layers.stop in layers[1:]})
    return filter(None, map(range, [layers.start, *ends], [*ends, layers.stop]))


def _holder(held: list[Region], layer: int, head: int, turn: int) -> int:
    holders = [
        rank for rank, each in enumerate(held) if layer in each.layers and head in each.heads
    ]
    if not holders:
        raise ValueError(f"no rank holds head {head} of layer {layer}")
    return holders[turn % len(holders)]
