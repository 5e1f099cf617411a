"""Logits processors by which a test decides when a real worker is slow, dies or ships zeros."""

import contextlib
import os
import time
from pathlib import Path

CRAWL_SECONDS = 0.1


def install(folder):
    """For processes that have `folder` on their path."""
    (metadata := Path(folder, "faults-0.dist-info")).mkdir()
    (metadata / "METADATA").write_text("Name: faults\nVersion: 0\n")
    points = [f"{name} = {__name__}:{name}" for name in ("crawl", "crash", "ship_zeros")]
    (metadata / "entry_points.txt").write_text("\n".join(["[baton.logits_processors]", *points]))


def crawl(logits, prompt, output, mark):
    """Changes no token. It slows the first worker to decode, whose pid it leaves as a link."""
    if output:
        with contextlib.suppress(FileExistsError):
            os.symlink(str(os.getpid()), mark)
        if int(os.readlink(mark)) == os.getpid():
            time.sleep(CRAWL_SECONDS)
    return logits


def crash(logits, prompt, output):
    os._exit(1)


def ship_zeros(logits, prompt, output, tensor):
    """From now on, this worker sends zeros over `zmq` for one of its cache's tensors."""
    from baton.kv_transfer.pool import Pool

    pack = getattr(Pool.pack, "original", Pool.pack)

    def pack_zeros(pool, region, slots, packed):
        pack(pool, region, slots, packed)
        if region.tensor == tensor:
            packed.zero_()

    pack_zeros.original, Pool.pack = pack, pack_zeros
    return logits
