"""What one prompt's media may take of a gateway's memory and time."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from transformers import AutoTokenizer

from baton.services.common.settings import GatewaySettings
from baton.services.gateway.errors import ApiError
from baton.services.gateway.media_sources import MediaSource
from baton.services.gateway.prompt.media import loader
from baton.services.gateway.request import Chat
from tests.models.encoder_decoders.support import save_case
from tests.models.towers.support import data_url, file_of, picture

pytestmark = pytest.mark.anyio

IMAGE = picture(0, 28, 28)


@pytest.fixture(scope="module")
def mllama(tmp_path_factory):
    return save_case(tmp_path_factory.mktemp("m"), "mllama")


@pytest.fixture
def load(mllama):
    settings = GatewaySettings(allowed_media_domains="127.0.0.1")
    media = loader.MediaLoader(mllama, AutoTokenizer.from_pretrained(mllama), settings)

    def load(urls, context=10_000):
        content = "".join(MediaSource("part", "image", [url]).as_text() for url in urls)
        return media.load(Chat(messages=[{"role": "user", "content": content}]), "", context)

    return load


@pytest.fixture
async def server():
    """It answers once `go` is set, and puts each request into `seen` at once."""

    async def answer(request):
        own.seen.put_nowait(request.path)
        await own.go.wait()
        return web.Response(body=file_of(IMAGE))

    app = web.Application()
    app.router.add_get("/a", answer)
    async with Server(app, host="127.0.0.1") as own:
        own.seen, own.go, own.url = asyncio.Queue(), asyncio.Event(), str(own.make_url("/a"))
        yield own
        own.go.set()


async def test_mllamas_pictures_count_against_the_context_as_they_are_made(load):
    positions = 4 * 5 + 1  # four tiles of five rows, and a token
    assert (await load([data_url(IMAGE)] * 3, 3 * positions + 1)).media
    with pytest.raises(ApiError, match="maximum context length"):
        await load([data_url(IMAGE)] * 3, 3 * positions)


async def test_slow_servers_do_not_hold_up_a_picture_in_the_request(load, server):
    slow = asyncio.gather(*(load([server.url] * 4) for _ in range(8)))
    for _ in range(32):
        await server.seen.get()
    assert (await load([data_url(IMAGE)])).media
    server.go.set()
    assert all(each.media for each in await slow)


@pytest.mark.parametrize("is_remote", [True, False])
async def test_a_prompts_files_share_one_budget_of_time(load, server, monkeypatch, is_remote):
    monkeypatch.setattr(loader, "MAX_WORK_SECONDS", 0)
    server.go.set()
    with pytest.raises(ApiError, match="0 s in all"):
        await load([server.url if is_remote else data_url(IMAGE)] * 20)
    assert server.seen.qsize() <= 4
