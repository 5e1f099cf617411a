"""A private Redis on loopback that stores nothing. Run as a module, it is the embedded stand-in."""

import shutil
import socket
import sys
import time

from baton.proto.errors import SetupError
from baton.services.launcher.processes import Process, python_module

START_SECONDS = 30


def installed_server() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def redis_command(port: int) -> list[str]:
    if server := installed_server():
        # In "/" it finds no dump.rdb of the user's to load.
        storage = ["--save", "", "--appendonly", "no", "--dir", "/"]
        chores = ["--hz", "1"]  # waking ten times a second for them would show in idle time
        return [server, "--bind", "127.0.0.1", "--port", str(port), *storage, *chores]
    return [*python_module(__name__), str(port)]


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


if __name__ == "__main__":
    from fakeredis import TcpFakeServer

    TcpFakeServer(("127.0.0.1", int(sys.argv[1]))).serve_forever()
