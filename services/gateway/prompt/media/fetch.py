"""Reads the bytes behind a URL: in the URL itself, in a permitted file, or at a public host."""

import asyncio
import binascii
import contextlib
import ipaddress
import os
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import aiohttp
from yarl import URL

from baton.proto.errors import SetupError
from baton.services.common.settings import MediaSettings, split_list

MAX_FILE_BYTES = 64 * 2**20
FETCH_SECONDS = 15.0
MAX_REDIRECTS = 5
_MAX_URL_CHARACTERS = 8192
_TOO_LARGE = f"the file may have {MAX_FILE_BYTES} bytes at most"
_HEADERS = {"User-Agent": "baton", "Accept-Encoding": "identity"}
# IPv6 addresses that stand for the IPv4 address in their last 32 bits: compatible, mapped,
# translated, and NAT64.
_AROUND_IPV4 = [
    ipaddress.IPv6Network(f"{each}/96")
    for each in ("::", "::ffff:0:0", "::ffff:0:0:0", "64:ff9b::")
]
# These are not public, though `is_global` says so in some or all releases of Python: a cloud's
# address for its hosts, and NAT64 within a site.
_ALSO_PRIVATE = [ipaddress.ip_network(each) for each in ("168.63.129.16/32", "64:ff9b:1::/48")]

Resolver = Callable[[str, int], Awaitable[list[str]]]


def is_public(address: str) -> bool:
    """False for a private, loopback, link-local or otherwise special address, in any disguise."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        if any(ip in network for network in _AROUND_IPV4):
            return is_public(str(ipaddress.IPv4Address(ip.packed[-4:])))
        if ip.sixtofour:
            return is_public(str(ip.sixtofour))
        if ip.is_site_local:
            return False
    return ip.is_global and not (ip.is_multicast or any(ip in each for each in _ALSO_PRIVATE))


async def resolve(host: str, port: int) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def decode_base64(text: str) -> bytes:
    """Decodes base64, even with line breaks, no padding or the URL alphabet. Raises ValueError."""
    if len(text) > 1.4 * MAX_FILE_BYTES:
        raise ValueError(_TOO_LARGE)
    data = unquote_to_bytes(text).translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except binascii.Error as error:
        raise ValueError(f"it is not valid base64: {error}") from error


class Fetcher:
    """Reads the bytes behind media URLs. Methods raise ValueError with a message for the client."""

    def __init__(self, settings: MediaSettings, resolver: Resolver = resolve) -> None:
        listed = split_list(settings.allowed_media_domains)
        self._hosts, self._resolve = {_canonical(host) for host in listed}, resolver
        self._folder: Path | None = None
        if folder := settings.allowed_local_media_path:
            self._folder = Path(folder).expanduser().resolve()
            if not self._folder.is_dir():
                raise SetupError(f"--allowed-local-media-path {folder} is not a folder")

    @staticmethod
    def is_remote(url: str) -> bool:
        return url[:8].lower().startswith(("http://", "https://"))

    def read(self, url: str) -> bytes:
        """The bytes of a URL that is not remote. It blocks. A file's stated type is ignored."""
        if url[:5].lower() == "data:":
            header, _, data = url.partition(",")
            if not header.lower().rstrip().endswith(";base64"):
                raise ValueError("a data: URL must be in base64")
            return decode_base64(data)
        if url[:5].lower() != "file:" or len(url) > _MAX_URL_CHARACTERS:
            raise ValueError("the URL must begin with data:, http://, https:// or file://")
        if self._folder is None:
            raise ValueError("local files need --allowed-local-media-path")
        parts = urlsplit(url)
        path = Path(os.path.realpath(unquote(parts.path)))
        if parts.netloc not in ("", "localhost") or not path.is_relative_to(self._folder):
            raise ValueError("the file is not under --allowed-local-media-path")
        try:
            if not path.is_file():  # a pipe would block for ever
                raise ValueError("there is no such file")
            if path.stat().st_size > MAX_FILE_BYTES:
                raise ValueError(_TOO_LARGE)
            return path.read_bytes()
        except OSError as error:
            raise ValueError(f"the file cannot be read: {error.strerror}") from error

    async def download(self, url: str) -> bytes:
        if len(url) > _MAX_URL_CHARACTERS:
            raise ValueError(f"a URL may have {_MAX_URL_CHARACTERS} characters at most")
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                found: bytes | URL = URL(url)
                for _ in range(MAX_REDIRECTS + 1):
                    if isinstance(found, URL) and isinstance(
                        found := await self._get(found), bytes
                    ):
                        return found
        except TimeoutError:
            raise ValueError(f"it did not arrive within {FETCH_SECONDS:g} s") from None
        except (aiohttp.ClientError, OSError, UnicodeError) as error:
            raise ValueError(f"it cannot be fetched ({type(error).__name__})") from error
        raise ValueError(f"it is redirected more than {MAX_REDIRECTS} times")

    async def permitted_addresses(self, url: URL) -> list[str]:
        """Where to connect for `url`, each address checked."""
        if url.scheme not in ("http", "https") or not (url.raw_host and url.port):
            raise ValueError("the URL, or a redirect, is not one of HTTP")
        is_listed = _canonical(url.raw_host) in self._hosts
        if self._hosts and not is_listed:
            raise ValueError(f"{url.raw_host[:200]} is not in --allowed-media-domains")
        addresses = await self._resolve(url.raw_host, url.port)
        if not (is_listed or all(map(is_public, addresses))):
            raise ValueError(
                f"{url.raw_host[:200]} is a private address, and not in --allowed-media-domains"
            )
        return addresses

    async def _get(self, url: URL) -> bytes | URL:
        """The body, or the URL of a redirect."""
        *others, last = await self.permitted_addresses(url)
        for address in others:
            with contextlib.suppress(aiohttp.ClientConnectionError):
                return await self._get_at(url, address)
        return await self._get_at(url, last)

    async def _get_at(self, url: URL, address: str) -> bytes | URL:
        # It connects to the very address that was checked: a name could now resolve to another.
        pinned, name = url.with_host(address), url.raw_host if url.scheme == "https" else None
        headers = _HEADERS | {"Host": str(url.host_port_subcomponent)}
        timeout = aiohttp.ClientTimeout(sock_connect=FETCH_SECONDS / 3)
        async with (
            aiohttp.ClientSession(auto_decompress=False, timeout=timeout) as session,
            session.get(
                pinned, headers=headers, server_hostname=name, allow_redirects=False
            ) as reply,
        ):
            if reply.status in (301, 302, 303, 307, 308) and "Location" in reply.headers:
                return url.join(URL(reply.headers["Location"]))
            if reply.status != 200:
                raise ValueError(f"its server answered with status {reply.status}")
            body = bytearray()
            async for piece in reply.content.iter_any():
                body += piece
                if max(len(body), reply.content_length or 0) > MAX_FILE_BYTES:
                    raise ValueError(_TOO_LARGE)
            return bytes(body)


def _canonical(host: str) -> str:
    return host.strip("[]").rstrip(".").lower()
