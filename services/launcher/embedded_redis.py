"""Runs fakeredis in place of a Redis server: `python -m ... PORT [CONFIG]`."""

import hmac
import sys
from pathlib import Path
from typing import Any

from fakeredis import TcpFakeServer

_AUTH_SECONDS = 10


class GuardedServer(TcpFakeServer):
    """Serves a connection only if it begins with the right AUTH, which fakeredis never checks."""

    def __init__(self, port: int, password: bytes) -> None:
        super().__init__(("127.0.0.1", port))
        self._auth = b"*2\r\n$4\r\nAUTH\r\n$%d\r\n%s\r\n" % (len(password), password)

    def finish_request(self, request: Any, client_address: Any) -> None:
        request.settimeout(_AUTH_SECONDS)
        try:
            # redis-py sends a short command in one piece, which loopback does not split.
            is_known = hmac.compare_digest(request.recv(4096), self._auth)
            request.sendall(b"+OK\r\n" if is_known else b"-NOAUTH Authentication required.\r\n")
        except OSError:
            return
        if is_known:
            request.settimeout(None)
            super().finish_request(request, client_address)


if __name__ == "__main__":
    port = int(sys.argv[1])
    if sys.argv[2:]:
        _, password = Path(sys.argv[2]).read_bytes().split()  # requirepass PASSWORD
        GuardedServer(port, password).serve_forever()
    else:
        TcpFakeServer(("127.0.0.1", port)).serve_forever()
