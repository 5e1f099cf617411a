"""The blocks that one sequence holds."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class BlockTable:
    """The blocks that one sequence holds in each cache group. It is false while it holds none.

    Only `CacheManager` and its groups change it.
    """

    # By group: an entry for each `block_size` tokens. 0 stands for a block that is not needed.
    groups: list[list[int]] = field(default_factory=list)
    length: int = 0  # of each of those lists
    epoch: int = 0  # the cache's, when the table got its first blocks
    num_published: int = 0  # entries before this have been offered for reuse
    num_mapped: int = 0  # entries before this are in the row on the device
    freed_at: int = 0  # what only tokens before this position needed has been released
    received_to: int = 0  # the end of the transfer that filled it, if one did
    # By group, if that transfer left tokens out: the first entry that it filled from the start.
    whole_from: dict[int, int] = field(default_factory=dict)
    chunk_ends: tuple[int, ...] = ()  # positions at which a chunk of the prompt must end, in order

    # Blocks of the recurrent group.
    state: int = 0  # the running state
    reply_snapshot: int = 0  # overwritten whenever the reply completes a block
    reply_from: int = 0  # the first position at which that can happen

    def __bool__(self) -> bool:
        return self.length > 0
