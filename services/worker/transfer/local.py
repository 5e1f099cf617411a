"""This worker's end of every transfer."""

from collections.abc import Callable
from dataclasses import dataclass

from baton.engine.cache.manager import CacheManager
from baton.proto.disk import DiskCommand
from baton.proto.kv import Endpoint, StateLayout
from baton.proto.ranks import TransferCommand


@dataclass
class LocalKv:
    """The KV cache, and the ranks that hold its tensors.

    Each cache group travels as a transfer of its own. Its id is the job's id plus the group's
    index, so the id of a job that moves KV is a multiple of the number of groups.
    """

    cache: CacheManager
    endpoints: tuple[Endpoint, ...]  # by rank
    # Two workers can exchange KV only if both of these are equal.
    fingerprint: str  # it changes with the weights
    layout: tuple[StateLayout, ...]
    # On every rank, behind the steps launched so far.
    execute: Callable[[TransferCommand | DiskCommand], None]

    def job_of(self, transfer: int) -> int:
        """The id of the job that a cache group's transfer belongs to."""
        return transfer - transfer % len(self.cache.groups)
