"""How GGUF models are named: a file, the parts of a split file, and `owner/repo:Q4_K_M`."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from baton.proto.errors import SetupError

FIRST_LINK = "model-00001-of-{:05}.gguf"  # in the folder that `folder.describe` makes

_PART = re.compile(r"-\d{5}-of-(?!00000)(\d{5})(?=\.gguf$)", re.IGNORECASE)
_ON_HUB = re.compile(
    r"(?:hf\.co/|huggingface\.co/)?(\w[\w.-]*/[\w.-]+)(?::(.+)|/(.+\.gguf))", re.IGNORECASE
)
# Repositories keep towers, calibration data and draft heads beside the model, under its tag.
_COMPANION = re.compile(r"mmproj|imatrix\.gguf|^(imatrix|mtp-|eagle3-|dflash-)", re.IGNORECASE)
_OLLAMAS_DEFAULT = re.compile(r"(hf\.co/[\w.-]+/[\w.-]+)(:latest)?")


def hub_reference(model: str) -> tuple[str, str] | None:
    """The repository, and the tag or file in it, if `model` names a GGUF model on a hub."""
    untagged = _OLLAMAS_DEFAULT.fullmatch(model)
    match = _ON_HUB.fullmatch(f"{untagged[1]}:Q4_K_M" if untagged else model)
    return (match[1], match[2] or match[3]) if match else None


def local_file(model: str) -> Path | None:
    """The file that `model` names: by its path, as FOLDER:TAG, or as a folder with nothing else."""
    if os.path.isfile(path := os.path.expanduser(model)):  # Ollama's have no suffix
        return Path(path).absolute()
    folder, _, tag = (path, "", "") if os.path.isdir(path) else path.rpartition(":")
    if not os.path.isdir(folder):
        if model.lower().endswith(".gguf") and not hub_reference(model):
            raise SetupError(f"there is no file {model}")
        return None
    root = Path(folder).absolute()
    if not tag and (any(root.glob("*.json")) or not any(root.glob("*.gguf"))):
        return None
    return root / choose_file(files_under(root), tag, folder)


def files_under(folder: Path) -> list[str]:
    found = (*folder.glob("*.gguf"), *folder.glob("*/*.gguf"))
    return [str(path.relative_to(folder)) for path in found]


def part_names(name: str) -> list[str]:
    """The names of all parts of a file, given that of any."""
    if not (match := _PART.search(name)):
        return [name]
    return [_PART.sub(f"-{at + 1:05}-of-{match[1]}", name) for at in range(int(match[1]))]


def linked_parts(folder: Path) -> list[Path]:
    """The GGUF files that are the weights of a checkpoint's folder, if it has any."""
    first = next(folder.glob(FIRST_LINK.replace("{:05}", "?????")), None)
    return [folder / name for name in part_names(first.name)] if first else []


def choose_file(names: Iterable[str], tag: str, where: str) -> str:
    """The first part of the one model among `names` that has `tag`, such as Q4_K_M."""
    models = sorted({part_names(name)[0] for name in names if name.lower().endswith(".gguf")})
    if tag.lower().endswith(".gguf"):
        found = [name for name in models if f"/{name}".endswith(f"/{part_names(tag)[0]}")]
    else:
        models = [name for name in models if not _COMPANION.search(PurePosixPath(name).name)]
        found = _tagged(models, tag) if tag else models
        # Some repositories have a model both whole and in parts.
        found = [name for name in found if not _PART.search(name) or _whole(name) not in found]
        if tag:  # M-Q4_K_M.gguf is meant, and not M-UD-Q4_K_M.gguf
            found = [name for name in found if "-UD-" not in name] or found
    if len(found) == 1:
        return found[0]
    if found:
        raise SetupError(f"name one of the models in {where} after a colon: {', '.join(found)}")
    raise SetupError(f"{where} has no GGUF model {tag}. It has {', '.join(models) or 'none'}")


def _tagged(models: list[str], tag: str) -> list[str]:
    """The models whose names end with `tag`, or else go on after it, as M-Q4_K_M-imat.gguf does."""
    for rest in (r"\.gguf$", "[-.]"):
        pattern = re.compile(rf"(^|[-._/]){re.escape(tag)}{rest}", re.IGNORECASE)
        if found := [name for name in models if pattern.search(_whole(name))]:
            break
    return found


def _whole(name: str) -> str:
    return _PART.sub("", name)
