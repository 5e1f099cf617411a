"""One rank's blocks in host memory, and the copies between them and the device's."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import groupby

import psutil
import torch

from baton.engine.execution.rank import Rank
from baton.proto.errors import SetupError
from baton.proto.steps import Move, Moves


class HostCache:
    def __init__(self, rank: Rank, num_slabs: int) -> None:
        self.num_slabs, self._rank = num_slabs, rank
        layout = replace(rank.cache.layout, num_slabs=num_slabs)
        if num_slabs * layout.slab_bytes > psutil.virtual_memory().available:
            raise SetupError("--host-cache-gb is more than the memory that is available")
        buffers = [torch.empty(size, dtype=torch.uint8) for size in layout.buffer_bytes]
        self.tensors = layout.views(buffers)
        self._stream = None
        if rank.device.type == "cuda" and num_slabs:
            self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            # Kernels then reach it directly. torch's own pinning rounds sizes up to a power of two.
            for buffer in buffers:
                runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
                if int(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)):
                    raise SetupError("--host-cache-gb is more memory than can be pinned")
        for group in range(len(layout.blocks_per_slab)) if num_slabs else ():
            self.move(Moves([Move(True, group, 0, 0), Move(False, group, 0, 0)]))  # compiles

    @torch.inference_mode()
    def move(self, moves: Moves) -> None:
        """Enqueues copies of blocks between the device and host memory.

        No step in flight uses these blocks, so the copies run beside it. Later steps wait.
        """
        rank = self._rank
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for (to_host, group), run in groupby(moves.copies, key=lambda move: move[:2]):
                # A small tier may fill one place twice in a run, and the later copy must win.
                sources = {move.target: move.source for move in run}
                slots = rank.slots(group, sources.values()), rank.slots(group, sources)
                sides = rank.cache.tensors, self.tensors
                rank.copy_slots(group, *slots, *(sides if to_host else sides[::-1]))
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)

    def wait(self) -> None:
        """Blocks until the moves so far are done, so that others may write the emptied blocks."""
        if self._stream:
            self._stream.synchronize()
