"""Turns MODEL, a hub id, a folder or a GGUF file, into files on this host.

Every file is asked for by name, because many mirrors of the hub cannot list a repository.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.utils.tqdm import disable_progress_bars

from baton.models.loading.config_files import config_file
from baton.models.loading.gguf.names import hub_reference, local_file
from baton.models.loading.modelscope import ModelScopeSnapshot, uses_modelscope
from baton.models.loading.remote_code import fetch_code
from baton.proto.errors import SetupError

_MISTRAL_WEIGHTS = ("consolidated.safetensors.index.json", "consolidated.safetensors")
# The first of these that a checkpoint has is its weights, or lists their shards.
WEIGHT_FILES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
    *_MISTRAL_WEIGHTS,
)
# Mistral's own files, each fetched only if the usual one is absent. A repository may have both.
_MISTRAL_FILES = {"config.json": "params.json", "tokenizer.json": "tekken.json"}
# A model has the first of these, and a tokenizer on its own has one of the others.
_USUAL_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json", "tokenizer.model")
_MAIN_FILES = (*_USUAL_FILES, *_MISTRAL_FILES.values())
_SMALL_FILES = (
    *_USUAL_FILES,
    "generation_config.json",
    "hf_quant_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "qwen.tiktoken",
    "tiktoken.model",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user gave it
    folder: Path
    commit: str | None  # None for a folder

    @property
    def config_digest(self) -> str:
        """A digest of config.json, which is the same for every copy, wherever it lies."""
        try:
            return hashlib.sha256(config_file(self.folder).read_bytes()).hexdigest()[:16]
        except OSError as error:
            raise SetupError(f"cannot read config.json of {self.name}: {error.strerror}") from error


class Snapshot:
    """One commit of a hub repository, in the local cache. `folder` holds what was fetched.

    The first of `main_files` that the repository has resolves `revision`. All other files come
    from that commit, so a branch that moves during the download cannot mix two revisions.
    """

    def __init__(self, repo: str, revision: str | None, main_files: Sequence[str]) -> None:
        self._repo, self._revision = repo, revision
        # Set if the hub failed for a repository that is cached. Only the cache is used then.
        self._outage: Exception | None = None
        try:
            with disable_progress_bars():
                self.folder = self._resolve(main_files).parent
        except (OSError, errors.HFValidationError) as error:
            raise self._failure(error) from error
        self.commit = self.folder.name

    def fetch(self, name: str) -> Path | None:
        """The file `name`, or None if the repository (in an outage, the cache) lacks it."""
        try:
            cached = try_to_load_from_cache(self._repo, name, revision=self.commit)
            if cached is None and not self._outage:
                cached = hf_hub_download(self._repo, name, revision=self.commit)
        except (OSError, ValueError) as error:
            if _is_absent(error):
                return None
            # To go on without a chat template or a pooling config would give wrong answers.
            raise self._failure(error) from error
        return Path(cached) if isinstance(cached, str) else None

    def fetch_optional(self, names: Iterable[str]) -> None:
        """Fetches those of the small files `names` that exist, several at a time."""
        with disable_progress_bars(), ThreadPoolExecutor(8) as pool:
            list(pool.map(self.fetch, names))

    def fetch_first(self, names: Sequence[str]) -> Path:
        """The first of `names` that is cached, or else the first that the repository has."""
        # Mistral's layout may have another identity, so a host's cache must not decide for it.
        usual = (name for name in names if name not in _MISTRAL_WEIGHTS)
        cached = [name for name in usual if (self.folder / name).exists()]
        if file := next(filter(None, map(self.fetch, cached or names)), None):
            return file
        if self._outage:
            raise self._failure(self._outage)
        raise SetupError(f"{self._repo} lacks weights: it needs {' or '.join(names)}")

    def _resolve(self, main_files: Sequence[str]) -> Path:
        repo, revision = self._repo, self._revision
        for name in main_files:
            if isinstance(cached := try_to_load_from_cache(repo, name, revision=revision), str):
                # A download hides an outage behind the cache, and then retries each absent file.
                try:
                    url = hf_hub_url(repo, name, revision=revision)
                    get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
                except Exception as error:  # the HTTP client's own errors have no common base
                    self._outage = error
                    return Path(cached)
                break
        reason = ""
        for name in main_files:
            try:
                return Path(hf_hub_download(repo, name, revision=revision))
            except OSError as error:
                if not _is_absent(error):
                    raise
                # As for a token that may not read gated models.
                if isinstance(cause := error.__cause__, errors.HfHubHTTPError):
                    reason = reason or cause.server_message or ""
        raise SetupError(
            f"{self._wanted} is not a folder, and {constants.ENDPOINT} has no {main_files[0]} "
            "for it: check the spelling, or set HF_TOKEN if it is private. A GGUF model needs its "
            "type after a colon, such as :Q4_K_M" + (reason and f". The hub says: {reason}")
        )

    @property
    def _wanted(self) -> str:
        return f"{self._repo} at revision {self._revision}" if self._revision else self._repo

    def _failure(self, error: Exception) -> SetupError:
        repo = self._repo
        match error:
            case errors.HFValidationError():
                cause = f"{repo!r} is neither a folder nor a hub id of the form owner/name"
            case errors.GatedRepoError():
                cause = (
                    f"{repo} is gated: ask for access at {constants.ENDPOINT}/{repo}, "
                    "then set HF_TOKEN to a token of that account"
                )
            case errors.RepositoryNotFoundError():
                cause = (
                    f"{repo} is not a folder, and the hub has no such model: "
                    "check the spelling, or set HF_TOKEN if it is private"
                )
            case errors.RevisionNotFoundError():
                cause = f"{repo} has no revision {self._revision!r}"
            case _ if error is self._outage or isinstance(error, errors.LocalEntryNotFoundError):
                cause = (
                    f"{self._wanted} is not a folder and is not complete in "
                    f"{constants.HF_HUB_CACHE}, and "
                )
                if constants.HF_HUB_OFFLINE:
                    cause += "HF_HUB_OFFLINE forbids downloading it"
                else:
                    cause += f"the hub did not provide it: {error.__cause__ or error}"
            case _:
                cause = f"cannot download {repo}: {error}"
        return SetupError(cause)


def _is_absent(error: Exception) -> bool:
    """True if the hub answered that it has no such file. Mirrors send a bare 404, or a 403."""
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    if type(cause) is errors.HfHubHTTPError:  # its subclasses name other causes
        # A GET comes after a HEAD has found the file, so its 403 is a failed download.
        return cause.response.status_code in (403, 404) and cause.response.request.method == "HEAD"
    return isinstance(cause, errors.RemoteEntryNotFoundError)


def open_snapshot(
    repo: str, revision: str | None, main_files: Sequence[str]
) -> Snapshot | ModelScopeSnapshot:
    return (ModelScopeSnapshot if uses_modelscope() else Snapshot)(repo, revision, main_files)


def local_folder(source: str) -> Path | None:
    """The folder that `source` names, or None if it may be a hub id."""
    if os.path.isdir(path := os.path.expanduser(source)):
        return Path(path).resolve()
    if source.startswith(("/", ".", "~")):
        raise SetupError(f"there is no folder {source}")
    return None


def fetch_checkpoint(model: str, revision: str | None = None, *, weights: bool) -> Checkpoint:
    """Find `model`, downloading what the cache lacks: config and tokenizer, and maybe weights."""
    if gguf := _fetch_gguf(model, revision, weights):
        return gguf
    if folder := local_folder(model):
        return Checkpoint(model, folder, None)
    snapshot = open_snapshot(model, revision, _MAIN_FILES)
    snapshot.fetch_optional(_SMALL_FILES)
    snapshot.fetch_optional(
        own for usual, own in _MISTRAL_FILES.items() if not (snapshot.folder / usual).exists()
    )
    with disable_progress_bars():
        fetch_code(snapshot.folder, snapshot.fetch)
    modules = [(kind, path) for kind, path in list_modules(snapshot.folder) if path]
    snapshot.fetch_optional(f"{path}/config.json" for _, path in modules)
    if weights:
        for prefix in ("", *(f"{path}/" for kind, path in modules if kind == "Dense")):
            file = snapshot.fetch_first([prefix + name for name in WEIGHT_FILES])
            for shard in shard_names(file):
                snapshot.fetch_first([prefix + shard])
    return Checkpoint(model, snapshot.folder, snapshot.commit)


def _fetch_gguf(model: str, revision: str | None, weights: bool) -> Checkpoint | None:
    file = local_file(model)
    reference = None if os.path.exists(model) else hub_reference(model)
    if not (file or reference):
        return None
    from baton.models.loading.gguf import fetch  # late, since its imports take a while

    if reference and not file:
        return Checkpoint(model, *fetch.open_on_hub(*reference, revision, weights))
    assert file
    return Checkpoint(model, fetch.open_local(file), None)


def list_modules(folder: Path) -> list[tuple[str, str]]:
    """The class and the subfolder of each sentence-transformers module in `modules.json`."""
    if not (file := folder / "modules.json").exists():
        return []
    modules = []
    try:
        for module in json.loads(file.read_bytes()):
            kind, path = module["type"], Path(module["path"])
            if path.is_absolute() or ".." in path.parts:
                raise ValueError(f"{path} is outside the checkpoint")
            if kind.startswith("sentence_transformers."):  # its packages differ between versions
                kind = kind.rpartition(".")[2]
            modules.append((kind, "/".join(path.parts)))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"cannot read {file}: {error!r}") from error
    return modules


def shard_names(file: Path) -> list[str]:
    """The files that hold the tensors, given one of `WEIGHT_FILES`."""
    if file.suffix != ".json":
        return [file.name]
    try:
        return sorted(set(json.loads(file.read_bytes())["weight_map"].values()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"cannot read the weight_map of {file}: {error}") from error
