"""URLs. Only this test's own loopback server is contacted: other addresses are just checked."""

import asyncio
import base64
import os

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from yarl import URL

from baton.services.common.settings import MediaSettings
from baton.services.gateway.prompt.media import fetch
from baton.services.gateway.prompt.media.fetch import Fetcher, is_public

pytestmark = pytest.mark.anyio

PRIVATE = """127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1 224.0.0.1
168.63.129.16 ::1 :: fe80::1 fc00::1 fec0::1 ff0e::1 ::ffff:127.0.0.1 ::10.0.0.1 64:ff9b::a00:1
64:ff9b:1::1 2002:7f00:1:: 2001::1"""


def test_which_addresses_are_public():
    assert not list(filter(is_public, PRIVATE.split()))
    assert all(map(is_public, ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::5db8:d822"]))


async def test_one_private_address_among_a_names_is_enough_to_refuse_it():
    async def resolver(host, port):
        return ["93.184.216.34", *(["10.0.0.1"] if host == "mixed.test" else [])]

    check = Fetcher(MediaSettings(), resolver).permitted_addresses
    assert await check(URL("https://public.test/a.png")) == ["93.184.216.34"]
    with pytest.raises(ValueError, match="private"):
        await check(URL("https://mixed.test/a.png"))


@pytest.fixture
async def server():
    async def answer(request):
        own.seen.append((request.host, request.path))
        if request.path == "/to":
            raise web.HTTPFound(request.query.get("url", "/to"))
        if request.path == "/slow":
            await asyncio.sleep(1)
        if request.path == "/endless":
            await (reply := web.StreamResponse()).prepare(request)
            while True:
                await reply.write(b"x" * 2**16)
        return web.Response(body=b"picture", status=404 if request.path == "/gone" else 200)

    app = web.Application()
    app.router.add_get("/{any}", answer)
    async with Server(app, host="127.0.0.1") as own:
        own.seen = []
        yield own


async def to_loopback(host, port):
    return ["127.0.0.1"]


async def test_a_private_host_is_never_contacted_unless_it_is_listed(server):
    for host in ("127.0.0.1", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"):
        with pytest.raises(ValueError, match="private"):
            await Fetcher(MediaSettings()).download(f"http://{host}:{server.port}/a")
    url = f"http://pictures.test:{server.port}/a"
    with pytest.raises(ValueError, match="private"):
        await Fetcher(MediaSettings(), to_loopback).download(url)
    assert not server.seen
    listed = Fetcher(MediaSettings(allowed_media_domains="Pictures.test"), to_loopback)
    assert await listed.download(url) == b"picture"
    assert server.seen == [(f"pictures.test:{server.port}", "/a")]


async def test_each_redirect_is_checked(server, monkeypatch):
    base, other = (f"http://{name}.test:{server.port}" for name in ("pictures", "other"))
    listed = Fetcher(MediaSettings(allowed_media_domains="pictures.test"), to_loopback)
    assert await listed.download(f"{base}/to?url=/a") == b"picture"
    for target, words in (
        (f"{other}/secret", "not in --allowed"),
        ("file:///a", "not one of HTTP"),
    ):
        with pytest.raises(ValueError, match=words):
            await listed.download(f"{base}/to?url={target}")

    # With no list, as if the first host were public.
    verdicts = iter([True, False])
    monkeypatch.setattr(fetch, "is_public", lambda _: next(verdicts))
    with pytest.raises(ValueError, match="private"):
        await Fetcher(MediaSettings(), to_loopback).download(f"{base}/to?url={other}/secret")
    assert "/secret" not in [path for _, path in server.seen]


@pytest.mark.parametrize(
    ("path", "words"),
    [("slow", "within 0.3 s"), ("endless", "bytes at most"), ("to", "redirected"), ("gone", "404")],
)
async def test_a_bad_server_gets_a_quick_refusal(server, monkeypatch, path, words):
    monkeypatch.setattr(fetch, "MAX_FILE_BYTES", 2**20)
    if path == "slow":
        monkeypatch.setattr(fetch, "FETCH_SECONDS", 0.3)
    fetcher = Fetcher(MediaSettings(allowed_media_domains="127.0.0.1"))
    with pytest.raises(ValueError, match=words):
        await fetcher.download(f"http://127.0.0.1:{server.port}/{path}")


def test_data_urls_as_people_write_them():
    data, read = bytes(range(250, 256)) * 30 + b"!", Fetcher(MediaSettings()).read
    lines = base64.encodebytes(data).decode()
    for text in (lines, lines.replace("\n", "\r\n"), base64.urlsafe_b64encode(data).decode()[:-2]):
        assert read(f"data:text/plain;base64,{text}") == data
    with pytest.raises(ValueError, match="not valid base64"):
        read("data:image/png;base64,a*b=")


def test_local_files_are_read_only_under_the_allowed_folder(tmp_path):
    (folder := tmp_path / "media").mkdir()
    for path in (folder / "a b.png", tmp_path / "media-not.png"):
        path.write_bytes(b"picture")
    (folder / "link.png").symlink_to(tmp_path / "media-not.png")
    os.mkfifo(folder / "pipe")
    url = (folder / "a b.png").as_uri()
    with pytest.raises(ValueError, match="need --allowed-local-media-path"):
        Fetcher(MediaSettings()).read(url)
    read = Fetcher(MediaSettings(allowed_local_media_path=str(folder))).read
    assert read(url) == b"picture"
    for name in ("/../media-not.png", "/%2e%2e/media-not.png", "/link.png", "-not.png", "/pipe"):
        with pytest.raises(ValueError, match=r"not under|no such file"):
            read(folder.as_uri() + name)
