"""Starts a private Redis on loopback."""

import contextlib
import logging
import secrets
import shutil
import socket
import threading
import time
from pathlib import Path

import redis

from baton.proto.errors import SetupError
from baton.services.common.heartbeat import BEAT_SECONDS
from baton.services.common.processes import Process, python_module
from baton.services.directory.scripts import KEY_PREFIX
from baton.services.directory.store import check_redis

START_SECONDS = 30
SNAPSHOT_SECONDS = 300

_log = logging.getLogger(__name__)


def installed_server() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def write_config(path: Path) -> str:
    """Writes a config file with a new password, and returns the password.

    It goes in a file because any user can read a command line.
    """
    password = secrets.token_hex(32)
    path.touch(mode=0o600)
    path.write_text(f"requirepass {password}\n")
    return password


def redis_command(port: int, config: Path | None = None, folder: Path | None = None) -> list[str]:
    """The command of a Redis that keeps snapshots in `folder`, or else writes nothing to disk."""
    files = [str(config)] if config else []
    if server := installed_server():
        # With "/" as its folder, Redis does not load a dump.rdb from the working directory.
        save = f"{SNAPSHOT_SECONDS} 1" if folder else ""
        storage = ["--save", save, "--dir", str(folder or "/")]
        # Routing must not depend on the disk, as it would with an append-only file.
        storage += ["--appendonly", "no", "--stop-writes-on-bgsave-error", "no"]
        timer = ["--hz", "1"]  # the default of ten wake-ups a second shows in idle CPU time
        return [server, *files, "--bind", "127.0.0.1", "--port", str(port), *storage, *timer]
    _log.warning("no redis-server or valkey-server on PATH: using fakeredis, which is slower")
    return [*python_module("baton.services.launcher.embedded_redis"), str(port), *files]


def wait_until_listening(process: Process, port: int) -> None:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            socket.create_connection(("127.0.0.1", port), timeout=1).close()
        except OSError:
            time.sleep(0.02)
        else:
            return
    raise SetupError("Redis did not start; name a running one with --redis-url")


def resume(process: Process, url: str, folder: Path) -> None:
    """Waits until Redis has read its snapshot, and drops the adapters that the last run loaded.

    That run's workers need no such care: their leases have ended.
    """
    deadline = time.monotonic() + START_SECONDS
    with redis.Redis.from_url(url, protocol=2, socket_timeout=5) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(redis.RedisError):  # it is still loading, or not yet listening
                for key in client.scan_iter(f"{KEY_PREFIX}*adapters:*", count=10_000):
                    client.delete(key)
                return
            time.sleep(0.02)
    raise SetupError(
        f"Redis did not start with {folder / 'dump.rdb'}, as --log-level debug explains. "
        "Without that file it starts with no stored responses, files or batches"
    )


def beat_for_redis(url: str, heartbeat: Path) -> None:
    """Starts a thread that touches Redis's heartbeat file whenever Redis answers a ping."""

    def beat() -> None:
        while heartbeat.parent.exists():
            with contextlib.suppress(SetupError, FileNotFoundError):
                check_redis(url)
                heartbeat.touch()
            time.sleep(BEAT_SECONDS)

    threading.Thread(target=beat, daemon=True).start()
