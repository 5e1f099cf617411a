import contextlib
import dataclasses
import itertools
import json
import os
import re

import httpx
import psutil
import torch

from baton.engine.execution.loading import load_weights
from baton.engine.execution.pool_size import reserved_bytes
from baton.models.loading.hub import fetch_checkpoint
from baton.models.loading.store import WeightStore
from tests import ROOT
from tests.services.launcher.launcher import Launcher
from tests.support.cluster import START_SECONDS, clean_environment, wait_for


class Up(Launcher):
    """`baton up` with a prefill and a decode worker, which hand over every prompt."""

    def __init__(self, folder, model, *flags, env=(), **options):
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        env = clean_environment(PYTHONPATH=path, **dict(env))
        flags = ("--prefill", 1, "--decode", 1, "--local-prefill-below", 0, *flags)
        super().__init__(folder, model, *flags, env=env, **options)

    @property
    def http(self):
        return httpx.Client(base_url=self.wait_ready(), timeout=120, trust_env=False)

    def workers(self):
        with self.http as http:
            return http.get("/admin/workers").raise_for_status().json()["workers"]

    def pids(self, name):
        return [int(pid) for pid in re.findall(rf"started {name}, pid (\d+)", self.log())]

    def kill(self, name):
        psutil.Process(self.pids(name)[-1]).kill()

    def wait_for_lives(self, prefill, decode):
        """Until the workers have started so many times, and both serve."""

        def serving():
            lives = self.pids("prefill-0"), self.pids("decode-0")
            ready = {row["pid"] for row in self.workers() if row["state"] == "ready"}
            return [*map(len, lives)] == [prefill, decode] and ready == {p[-1] for p in lives}

        wait_for(serving, START_SECONDS, self.log)

    @contextlib.contextmanager
    def stream(self, prompt, count):
        """The lines of an answer that has begun."""
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "return_token_ids": True}
        with self.http as http, http.stream("POST", "/v1/completions", json=body) as reply:
            lines = reply.raise_for_status().iter_lines()
            yield itertools.chain([next(lines)], lines)

    def tokens(self, prompt, count):
        with self.stream(prompt, count) as lines:
            return tokens_in(lines)


def tokens_in(lines):
    chunks = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
    return [token for chunk in chunks for token in chunk["choices"][0].get("token_ids") or ()]


def weights_on(store, model, config):
    """By name, all that a model takes from `store`."""
    taken = {}

    class Noting(WeightStore):
        open = store.open

        def get(self, name, make):
            taken[name] = store.get(name, make)
            return taken[name]

    checkpoint = fetch_checkpoint(str(model), weights=True)
    reserved_bytes(load_weights(checkpoint, config, Noting()))  # each load has its own stream
    return taken


def assert_same_weights(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        for pair in zip(ours[name], theirs[name], strict=True):
            for own, other in zip(*map(_fields, pair), strict=True):
                if isinstance(own, torch.Tensor):
                    torch.testing.assert_close(own, other, rtol=0, atol=0)
                else:
                    assert own == other, name


def _fields(weight):
    is_packed = dataclasses.is_dataclass(weight)
    return [getattr(weight, f.name) for f in dataclasses.fields(weight)] if is_packed else [weight]
