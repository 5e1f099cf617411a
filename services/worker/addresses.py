"""Where a worker listens, and what it tells others to connect to."""

import socket
from urllib.parse import urlsplit

import zmq

from baton.proto.errors import SetupError


def advertised_host(host: str, redis_url: str) -> str:
    """The host that peers should connect to. For a wildcard, the address that reaches Redis."""
    if host not in ("0.0.0.0", "::"):
        return host
    family = socket.AF_INET6 if host == "::" else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((urlsplit(redis_url).hostname or "localhost", 1))  # this sends nothing
            return str(probe.getsockname()[0])
    except OSError as error:
        raise SetupError(f"cannot find the route to the host of --redis-url: {error}") from error


def listen(listener: zmq.Socket[bytes], host: str, port: int, advertised: str) -> str:
    """Binds `listener`, to any free port if `port` is 0, and returns the address for others."""
    listener.linger, listener.ipv6 = 0, ":" in host
    try:
        numeric = host if ":" in host else socket.gethostbyname(host)
        listener.bind(zmq_address(numeric, port))
    except (zmq.ZMQError, OSError) as error:
        raise SetupError(f"cannot listen on {host}, port {port}: {error}") from error
    bound = listener.getsockopt_string(zmq.LAST_ENDPOINT)
    return zmq_address(advertised, int(bound.rpartition(":")[2]))


def zmq_address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
