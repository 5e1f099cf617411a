"""Logits processors by which a test decides when a real worker is slow, or dies."""

import contextlib
import os
import time
from pathlib import Path

CRAWL_SECONDS = 0.1


def install(folder):
    """For processes that have `folder` on their path."""
    (metadata := Path(folder, "faults-0.dist-info")).mkdir()
    (metadata / "METADATA").write_text("Name: faults\nVersion: 0\n")
    points = [f"{name} = {__name__}:{name}" for name in ("crawl", "crash")]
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
