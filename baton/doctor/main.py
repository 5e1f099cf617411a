"""Runs `baton doctor`'s checks, each only if those that it builds on have passed."""

import asyncio
import contextlib
import itertools
import sys
from collections.abc import AsyncIterator

from baton.client import printable
from baton.doctor.findings import Finding
from baton.doctor.host import check_host
from baton.doctor.reach import check_worker
from baton.doctor.transfer import Reached, check_pair
from baton.proto.directory import WorkerInfo
from baton.proto.errors import SetupError
from baton.services.common.hosts import HostSettings
from baton.services.common.link import WorkerLink
from baton.services.common.settings import ClusterSettings
from baton.services.directory import Directory
from baton.services.directory.store import check_redis


def run_doctor(cluster: ClusterSettings, hosts: HostSettings) -> None:
    """Prints each finding, and exits with 1 if any check failed."""
    if hosts.nnodes > 1:
        if sum(map(_show, check_host())):
            sys.exit(1)
        from baton.doctor.hosts import check_hosts  # it imports torch

        check_hosts(cluster, hosts, _show)

    async def report() -> int:
        return sum([_show(finding) async for finding in _examine(cluster)])

    sys.exit(min(asyncio.run(report()), 1))


def _show(finding: Finding) -> bool:
    """Prints a finding, and returns True if it is a failure."""
    print(printable(str(finding)), flush=True)
    return finding.remedy is not None


async def _examine(cluster: ClusterSettings) -> AsyncIterator[Finding]:
    for finding in check_host():
        yield finding
    try:
        secret = cluster.secret(create=False)
    except SetupError as error:
        yield Finding("secret", str(error), "Give this command the secret that the services have.")
        return
    source = "given" if cluster.has_explicit_secret else "this user's, which suits loopback only"
    yield Finding("secret", source if secret else "none, as with --insecure")

    try:
        workers = await _listed_workers(cluster)
    except SetupError as error:
        remedy = "Check --redis-url, with its password and rediss:// for TLS, and the firewall."
        yield Finding("Redis", str(error), remedy)
        return
    if not workers:
        remedy = "Give workers this --redis-url and --namespace. They join once they have loaded."
        yield Finding("Redis", "it answers, but lists no worker", remedy)
        return
    yield Finding("Redis", f"workers listed: {len(workers)}")
    if len({info.config_digest for info in workers}) > 1:
        remedy = "Start all with one MODEL and --revision, or give each model a --namespace."
        yield Finding("models", "the workers differ in config.json", remedy)
    elif len({info.weights for info in workers} - {""}) > 1:
        remedy = "Stop those with the wrong weights. `baton status` shows which are on standby."
        yield Finding("models", "the workers differ in weights", remedy)

    with contextlib.ExitStack() as links:
        ready = []
        for info in workers:
            try:
                link = WorkerLink(info.address, cluster.peer_timeout, secret)
            except ValueError as error:
                yield Finding(info.id, str(error), "Correct its --advertise-host.")
                continue
            links.callback(link.close)
            finding = await check_worker(info, link, cluster.peer_timeout)
            yield finding
            if finding.remedy is None and link.alive:
                ready.append(Reached(info, link))
        for sender, receiver in itertools.permutations(ready, 2):
            yield await check_pair(sender, receiver)


async def _listed_workers(cluster: ClusterSettings) -> list[WorkerInfo]:
    check_redis(cluster.redis_url)
    async with contextlib.aclosing(Directory(cluster.redis_url, cluster.namespace)) as directory:
        if (workers := await directory.workers()) is None:
            raise SetupError("it does not run scripts for this user")
    return sorted(workers, key=lambda info: info.id)
