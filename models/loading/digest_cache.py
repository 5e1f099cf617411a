"""Remembers the digest of a set of files, so that only a model's first start reads them twice."""

import hashlib
import logging
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

# Of an entry and of how its digest is computed. Entries of another version are not seen.
FORMAT_VERSION = 1
# Smaller files are hashed again in a few hundredths of a second.
MIN_BYTES = 32 * 2**20
# A write within one tick of the file system's clock leaves the times as they were. The coarsest
# clocks tick every 2 s, so the digest of a younger file is not stored.
MIN_AGE_SECONDS = 2.0
_LOCK_SECONDS = 600

_log = logging.getLogger(__name__)


class DigestCache:
    """The entry for `files` as they are now. Make it before opening them.

    Its key has each file's inode, size and change time. No program can set a change time, so a
    file that is rewritten or replaced gets another key even if its modification time is restored.
    """

    def __init__(self, files: Sequence[Path]) -> None:
        self._files = files
        self._key = self._current_key()
        stats = [file.stat() for file in files]
        self._is_large = sum(stat.st_size for stat in stats) >= MIN_BYTES
        self._changed_at = max((stat.st_ctime for stat in stats), default=0)

    def get(self, compute: Callable[[], str]) -> str:
        """The stored SHA-256 digest, or else that from `compute`."""
        if not (self._is_large and self.is_current()):
            return compute()
        folder = Path(constants.HF_ASSETS_CACHE, "baton", f"weight-digests-v{FORMAT_VERSION}")
        entry = folder / self._key
        with ExitStack() as stack:
            # Of the workers and ranks that start together, one computes and the others wait.
            with suppress(OSError):  # a read-only cache, or a timeout
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(WeakFileLock(f"{entry}.lock", timeout=_LOCK_SECONDS))
            with suppress(OSError):
                if re.fullmatch(rb"[0-9a-f]{64}", stored := entry.read_bytes()):
                    return stored.decode()
            has_settled = time.time() - self._changed_at >= MIN_AGE_SECONDS
            digest = compute()
            if has_settled and self.is_current():
                try:
                    entry.write_text(digest)  # one that is cut short is not read
                except OSError as error:
                    _log.info("every start will hash the weights: %s", error)
            return digest

    def is_current(self) -> bool:
        """True if the files are as they were when this object was made."""
        with suppress(OSError):
            return self._current_key() == self._key
        return False

    def _current_key(self) -> str:
        stamps = []
        for path in map(os.path.realpath, self._files):
            stat = os.stat(path)
            stamps.append((path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        return hashlib.sha256(ascii(stamps).encode()).hexdigest()
