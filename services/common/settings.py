"""The services' settings. Each field is a flag, and its annotation holds the help text."""

import ipaddress
import os
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote

from baton.proto.errors import SetupError
from baton.proto.sampling import LogprobsMode
from baton.proto.secret import MIN_SECRET_CHARACTERS, secret_in, trim_key
from baton.services.common.state_folder import state_folder

Routing = Literal["ttft", "least-load", "round-robin"]

BALANCED_GAP_MS = 100.0  # the objective of --balance-roles without --max-gap-ms
# Marks a key's field. Its variable is read even if empty, so that an empty key stops the start.
_VERBATIM = {"verbatim": True}


def split_list(flag: str | None) -> list[str]:
    """The items of `a, b`, or of the JSON list that vLLM's flags take."""
    items = (item.strip(' "') for item in (flag or "").strip("[]").split(","))
    return [item for item in items if item]


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    """The settings that must be the same for every service of a cluster."""

    revision: Annotated[str | None, "Branch, tag or commit of MODEL on the hub."] = None
    hf_overrides: Annotated[str | None, "A JSON object of changes to MODEL's config.json."] = None
    tokenizer: Annotated[str | None, "Hub id or folder of a tokenizer. Default: MODEL's."] = None
    redis_url: Annotated[str, "Where workers and gateways find each other."] = (
        "redis://127.0.0.1:6379"
    )
    redis_password_file: Annotated[
        str | None, "Redis's password, for a --redis-url without one."
    ] = None
    namespace: Annotated[str, "A name that keeps fleets apart in one Redis."] = ""
    peer_timeout: Annotated[float, "Seconds of silence after which a worker counts as dead."] = 3.0
    drain_timeout: Annotated[float, "Seconds that requests get to move or end after SIGTERM."] = (
        30.0
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], "How much to log."] = "info"
    cluster_secret: Annotated[
        str | None,
        "What services prove themselves with. Default, on loopback only: one for each user.",
    ] = None
    cluster_secret_file: Annotated[
        str | None, "The secret's file. If missing, it is made at random."
    ] = None
    insecure: Annotated[bool, "Use no cluster secret unless one is given, on any --host."] = False
    encrypt_kv: Annotated[
        bool | None,
        "Encrypt all KV on a network, or none. Default, with a secret: TCP beyond loopback.",
    ] = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.-]{0,64}", self.namespace, re.ASCII):
            raise SetupError("--namespace takes up to 64 letters, digits, dots, _ and -")
        if self.redis_password_file and "@" not in self.redis_url:
            url = _with_password(self.redis_url, Path(self.redis_password_file))
            object.__setattr__(self, "redis_url", url)  # every client of Redis takes just a URL

    @property
    def has_explicit_secret(self) -> bool:
        return self.cluster_secret is not None or self.cluster_secret_file is not None

    def secret(self, *, create: bool = True) -> str | None:
        """The explicit secret, else none with --insecure, else this user's. Raises SetupError.

        A missing file is made, unless `create` is false: a client of running services makes none.
        """
        secret = self.cluster_secret
        if secret is None and (file := self.cluster_secret_file) is not None:
            if not (create or os.path.exists(file)):
                raise SetupError(f"there is no --cluster-secret-file {file}")
            try:
                secret = secret_in(Path(file))
            except (OSError, UnicodeError) as error:
                raise SetupError(f"cannot use --cluster-secret-file {file}: {error}") from error
        elif secret is None and not self.insecure:
            secret = _default_secret(create)
        if secret is None:
            if self.encrypt_kv:
                raise SetupError("--encrypt-kv needs BATON_CLUSTER_SECRET")
            return None
        if len(secret := trim_key(secret)) < MIN_SECRET_CHARACTERS:
            raise SetupError(
                f"the cluster secret must have at least {MIN_SECRET_CHARACTERS} characters: "
                "`openssl rand -hex 32` makes a good one"
            )
        return secret

    def check_listening(self, host: str, flag: str = "--host") -> None:
        """Raises SetupError if a service must not listen on `host`."""
        if not (self.has_explicit_secret or self.insecure or is_loopback(host)):
            raise SetupError(
                f"{flag} {host} is beyond loopback, so the cluster needs a secret: give every "
                "service the same BATON_CLUSTER_SECRET, or pass --insecure"
            )
        self.secret()  # so that a bad one stops the start at once


def _default_secret(create: bool) -> str | None:
    """The secret of one user's services on loopback, which keeps the host's other users out."""
    try:
        path = state_folder() / "cluster.secret"
        if not (create or os.path.exists(path)):
            return None
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        secret = secret_in(path)
        if len(secret) < MIN_SECRET_CHARACTERS:
            raise SetupError(f"the cluster secret in {path} is too short: delete that file")
        return secret
    except (OSError, UnicodeError) as error:
        raise SetupError(
            f"cannot keep this user's cluster secret ({error}): set XDG_STATE_HOME to a folder "
            "that you can write, or give every service the same BATON_CLUSTER_SECRET"
        ) from error


def _with_password(url: str, file: Path) -> str:
    try:
        password = file.read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot use --redis-password-file {file}: {error}") from error
    if not password:
        raise SetupError(f"--redis-password-file {file} is empty")
    return url.replace("://", f"://:{quote(password, safe='')}@", 1)


def is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host or "0.0.0.0", None)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot listen on --host {host}: {error}") from error
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    host: Annotated[str, "The address to listen on."] = "127.0.0.1"
    port: Annotated[
        int, "The control port; KV arrives on the next ones, one a rank. 0 takes free ports."
    ] = 0
    advertise_host: Annotated[
        str | None,
        "Where others reach this worker. Default: --host, or for 0.0.0.0 the one facing Redis.",
    ] = None
    probe_port: Annotated[int | None, "A port for /health, /ready and /metrics."] = None
    media_port: Annotated[
        int, "Encode workers' output arrives here and on the next ports, one a rank. 0: any."
    ] = 0
    profile_dir: Annotated[str | None, "A folder for traces. It allows the profiler's routes."] = (
        None
    )
    nics: Annotated[str | None, "The RDMA port of each rank, such as mlx5_0:1,mlx5_1:1."] = None
    max_waiting: Annotated[int, "Most requests that may wait here."] = 1024
    kv_connector: Annotated[
        Literal["auto", "zmq", "shm", "cuda-ipc", "nixl"],
        "How KV travels. auto takes the best for each pair.",
    ] = "auto"
    require_rdma: Annotated[bool, "Refuse to start without RDMA, and never send KV by TCP."] = False
    distributed_backend: Annotated[
        Literal["auto", "nccl", "gloo"],
        "What connects the ranks. auto is nccl if each has a card of its own.",
    ] = "auto"
    disk_cache_dir: Annotated[
        str | None, "A folder for cached prefixes that outlive the worker. Workers may share it."
    ] = None
    disk_cache_gb: Annotated[float, "The size of that folder, for all who share it."] = 0

    def __post_init__(self) -> None:
        if not 0 <= self.disk_cache_gb < 1e9:
            raise SetupError(f"--disk-cache-gb must be 0 or more, not {self.disk_cache_gb}")
        if bool(self.disk_cache_dir) != bool(self.disk_cache_gb):
            raise SetupError("--disk-cache-dir and --disk-cache-gb need each other")


@dataclass(frozen=True, kw_only=True)
class MediaSettings:
    limit_mm_per_prompt: Annotated[
        str | None, 'The most items of each kind in a prompt, such as {"image": 4, "video": 0}.'
    ] = None
    allowed_media_domains: Annotated[
        str | None, "The only hosts to fetch media from, private ones too. Default: any public one."
    ] = None
    allowed_local_media_path: Annotated[
        str | None, "A folder whose files requests may name by file: URLs."
    ] = None
    mm_processor_kwargs: Annotated[
        str | None, "A JSON object of changes to the image processor, such as max_pixels."
    ] = None


@dataclass(frozen=True, kw_only=True)
class GatewaySettings(MediaSettings):
    host: Annotated[str, "The address to serve HTTP on."] = "127.0.0.1"
    port: Annotated[int, "The port to serve HTTP on."] = field(
        default=8000,
        metadata={"variables": ["AIP_HTTP_PORT"]},  # which Vertex AI sets
    )
    reuse_port: Annotated[bool, "Share the port with other gateways on this host."] = False
    ssl_certfile: Annotated[str | None, "A PEM certificate chain. The port then speaks HTTPS."] = (
        None
    )
    ssl_keyfile: Annotated[str | None, "Its private key, unless that is in the same file."] = None
    root_path: Annotated[str | None, "The prefix that a proxy strips from paths."] = None
    allowed_origins: Annotated[
        str | None, "Comma-separated origins whose pages may call the API, or `*`."
    ] = None
    allowed_hosts: Annotated[
        str | None,
        "Comma-separated host names for keyless clients, or `*`, the default beyond loopback.",
    ] = None
    served_model_name: Annotated[
        str | None, "Comma-separated names for MODEL. Answers give the first."
    ] = None
    lora_modules: Annotated[
        str | None, "Comma-separated LoRA adapters, as NAME=SOURCE[@REVISION]."
    ] = None
    chat_template: Annotated[
        str | None, "A Jinja file, its text, or a chat_template.json. Default: the checkpoint's."
    ] = None
    generation_config: Annotated[
        Literal["auto", "vllm"], "Requests' default sampling: the checkpoint's, or neutral."
    ] = "auto"
    override_generation_config: Annotated[
        str | None, "A JSON object of other defaults, such as temperature or max_new_tokens."
    ] = None
    logprobs_mode: Annotated[
        LogprobsMode,
        "What `logprobs` holds. processed is after penalties, temperature and filters.",
    ] = "raw_logprobs"
    default_chat_template_kwargs: Annotated[
        str | None, "A JSON object of variables for the template. A request's own win."
    ] = None
    trust_remote_code: Annotated[bool, "Run a tokenizer's own Python files."] = False
    language_model_only: Annotated[bool, "Take only text."] = False
    tool_call_parser: Annotated[str, "How the model writes tool calls, by vLLM's name."] = "auto"
    reasoning_parser: Annotated[str, "How it marks its reasoning, by vLLM's name, or off."] = "auto"
    api_key: Annotated[list[str] | None, "A clients' key. Repeat the flag, or give one a line."] = (
        field(default=None, metadata=_VERBATIM)
    )
    api_key_file: Annotated[str | None, "More keys, with their prefix caches and priorities."] = (
        field(default=None, metadata=_VERBATIM)
    )
    admin_key: Annotated[
        str | None,
        "The key for the admin routes.",
    ] = field(default=None, metadata=_VERBATIM)
    response_store_mb: Annotated[int, "Redis memory for stored responses. 0 stores none."] = 256
    response_store_hours: Annotated[float, "How long a stored response is kept."] = 24.0
    file_store_mb: Annotated[int, "Redis memory for files and batches. 0 stores none."] = 1024
    otlp_traces_endpoint: Annotated[
        str | None, "An OpenTelemetry collector's HTTP URL, for spans."
    ] = None
    local_prefill_below: Annotated[
        int | None,
        "Prompts with fewer uncached tokens are prefilled where they decode. Default: adapts.",
    ] = None
    max_queue_seconds: Annotated[float, "A longer wait in a queue gives 429. 0 means no limit."] = (
        30.0
    )
    routing: Annotated[
        Routing, "ttft predicts the time to first token. The others ignore caches."
    ] = "ttft"
    balance_roles: Annotated[
        bool | None,
        "Change workers' roles to meet the next two. Default: under `baton up` on several cards,"
        " if no counts are given.",
    ] = None
    max_ttft_ms: Annotated[float, "Its objective for the time to the first token."] = 2000.0
    max_gap_ms: Annotated[
        float | None,
        "The longest pause within an answer, to which workers fit their steps. Default: 100 with"
        " --balance-roles, else none.",
    ] = None
    trainer_vllm_version: Annotated[
        str | None, "The vLLM whose code broadcasts a trainer's packed weights, such as 0.35."
    ] = None
    min_prefill: Annotated[int, "Prefilling workers that /ready always needs."] = 0
    min_decode: Annotated[int, "Decoding workers that /ready always needs."] = 0
    initial_workers: Annotated[int, "Workers that /ready needs at first."] = 1

    def __post_init__(self) -> None:
        for flag, value in (("max-ttft-ms", self.max_ttft_ms), ("max-gap-ms", self.max_gap_ms)):
            if value is not None and not 0 < value <= 600_000:
                raise SetupError(f"--{flag} must be above 0 and at most 600,000, not {value}")

    @property
    def max_gap_seconds(self) -> float | None:
        gap = self.max_gap_ms or (BALANCED_GAP_MS if self.balance_roles else None)
        return gap and gap / 1000

    def model_names(self, model: str) -> list[str]:
        return [*split_list(self.served_model_name), model]
