"""A gateway's API keys and admin key, from its flags, its variables and its key file."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from baton.proto.errors import SetupError
from baton.proto.hashing import tagged_digest
from baton.proto.sampling import MAX_PRIORITY
from baton.proto.secret import trim_key
from baton.services.common.settings import GatewaySettings

VLLM_VARIABLE = "VLLM_API_KEY"

_FILE_OPTION = re.compile(
    r"cache=(?P<cache>\S+)|priority=(?P<priority>-?[0-9]{1,2}|-100)|label=(?P<label>\S{1,64})"
)


@dataclass(frozen=True)
class Tenant:
    """What one API key's requests may share and ask for. The defaults apply if there is no key."""

    cache: str = ""  # only tenants with the same value share cached prefixes
    min_priority: int = -MAX_PRIORITY  # the most urgent `priority` that is allowed
    owner: str = ""  # a digest of the key itself, to which what it stores belongs
    label: str = ""  # the key's name in the request log


@dataclass(frozen=True)
class Keys:
    api: dict[str, Tenant]
    admin: str | None


def load_keys(settings: GatewaySettings) -> Keys:
    """Reads all keys. An empty source raises SetupError, rather than leave the server open."""
    options: dict[str, dict[str, str]] = {}
    for value in settings.api_key or ():
        options |= {key: {} for key in _keys_in(value, "--api-key or BATON_API_KEY")}
    if settings.api_key_file is not None:
        options |= _read_key_file(settings.api_key_file)
    if not options and VLLM_VARIABLE in os.environ:
        options = {key: {} for key in _keys_in(os.environ[VLLM_VARIABLE], VLLM_VARIABLE)}

    admin = None
    if settings.admin_key is not None:
        admin, *more = _keys_in(settings.admin_key, "--admin-key or BATON_ADMIN_KEY")
        if more:
            raise SetupError("--admin-key takes one key, and this has several lines")

    # With a single key, an urgent priority cannot overtake another tenant.
    min_priority = -MAX_PRIORITY if len(options) == 1 else 0
    tenants = {
        key: Tenant(
            tagged_digest(**{"group": own["cache"]} if "cache" in own else {"key": key}).hex(),
            int(own.get("priority", min_priority)),
            tagged_digest(owner=key).hex(),
            own.get("label", f"#{number}"),  # no digest, from which a weak key could be guessed
        )
        for number, (key, own) in enumerate(options.items(), 1)
    }
    return Keys(tenants, admin)


def _keys_in(value: str, source: str) -> list[str]:
    """The keys in a flag or a variable, one a line, as `$(cat FILE)` gives them."""
    keys = [key for line in value.splitlines() if (key := trim_key(line))]
    if not keys:
        raise SetupError(f"{source} is empty: give a key, or leave it unset")
    if not all(key.isprintable() for key in keys):
        raise SetupError(f"{source} has a character that no HTTP header can carry")
    return keys


def _read_key_file(path: str) -> dict[str, dict[str, str]]:
    """Each key's options. No message quotes the file, since any word of it may be a key."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read --api-key-file {path!r} as UTF-8: {error}") from error
    options: dict[str, dict[str, str]] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if not (line := trim_key(line)) or line.startswith("#"):
            continue
        where, (key, *words) = f"line {number} of --api-key-file {path}", line.split()
        if key in options:
            raise SetupError(f"{where} repeats a key")
        matches = [match for word in words if (match := _FILE_OPTION.fullmatch(word))]
        if len(matches) < len(words) or not key.isprintable() or _FILE_OPTION.fullmatch(key):
            raise SetupError(
                f"{where} must be KEY [label=NAME] [cache=NAME] [priority=N], with N from -100"
            )
        options[key] = {k: v for match in matches for k, v in match.groupdict().items() if v}
    if not options:
        raise SetupError(f"--api-key-file {path} holds no key")
    return options
