"""One rank's KV blocks in host memory, and the copies between them and the device's."""

from contextlib import nullcontext
from itertools import groupby

import psutil
import torch

from baton.engine.rank import Rank
from baton.proto.errors import SetupError
from baton.proto.steps import Moves


class HostCache:
    def __init__(self, rank: Rank, blocks: int) -> None:
        self.blocks, self._rank = blocks, rank
        if blocks * rank.cache.block_bytes > psutil.virtual_memory().available:
            raise SetupError("--host-cache-gb is more than the memory that is available")
        shapes = [
            (group.shape(blocks, rank.block_size), group.dtype) for group in rank.cache.groups
        ]
        self._tensors = [torch.empty(shape, dtype=dtype) for shape, dtype in shapes]
        self._stream = None
        if rank.device.type == "cuda" and blocks:
            self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            # Kernels then reach it directly. torch's own pinning rounds sizes up to a power of two.
            for tensor in self._tensors:
                runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
                if int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)):
                    raise SetupError("--host-cache-gb is more memory than can be pinned")
        if blocks:
            self.move(Moves([(True, 0, 0), (False, 0, 0)]))  # compiles the copies

    @torch.inference_mode()
    def move(self, moves: Moves) -> None:
        """No step in flight uses these blocks, so the copies run beside it. Later steps wait."""
        rank = self._rank
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for to_host, run in groupby(moves.copies, key=lambda copy: copy[0]):
                # A small tier may fill one place twice in a run, and the later copy must win.
                sources = {target: source for _, source, target in run}
                source_slots, target_slots = rank.slots(sources.values()), rank.slots(sources)
                for pair in zip(rank.cache.tensors, self._tensors, strict=True):
                    source, target = pair if to_host else pair[::-1]
                    rank.kernels.copy_slots(source, source_slots, target, target_slots)
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)

    def wait(self) -> None:
        """Until the moves so far are done, and others may write the blocks that they emptied."""
        if self._stream:
            self._stream.synchronize()
