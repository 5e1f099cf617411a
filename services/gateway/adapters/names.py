"""The rules for a LoRA adapter's name, and the parser of --lora-modules."""

import os
from collections.abc import Collection
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from baton.models.lora.files import resolve_adapter
from baton.proto.errors import SetupError
from baton.proto.sampling import Adapter
from baton.services.common.settings import split_list

# Names that mean the base model. huggingface_hub's client sends "dummy" when it has only a URL.
UNNAMED = ("", "dummy")

_PRINTABLE = r"^[^\x00-\x1f\x7f]*$(?!\n)"
Name = Annotated[str, Meta(min_length=1, max_length=200, pattern=_PRINTABLE)]
Source = Annotated[str, Meta(min_length=1, max_length=1024, pattern=_PRINTABLE)]


class _Module(Struct):
    name: Name
    path: Source
    revision: Name | None = None


def named_adapters(flag: str | None, model_names: Collection[str] = ()) -> dict[str, Adapter]:
    """The adapters that --lora-modules lists, by name. Resolving them may download them."""
    adapters: dict[str, Adapter] = {}
    try:
        for module in _modules((flag or "").strip()):
            if module.name in (*adapters, *model_names, *UNNAMED):
                raise SetupError(f"the name {module.name!r} is taken")
            adapters[module.name] = resolve_adapter(module.path, module.revision)
    except (SetupError, msgspec.DecodeError) as error:
        raise SetupError(f"--lora-modules: {error}") from error
    return adapters


def _modules(flag: str) -> list[_Module]:
    if flag.startswith(("{", "[")):  # vLLM's JSON form
        return msgspec.json.decode(flag if flag[0] == "[" else f"[{flag}]", type=list[_Module])
    return list(map(_module, split_list(flag)))


def _module(item: str) -> _Module:
    name, _, path = map(str.strip, item.partition("="))
    if not (name and path):
        raise SetupError(f"{item!r} is not NAME=SOURCE or NAME=SOURCE@REVISION")
    revision = None
    if "@" in path and not os.path.isdir(os.path.expanduser(path)):
        path, revision = path.split("@", 1)
    return msgspec.convert({"name": name, "path": path, "revision": revision}, _Module)
