"""Driving a cluster over HTTP, or its workers directly."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

from baton.proto.control import Ended, Generate
from baton.services.common.link import WorkerLink, new_job_id
from tests.support.cluster import STATUS_AGE, Cluster, wait_for
from tests.support.secret import default_secret


@contextlib.contextmanager
def pair(model, prefill=(), decode=(), both_get=(), gateway=()):
    """A cluster with the attributes `prefill` and `decode`, where every prompt is handed over."""
    with Cluster(model, ["--local-prefill-below", "0", *gateway]) as cluster:
        cluster.prefill = cluster.add_worker("prefill", *prefill, *both_get)
        cluster.decode = cluster.add_worker("decode", *decode, *both_get)
        cluster.wait_ready()
        yield cluster


def complete(cluster, prompt, max_tokens=16, **fields):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    reply = cluster.http.post("/v1/completions", json=body | {"return_token_ids": True} | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def tokens_of(cluster, prompt, max_tokens=16, **fields):
    return complete(cluster, prompt, max_tokens, **fields)["choices"][0]["token_ids"]


def all_at_once(cluster, prompts, max_tokens=16):
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: tokens_of(cluster, prompt, max_tokens), prompts))


def row_of(cluster, worker):
    return next(row for row in cluster.workers() if row["pid"] == worker.pid)


@contextlib.contextmanager
def growth(cluster, worker):
    """A dict that holds, after the block, how much each of the worker's counters grew in it."""
    cluster.wait_idle()
    before, grown = row_of(cluster, worker), {}
    yield grown
    cluster.wait_idle()
    after = row_of(cluster, worker)
    grown |= {name: after[name] - value for name, value in before.items() if type(value) is int}


def address_of(worker):
    return wait_for(lambda: worker.log().partition(" is ready at ")[2].split()[:1])[0]


class Client:
    """One job on a worker's control socket, as a gateway would run it."""

    def __init__(self, worker, source=None):
        self._address, self._source = address_of(worker), source and address_of(source)
        self.outputs = []

    async def __aenter__(self):
        self.link, self._ended = WorkerLink(self._address, 20, default_secret()), asyncio.Future()
        return self

    async def __aexit__(self, *_):
        await asyncio.sleep(0.02)  # for a last cancel to leave
        self.link.close()

    def submit(self, fields):
        self.job = new_job_id()
        self.link.submit(Generate(job=self.job, source=self._source, **fields), self._receive)

    async def result(self):
        return await asyncio.wait_for(self._ended, 60)

    @property
    def tokens(self):
        return [token for output in self.outputs for token in output.tokens]

    async def until(self, condition):
        """Waits until the worker's load meets `condition`."""
        deadline = time.monotonic() + 30
        while not (self.link.status and condition(self.link.status.load)):
            assert time.monotonic() < deadline, self.link.status
            await asyncio.sleep(STATUS_AGE / 50)

    def _receive(self, message):
        if isinstance(message, Ended):
            self._ended.set_result(message)
        else:
            self.outputs.append(message)


def run_job(worker, fields, source=None):
    """The ending and the tokens."""

    async def run():
        async with Client(worker, source) as client:
            client.submit(fields)
            return await client.result(), client.tokens

    return asyncio.run(run())
