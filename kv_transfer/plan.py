"""Which rank sends which heads to which. Pure: both sides' head ranges decide it."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from baton.proto.kv import Endpoint


class Share(NamedTuple):
    sender: int
    receiver: int
    group: int
    heads: range


def plan_shares(senders: Sequence[Endpoint], receivers: Sequence[Endpoint]) -> list[Share]:
    """Every head of every receiver gets one sender. Raises ValueError if one cannot.

    Where several ranks hold a head, they take turns among the receivers.
    """
    shares = []
    for receiver, endpoint in enumerate(receivers):
        if len(endpoint.heads) != len(senders[0].heads):
            raise ValueError("the two sides have different cache groups")
        for group, wanted in enumerate(endpoint.heads):
            held = [range(*sender.heads[group]) for sender in senders]
            chosen = ((_holder(held, head, receiver), head) for head in range(*wanted))
            for sender, run in groupby(chosen, key=lambda pair: pair[0]):
                heads = [head for _, head in run]
                shares.append(Share(sender, receiver, group, range(heads[0], heads[-1] + 1)))
    return shares


def _holder(held: list[range], head: int, turn: int) -> int:
    holders = [rank for rank, heads in enumerate(held) if head in heads]
    if not holders:
        raise ValueError(f"no rank holds head {head}")
    return holders[turn % len(holders)]
