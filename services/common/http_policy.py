"""The rules that a gateway's port and a worker's probe port apply to a request's headers."""

import ipaddress
from collections.abc import Callable, Collection
from urllib.parse import urlsplit

# For the request line and the headers together.
MAX_HEAD_BYTES = 64 * 2**10
HEAD_SECONDS = 10


class SitePolicy:
    """Refuses requests that another site's web page makes through the user's browser.

    Such a page normally sends its own Origin. If it has pointed its domain at this server (DNS
    rebinding), the Origin matches, but the Host header gives that domain away.
    """

    def __init__(
        self, listen_address: str, origins: Collection[str] = (), hosts: Collection[str] = ()
    ) -> None:
        self._origins = origins
        self._hosts = {host_name(host) for host in hosts}
        # Beyond loopback the server cannot know its own names, so it checks only if given some.
        self._checks_host = "*" not in hosts and bool(hosts or is_loopback(listen_address))

    def refusal(self, header: Callable[[str], str | None]) -> str | None:
        """Why the request is refused, or None. `header` looks up one of its headers."""
        host, origin = header("host") or "", header("origin")
        if self._checks_host and host and not self._knows(host_name(host)):
            return f"The Host {host[:200]!r} is not in --allowed-hosts."
        if origin is None or origin in self._origins or "*" in self._origins:
            return None
        # A proxy may change the scheme and the Host. Pages cannot set Sec-Fetch-Site.
        if origin.partition("://")[2] == host or header("sec-fetch-site") == "same-origin":
            return None
        return f"The Origin {origin[:200]!r} is not in --allowed-origins."

    def _knows(self, name: str) -> bool:
        # No site can rebind an IP address, or a name under localhost.
        local = name == "localhost" or name.endswith(".localhost")
        return local or _ip_address(name) is not None or (bool(name) and name in self._hosts)


def host_name(host: str) -> str:
    """A Host header without its port, in lower case. Empty if it is malformed."""
    try:
        return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def is_loopback(name: str) -> bool:
    address = _ip_address(name)
    return name == "localhost" if address is None else address.is_loopback


def _ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
