"""Downloads from ModelScope in place of Hugging Face's hub, into ModelScope's own cache."""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from huggingface_hub import constants

from baton.proto.errors import SetupError

VARIABLE = "VLLM_USE_MODELSCOPE"


def uses_modelscope() -> bool:
    return os.environ.get(VARIABLE, "").strip().lower() in ("true", "1")


class ModelScopeSnapshot:
    """A branch or tag of a repository, with the interface of `hub.Snapshot`.

    All files are held to the checksums of one listing, so a branch that moves during the download
    cannot mix two revisions.
    """

    def __init__(self, repo: str, revision: str | None, main_files: Sequence[str]) -> None:
        try:
            import modelscope_hub as hub
        except ImportError as error:
            raise SetupError(f"{VARIABLE} needs `pip install baton-serve[modelscope]`") from error
        self._hub, self._api = hub, hub.HubApi()
        self._repo, self._revision = repo, revision or "master"
        self.commit = self._revision  # ModelScope's client cannot resolve a branch to a commit
        self._listing: dict[str, hub.FileInfo] | None = None  # None if only the cache is used
        self._outage = "HF_HUB_OFFLINE forbids downloading it"
        try:
            if not constants.HF_HUB_OFFLINE:
                files = self._api.list_repo_files(repo, "model", revision=self._revision)
                self._listing = {file.path: file for file in files if _is_inside(file.path)}
        except (hub.NetworkError, hub.ServerError) as error:
            self._outage = f"ModelScope did not provide it: {error}"
        except (hub.HubError, ValueError) as error:
            raise SetupError(
                f"{repo} is not a folder, and ModelScope does not give it at revision "
                f"{self._revision}: check the spelling, or set MODELSCOPE_API_TOKEN. {error}"
            ) from error
        self.folder = self.fetch_first(main_files).parent

    def fetch(self, name: str) -> Path | None:
        """The file `name`, or None if the repository (in an outage, the cache) lacks it."""
        repo, revision, cached = self._repo, self._revision, None
        with contextlib.suppress(self._hub.CacheNotFound):
            cached = self._api.download_file(
                repo, "model", name, revision=revision, local_files_only=True
            )
        if self._listing is None:
            return cached
        if (file := self._listing.get(name)) is None:
            return None
        if cached and _receipt(cached, file.sha256).exists():
            return cached
        try:
            # This reads a cached copy whole, to check it. The receipt spares later starts that.
            path: Path = self._api.download_file(
                repo, "model", name, revision=revision, expected_sha256=file.sha256
            )
        except (self._hub.HubError, OSError) as error:
            raise SetupError(
                f"cannot download {name} of {repo} from ModelScope: {error}"
            ) from error
        with contextlib.suppress(OSError):  # a read-only cache
            (receipt := _receipt(path, file.sha256)).parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()
        return path

    def fetch_optional(self, names: Iterable[str]) -> None:
        for name in names:
            self.fetch(name)

    def fetch_first(self, names: Sequence[str]) -> Path:
        if file := next(filter(None, map(self.fetch, names)), None):
            return file
        if self._listing is None:
            raise SetupError(f"{names[0]} of {self._repo} is not cached, and {self._outage}")
        raise SetupError(f"{self._repo} on ModelScope needs {' or '.join(names)}")


def _is_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _receipt(path: Path, checksum: str | None) -> Path:
    """An empty file, which exists once `path`, as it is now, has been found to have `checksum`."""
    stat = path.stat()
    facts = ascii((str(path), stat.st_ino, stat.st_size, stat.st_ctime_ns, checksum))
    name = hashlib.sha256(facts.encode()).hexdigest()
    return Path(constants.HF_ASSETS_CACHE, "baton", "modelscope-receipts-v1", name)
