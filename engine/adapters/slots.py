"""Which adapter is in which slot on the device, and which sequences wait for a slot. No tensors.

Only running sequences keep an adapter in its slot. A sequence that waits for another worker keeps
none, or two workers could each hold the slots that the other's prompts need.
"""

from collections import deque
from collections.abc import Collection, Iterable, Iterator

from baton.engine.scheduling.sequence import Sequence
from baton.proto.adapters import Install


class AdapterSlots:
    def __init__(self, count: int) -> None:
        # By slot, from 1 on: its adapter's digest. The least recently taken comes first.
        self._digests: dict[int, str | None] = dict.fromkeys(range(1, count + 1))
        self._installs: list[Install] = []

    def startable(
        self, waiting: deque[Sequence], running: Collection[Sequence]
    ) -> Iterator[Sequence]:
        """Yields the first waiting sequence that can have a slot, until there is none.

        The caller removes each from `waiting`, and calls `assign` if it runs. So that no sequence
        waits for ever, each adapter that finds no slot closes one to later sequences: the slot that
        will come free first.
        """
        closed: dict[str, int] = {}  # by the adapter that it is for
        passed = 0
        while passed < len(waiting):
            seq = waiting[passed]
            if seq.params.adapter is None:
                yield seq
                continue
            if (digest := seq.params.adapter.digest) not in closed and len(closed) < len(
                self._digests
            ):
                seq.adapter_slot, is_taken = self._choose(digest, running, closed.values())
                if not is_taken:
                    yield seq
                    continue
                closed[digest] = seq.adapter_slot
            passed += 1

    def assign(self, seq: Sequence) -> None:
        if seq.params.adapter is not None:
            assert seq.adapter is not None
            if self._digests.pop(seq.adapter_slot) != seq.adapter.digest:
                self._installs.append(Install(seq.adapter_slot, seq.adapter.factors))
            self._digests[seq.adapter_slot] = seq.adapter.digest

    def clear(self) -> None:
        """Has every adapter copied in again. No sequence may be running."""
        self._digests = dict.fromkeys(self._digests)

    def take_installs(self) -> list[Install]:
        """The adapters to copy into slots. They must reach the ranks with the next step."""
        installs, self._installs = self._installs, []
        return installs

    def _choose(
        self, digest: str, running: Iterable[Sequence], closed: Collection[int]
    ) -> tuple[int, bool]:
        """The best slot for an adapter, and True if another adapter is still using it."""
        slots = [slot for slot in self._digests if slot not in closed]
        for slot in slots:
            if self._digests[slot] == digest:
                return slot, False
        left: dict[int, int] = {}  # the most tokens still to draw in each slot
        for seq in running:
            left[seq.adapter_slot] = max(left.get(seq.adapter_slot, 0), seq.limit - len(seq.tokens))
        slot = min(slots, key=lambda slot: left.get(slot, -1))
        return slot, slot in left
