"""A cluster whose workers each span two hosts, which are network namespaces joined by a veth pair.

Host 0 is the namespace of the test itself, with Redis and the gateway. So the test must run in a
new one: `run_in_new_network` starts pytest there.
"""

import itertools
import os
import secrets
import shutil
import socket
import subprocess
import sys

import psutil
import pytest

from baton.services.common.processes import free_port, python_module
from baton.services.launcher.local_redis import redis_command, wait_until_listening
from tests import ROOT
from tests.support.cluster import START_SECONDS, Cluster, clean_environment, wait_for
from tests.support.forks import ENTER_NETWORK

NEW_NETWORK = ["unshare", "--map-root-user", "--net"]
ADDRESSES = "10.0.0.1", "10.0.0.2"


def run_in_new_network(*pytest_arguments):
    probe = [*NEW_NETWORK, "ip", "link", "add", "type", "veth"]
    if not shutil.which("unshare") or subprocess.run(probe).returncode:
        pytest.skip("needs Linux, iproute2 and leave to make network namespaces")
    command = [*NEW_NETWORK, sys.executable, "-m", "pytest", "-p", "no:cacheprovider"]
    subprocess.run([*command, *map(str, pytest_arguments)], check=True, cwd=ROOT)


class TwoHosts(Cluster):
    """`add_worker` returns the service on host 0. Its `other_host` is the one on host 1."""

    worker_flags = ()  # every worker gets these

    def __init__(self, *arguments, **keywords):
        names = [name for _, name in socket.if_nameindex()]
        assert names == ["lo"], "run this in a new network namespace"
        super().__init__(*arguments, **keywords)
        self.redis_url = self.redis_url.replace("127.0.0.1", ADDRESSES[0])
        self._secret, self._enter = secrets.token_hex(), None
        self.ip(0, "link set lo up")

    def __exit__(self, *exception):
        if self._enter:
            self.ip(0, "link delete eth0")
        super().__exit__(*exception)

    def ip(self, host, words):
        subprocess.run([*(self._enter if host else ()), "ip", *words.split()], check=True)

    def start(self, name, command, env=None):
        return super().start(name, command, env and env | {"BATON_CLUSTER_SECRET": self._secret})

    def start_on(self, host, name, *words):
        """Runs `baton WORDS` on a host."""
        command = [*(self._enter if host else ()), *python_module("baton"), *words]
        return self.start(name, command, clean_environment())

    def start_redis(self, port):
        self._enter = self._enter or self._make_second_host()
        words = ["--bind", "127.0.0.1", ADDRESSES[0], "--protected-mode", "no"]
        service = self.start("redis", [*redis_command(port), *words])
        wait_until_listening(service.process, port)
        return service

    def add_worker(self, role, *flags, spread=True):
        """With `spread` false the worker is on host 0 alone."""
        # The hosts share their processes, so `auto` would choose shared memory.
        flags = ["--kv-connector", "zmq", *flags]
        if not spread:
            return super().add_worker(role, "--host", ADDRESSES[0], *flags)
        flags += [*self.worker_flags, "--nnodes", 2, "--master-addr", ADDRESSES[0]]
        flags += ["--master-port", free_port(ADDRESSES[0])]
        worker = super().add_worker(role, "--host", ADDRESSES[0], *flags)
        words = [role, self.model, "--redis-url", self.redis_url, "--device", "cpu", "--threads", 1]
        words += ["--host", ADDRESSES[1], "--node-rank", 1, *flags]
        worker.other_host = self.start_on(1, f"{role} on host 1", *words)
        worker.other_host.expected = False  # if it ends, so does the worker on host 0
        named = dict(itertools.pairwise(flags))
        worker.replicas = int(named.get("--data-parallel-size", 1))
        return worker

    def wait_ready(self):
        """Waits for every replica too."""
        super().wait_ready()

        def replicas_are_ready():
            ready = {row["pid"] for row in self.workers() if row["state"] == "ready"}
            spread = [each for each in self._workers if each.expected and hasattr(each, "replicas")]
            return all(len(ready & {p.pid for p in ranks_of(w)}) == w.replicas for w in spread)

        self._wait(replicas_are_ready, START_SECONDS)

    def _make_second_host(self):
        holder = super().start("host 1", ["unshare", "--net", "sleep", "infinity"])
        own = os.readlink("/proc/self/ns/net")
        wait_for(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != own)
        self._enter = [*ENTER_NETWORK, str(holder.pid)]
        self.ip(0, f"link add eth0 type veth peer name eth0 netns {holder.pid}")
        for host, address in enumerate(ADDRESSES):
            for words in (
                f"address add {address}/24 dev eth0",
                "link set lo up",
                "link set eth0 up",
            ):
                self.ip(host, words)
        return self._enter


def ranks_of(worker):
    """The processes of a worker that spans both hosts, by global rank."""
    firsts = [psutil.Process(each.pid) for each in (worker, worker.other_host)]
    return [p for first in firsts for p in (first, *sorted(first.children(), key=lambda p: p.pid))]
