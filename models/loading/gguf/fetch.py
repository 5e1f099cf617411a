"""Finds a GGUF model on this host or on a hub. Without its weights, only its header is fetched."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    model_info,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from baton.models.loading.gguf.folder import cache_entry, describe, link_parts
from baton.models.loading.gguf.header import File, LocalFile
from baton.models.loading.gguf.names import choose_file, files_under, part_names
from baton.models.loading.modelscope import VARIABLE, ModelScopeSnapshot, uses_modelscope
from baton.proto.errors import SetupError


def open_local(file: Path) -> Path:
    """The folder that presents `file`, which may be any part of a split one."""
    parts = [file.with_name(name).resolve() for name in part_names(file.name)]
    try:
        stats = [(str(part), part.stat()) for part in parts]
    except OSError as error:
        raise SetupError(f"cannot read {error.filename}: {error.strerror}") from error
    stamps = [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]
    folder = describe(stamps, lambda: [LocalFile(part) for part in parts])
    link_parts(folder, parts)
    return folder


def open_on_hub(repo: str, tag: str, revision: str | None, weights: bool) -> tuple[Path, str]:
    """The folder that presents the model, and its commit. `tag` may be a file's name."""
    if uses_modelscope():
        if not tag.endswith(".gguf"):
            raise SetupError(f"with {VARIABLE}, name the file: {repo}:FILE.gguf")
        snapshot = ModelScopeSnapshot(repo, revision, part_names(tag)[:1])
        parts = [snapshot.fetch_first([name]) for name in part_names(tag)]
        return open_local(parts[0]), snapshot.commit
    commit, first = _resolve(repo, tag, revision)
    names = part_names(first)
    # The cache is named too, because the folder will have links into it.
    identity = (os.path.abspath(constants.HF_HUB_CACHE), repo, commit, first)
    folder = describe(identity, lambda: [_open_part(repo, commit, name) for name in names])
    if weights:
        link_parts(folder, [_download(repo, commit, name) for name in names])
    return folder, commit


def _resolve(repo: str, tag: str, revision: str | None) -> tuple[str, str]:
    """The commit, and the name of the first part. In an outage, what they were the last time."""
    try:
        with _explained(repo):
            commit, names = _list(repo, tag, revision)
    except SetupError:
        with suppress(OSError, ValueError):
            commit, first = json.loads(cache_entry(repo, tag, revision).read_bytes())
            return commit, first
        with suppress(OSError, ValueError, SetupError):  # as `hf download` leaves it
            # No file is asked for, or the client would want every type that the repository has.
            cached = Path(
                snapshot_download(
                    repo, revision=revision, local_files_only=True, ignore_patterns="*"
                )
            )
            return cached.name, choose_file(files_under(cached), tag, repo)
        raise
    first = choose_file(names, tag, repo)
    with suppress(OSError):
        for asked in {revision, commit}:  # the launcher gives its services the commit
            (entry := cache_entry(repo, tag, asked)).parent.mkdir(parents=True, exist_ok=True)
            (draft := entry.with_suffix(f".{os.getpid()}")).write_text(json.dumps([commit, first]))
            draft.replace(entry)
    return commit, first


def _list(repo: str, tag: str, revision: str | None) -> tuple[str, Sequence[str]]:
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    if tag.endswith(".gguf"):  # many mirrors cannot list a repository
        url = hf_hub_url(repo, tag, revision=revision)
        return str(get_hf_file_metadata(url, timeout=timeout).commit_hash), [tag]
    info = model_info(repo, revision=revision, timeout=timeout)
    return str(info.sha), [each.rfilename for each in info.siblings or ()]


def _cached(repo: str, commit: str, name: str) -> Path | None:
    path = try_to_load_from_cache(repo, name, revision=commit)
    return Path(path).absolute() if isinstance(path, str) else None  # HF_HOME may be relative


def _open_part(repo: str, commit: str, name: str) -> File:
    path = _cached(repo, commit, name)
    return LocalFile(path) if path else _HubFile(repo, commit, name)


def _download(repo: str, commit: str, name: str) -> Path:
    with _explained(f"{repo}/{name}"):
        return _cached(repo, commit, name) or Path(hf_hub_download(repo, name, revision=commit))


class _HubFile:
    def __init__(self, repo: str, commit: str, name: str) -> None:
        self.name, self._url = f"{repo}/{name}", hf_hub_url(repo, name, revision=commit)
        with _explained(self.name):
            metadata = get_hf_file_metadata(self._url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        self.size = metadata.size or 0

    def read(self, offset: int, count: int) -> bytearray:
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}"}
        timeout, data = constants.HF_HUB_DOWNLOAD_TIMEOUT, bytearray()
        request = get_session().stream(
            "GET", self._url, headers=headers, follow_redirects=True, timeout=timeout
        )
        with _explained(self.name), request as response:
            hf_raise_for_status(response)
            unwanted = 0 if response.status_code == 206 else offset  # a mirror may send it all
            for chunk in response.iter_bytes():
                data += chunk[unwanted:]
                unwanted = max(unwanted - len(chunk), 0)
                if len(data) >= count:
                    return data[:count]
        raise SetupError(f"cannot download {self.name}: the hub sent too little of it")


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise SetupError(f"{name} is gated: ask for access, then set HF_TOKEN") from error
    except Exception as error:  # the HTTP client's own errors have no common base
        raise SetupError(
            f"{name} is not on this host, and {constants.ENDPOINT} did not provide it. Check the "
            "spelling, and set HF_TOKEN if it is private. A mirror that cannot list files needs "
            f"the file's name after the colon. ({error})"
        ) from error
