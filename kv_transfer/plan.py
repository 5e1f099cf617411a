"""Which rank sends which layers and heads to which. Pure: what each holds decides it."""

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


class Share(NamedTuple):
    sender: int
    receiver: int
    region: Region


def plan_shares(senders: Sequence[Endpoint], receivers: Sequence[Endpoint]) -> list[Share]:
    """Every head of every layer of every receiver gets one sender. Raises ValueError if one cannot.

    Where several ranks hold a head, they take turns among the receivers.
    """
    shares = []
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
                    shares.append(Share(sender, receiver, region))
    return shares


def split_at(
    shares: Sequence[Share], ends: Sequence[int] | None
) -> tuple[list[Share], list[Share]]:
    """Each tensor's layers below its end, and the rest. With None, there is no rest."""
    if ends is None:
        return list(shares), []
    below, rest = list[Share](), list[Share]()
    for share in shares:
        layers = share.region.layers
        count = max(ends[share.region.tensor] - layers.start, 0)
        for side, part in ((below, layers[:count]), (rest, layers[count:])):
            if part:
                side.append(share._replace(region=share.region._replace(layers=part)))
    return below, rest


def _by_stage(held: list[Region], layers: range) -> Iterator[range]:
    """Cuts `layers` wherever those of a sender end."""
    ends = sorted({each.layers.stop for each in held if each.layers.stop in layers[1:]})
    return filter(None, map(range, [layers.start, *ends], [*ends, layers.stop]))


def _holder(held: list[Region], layer: int, head: int, turn: int) -> int:
    holders = [
        rank for rank, each in enumerate(held) if layer in each.layers and head in each.heads
    ]
    if not holders:
        raise ValueError(f"no rank holds head {head} of layer {layer}")
    return holders[turn % len(holders)]
