"""A router whose workers are puppets."""

import asyncio
import contextlib

import pytest

from baton.proto.sampling import SamplingParams
from baton.services.common.settings import ClusterSettings
from baton.services.router import Router, ServingError
from tests.services.router.support import Puppet, eventually

PROMPT = list(range(320))


class Stage(contextlib.AsyncExitStack):
    def __init__(self, redis_url):
        super().__init__()
        self.redis_url = redis_url

    async def start(self, initial_workers=1, **settings):
        cluster = ClusterSettings(redis_url=self.redis_url, peer_timeout=0.5)
        self.router = await self.enter_async_context(
            Router(
                cluster,
                config_digest="config",
                local_prefill_below=0,
                initial_workers=initial_workers,
                **settings,
            )
        )

    async def add(self, name, role, wait=True, **fields):
        puppet = await self.enter_async_context(Puppet(self.redis_url, name, role, **fields))
        if wait:
            await eventually(lambda: self.states().get(name), "ready")
        return puppet

    async def generate(self, prompt=PROMPT, n=1, max_tokens=10, admission=None, **fields):
        params = SamplingParams(max_tokens=max_tokens, **fields)
        return await self.enter_async_context(self.router.generate(prompt, params, n, admission))

    def states(self):
        return {view.info.id: view.state for view in self.router.workers()}


async def read_all(generation):
    tokens = {}
    async with asyncio.timeout(15):
        async for outputs in generation:
            assert outputs
            for output in outputs:
                assert output.position == len(tokens.setdefault(output.choice, []))
                tokens[output.choice] += output.tokens
    return tokens


async def failure(generation):
    with pytest.raises(ServingError) as caught:
        await read_all(generation)
    return caught.value
