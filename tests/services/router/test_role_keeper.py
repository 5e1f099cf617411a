"""Gateways share their traffic through Redis, and only one changes roles."""

import asyncio
import contextlib
import logging
import time
from types import SimpleNamespace

import pytest

from baton.proto.control import Load, Status
from baton.services.common.processes import free_port
from baton.services.common.settings import ClusterSettings
from baton.services.router.balance import keeper
from baton.services.router.balance.forecast import Layout
from baton.services.router.balance.policy import Balancer, Change
from baton.services.router.balance.traffic import Targets
from tests.services.router.support import eventually, worker_info

pytestmark = pytest.mark.anyio


class Insistent(Balancer):
    """Wants a change at every tick."""

    requests = ticks = 0

    def decide(self, now, tally, members):
        self.requests, self.ticks = self.requests + tally.requests, self.ticks + 1
        return Change(Layout(1, 1), {"w0": "prefill"}, "it says so")


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(keeper, "TICK_SECONDS", 0.02)
    monkeypatch.setattr(keeper, "LEASE_SECONDS", 2)
    monkeypatch.setattr(keeper, "Balancer", Insistent)


@contextlib.asynccontextmanager
async def gateway(redis_url, fingerprints="xx", load=None):
    workers = [
        SimpleNamespace(
            id=f"w{n}",
            info=worker_info(f"w{n}", fingerprint=fingerprint),
            status=Status(f"w{n}", "ready", load or Load()),
            leaving=False,
        )
        for n, fingerprint in enumerate(fingerprints)
    ]

    async def set_role(*move):
        own.moves.append(move)

    cluster, fleet = ClusterSettings(redis_url=redis_url), SimpleNamespace(live=workers.copy)
    own = keeper.RoleKeeper(cluster, "config", fleet, set_role, Targets(1, 1), Layout())
    own.moves, task = [], asyncio.create_task(own.run())
    try:
        await eventually(lambda: own._balancer.ticks >= 3)
        yield own
    finally:
        task.cancel()
        await asyncio.wait([task])


async def test_one_gateway_decides_on_everyones_traffic_and_another_takes_over(redis_url, caplog):
    caplog.set_level(logging.INFO, "baton")
    async with contextlib.AsyncExitStack() as first_life:
        first = await first_life.enter_async_context(gateway(redis_url))
        async with gateway(redis_url) as second:
            for each in (first, second, second) * 10:
                each.traffic.arrive(10, 10, time.monotonic())
                await asyncio.sleep(0.005)
            await eventually(
                lambda: [each._balancer.requests for each in (first, second)], [30, 30]
            )
            assert (first.moves[0], second.moves) == (("w0", "prefill"), [])
            assert "changing to 1 prefill + 1 decode (w0 to prefill): it says so" in caplog.text
            await first_life.aclose()
            await eventually(lambda: bool(second.moves))
            assert second._balancer.requests == 30


async def test_nothing_changes_without_redis_or_where_a_split_cannot_work(redis_url):
    async with gateway(f"redis://127.0.0.1:{free_port()}") as alone:
        assert alone.moves == []
        assert alone.workers_needed
    for name, fleet in {
        "0": {"fingerprints": "xy"},
        "1": {"load": Load(expert_tokens=[1])},
    }.items():
        async with gateway(f"{redis_url}/{name}", **fleet) as deciding:
            assert (deciding._decides, deciding.moves) == (True, [])
