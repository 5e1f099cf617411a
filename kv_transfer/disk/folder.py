"""Keeps track of the disk tier's folder, which other workers use too, and bounds its size.

The files are the only shared state, so there is no lock, and any file may be deleted at any time. A
worker finds others' entries by scanning the subfolders that have changed. A file's time of
modification is that of its last use, and the oldest is evicted first.
"""

import contextlib
import heapq
import logging
import os
import stat
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from queue import Empty, SimpleQueue

from baton.kv_transfer.disk import files
from baton.kv_transfer.disk.files import BadEntryError, EntryFile
from baton.proto.disk import Entry
from baton.proto.errors import SetupError

SCAN_SECONDS = 1.0
_ABANDONED_SECONDS = 60  # an unfinished file this old has lost its writer
_SETTLED_SECONDS = 2  # within this time, a subfolder could change again and keep its timestamp
_MOST_QUEUED_TASKS = 1000
_SUBFOLDERS = [f"{number:02x}" for number in range(256)]

_log = logging.getLogger(__name__)


class Catalog:
    """The entries of one identity. The folder's thread changes it, and any may look one up."""

    def __init__(self, identity: bytes, num_groups: int) -> None:
        self.identity, self.prefix = identity, files.name_prefix(identity)
        self.by_hash: list[dict[bytes, Entry]] = [{} for _ in range(num_groups)]  # by cache group
        self.by_name: dict[str, Entry] = {}
        self._listed: Counter[bytes] = Counter()
        self._changes: dict[bytes, bool] = {}

    def add(self, name: str, entry: Entry) -> None:
        if entry.identity == self.identity and name not in self.by_name:
            self.by_name[name] = entry
            self.by_hash[entry.group].update(dict.fromkeys(entry.own_hashes, entry))
            if entry.group == 0:
                self._listed.update(hashes := entry.listed_hashes)
                self._changes |= dict.fromkeys(hashes, True)

    def remove(self, name: str) -> None:
        if (entry := self.by_name.pop(name, None)) is None:
            return
        by_hash = self.by_hash[entry.group]
        for digest in entry.own_hashes:
            if by_hash.get(digest) is entry:
                del by_hash[digest]
        for digest in entry.listed_hashes if entry.group == 0 else ():
            if (count := self._listed.pop(digest)) > 1:
                self._listed[digest] = count - 1
            else:
                self._changes[digest] = False

    def take_changes(self) -> dict[bytes, bool]:
        """Whether each changed hash of the first group is now on disk, for the fleet's index."""
        changes, self._changes = self._changes, {}
        return changes


class Folder:
    """The disk tier's folder, which it keeps within `limit` bytes.

    The methods return at once. From the first `open` on, a thread does the work, in order.
    """

    def __init__(self, path: str, limit: int) -> None:
        self.root, self.limit = files.root_in(path), limit
        # That thread gives it the changes for the index.
        self.publish: Callable[[dict[bytes, bool]], None] = lambda changes: None
        self.size = 0  # of all entries, whatever their identity
        try:
            self._make_folders()
        except OSError as error:
            raise SetupError(f"cannot use --disk-cache-dir {path}: {error}") from error
        self._catalog = Catalog(b"", 0)
        self._sizes: dict[Path, dict[str, int]] = defaultdict(dict)  # by subfolder and name
        self._by_age: list[tuple[int, str]] = []  # a heap; a file may have gone, or been used since
        self._scanned: dict[str, int] = {}  # each subfolder's timestamp at its last scan
        self._tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._is_closed = False

    def open(self, catalog: Catalog, *, empty: bool = False) -> threading.Event:
        """Fills `catalog` from now on, in place of the last. `empty` first deletes its entries.

        The event is set when it has all that the folder holds.
        """

        def work() -> None:
            for name in list(self._catalog.by_name):
                self._catalog.remove(name)
            self._report()
            self._catalog, self._scanned = catalog, {}
            self._scan(deleting=empty)

        self._tasks.put(work)
        self._tasks.put((is_read := threading.Event()).set)
        if not self._thread.ident:
            self._thread.start()
        return is_read

    def finish(self, number: int, entry: Entry | None, used: int, then: Callable[[], None]) -> None:
        """Makes an unfinished file the file of `entry`, or with None deletes it."""

        def work() -> None:
            unfinished = files.unfinished_path(self.root, number)
            if entry is None:
                unfinished.unlink(missing_ok=True)
                self._make_folders()  # in case the failure was that somebody had deleted them
                return
            file = EntryFile(entry)
            path = files.path_of(self.root, file.name)
            path.parent.mkdir(mode=0o700, exist_ok=True)
            unfinished.replace(path)
            os.utime(path, ns=(stamp := used - entry.start, stamp))
            self._note(file.name, file.size, stamp)
            self._catalog.add(file.name, entry)
            self._evict(self.limit)

        self._tasks.put(work)
        self._tasks.put(then)

    def touch(self, entries: Iterable[Entry], used: int) -> None:
        """Notes a use, at a time in ns. Later tokens count as older, so that they go first."""

        def work() -> None:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    path = files.path_of(self.root, EntryFile(entry).name)
                    os.utime(path, ns=(used - entry.start,) * 2)

        if self._tasks.qsize() < _MOST_QUEUED_TASKS:
            self._tasks.put(work)

    def delete(self, entry: Entry) -> None:
        self._tasks.put(lambda: self._delete(EntryFile(entry).name))

    def shrink(self) -> None:
        """Makes room on a disk that is full before the folder has reached its limit."""
        self._tasks.put(lambda: self._evict(self.size * 9 // 10))

    def close(self) -> None:
        """Ends the thread within a scan's time. What it has not done is left."""
        self._is_closed = True

    def _make_folders(self) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = self.root.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise OSError(f"{self.root} is not a folder of this user's")
        if status.st_mode & 0o077:
            raise OSError(f"other users have access to {self.root}: run chmod 700 on it")
        (self.root / files.UNFINISHED).mkdir(mode=0o700, exist_ok=True)

    def _run(self) -> None:
        next_scan, last_error = time.monotonic() + SCAN_SECONDS, None
        while not self._is_closed:
            try:
                if (wait := next_scan - time.monotonic()) > 0:
                    self._tasks.get(timeout=wait)()
                else:
                    try:
                        self._scan()
                    finally:
                        next_scan = time.monotonic() + SCAN_SECONDS
            except Empty:
                continue
            except OSError as error:
                if error.errno != last_error:
                    _log.warning("the disk cache's folder fails: %s", error)
                last_error = error.errno
            self._report()

    def _report(self) -> None:
        if changes := self._catalog.take_changes():
            self.publish(changes)

    def _scan(self, deleting: bool = False) -> None:
        for subfolder in _SUBFOLDERS:
            try:
                changed = os.stat(f"{self.root}/{subfolder}").st_mtime_ns
            except FileNotFoundError:
                changed = 0
            if changed != self._scanned.get(subfolder):
                is_settled = time.time() - changed / 1e9 > _SETTLED_SECONDS
                self._scan_subfolder(self.root / subfolder, deleting)
                self._scanned[subfolder] = changed if is_settled else -1
                self._report()
        for name in _names_in(unfinished := self.root / files.UNFINISHED):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - (unfinished / name).lstat().st_mtime > _ABANDONED_SECONDS:
                    (unfinished / name).unlink()
        self._evict(self.limit)

    def _scan_subfolder(self, path: Path, deleting: bool) -> None:
        catalog, known, names = self._catalog, self._sizes[path], set(_names_in(path))
        for name in known.keys() - names:
            self._forget(name)
        for name in names.difference(catalog.by_name):
            is_ours = name.startswith(catalog.prefix)
            if name in known and not is_ours:
                continue
            if not files.NAME.fullmatch(name) or files.path_of(self.root, name).parent != path:
                continue
            with contextlib.suppress(OSError):  # it has gone, or cannot be read just now
                if is_ours and deleting:
                    self._delete(name)
                    continue
                status = (path / name).lstat()
                self._note(name, status.st_size, status.st_mtime_ns)
                try:
                    if is_ours:
                        catalog.add(name, EntryFile.at(path / name).entry)
                except BadEntryError as error:
                    _log.warning("deleting %s from the disk cache: %s", name, error)
                    self._delete(name)

    def _note(self, name: str, size: int, used: int) -> None:
        known = self._sizes[files.path_of(self.root, name).parent]
        if name not in known:
            known[name] = size
            self.size += size
            heapq.heappush(self._by_age, (used, name))

    def _forget(self, name: str) -> None:
        self.size -= self._sizes[files.path_of(self.root, name).parent].pop(name, 0)
        self._catalog.remove(name)

    def _delete(self, name: str) -> None:
        self._forget(name)
        files.path_of(self.root, name).unlink(missing_ok=True)

    def _evict(self, limit: int) -> None:
        """Deletes the least recently used files until the folder fits `limit`.

        It also pops files that have gone off the heap, which would otherwise grow without end.
        """
        heap = self._by_age
        while heap:
            path = files.path_of(self.root, name := heap[0][1])
            is_known = name in self._sizes[path.parent]
            if is_known and self.size <= limit:
                return
            noted, _ = heapq.heappop(heap)
            try:
                used = path.lstat().st_mtime_ns if is_known else None
            except FileNotFoundError:
                used = noted
            if used == noted:
                self._delete(name)
            elif used is not None:
                heapq.heappush(heap, (used, name))


def _names_in(path: Path) -> list[str]:
    try:
        return os.listdir(path)
    except FileNotFoundError:
        return []
