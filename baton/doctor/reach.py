"""Checks that this host can reach a worker, and finds out why if it cannot."""

import asyncio
import contextlib
from collections.abc import Callable
from urllib.parse import urlsplit

from baton.doctor.findings import Finding
from baton.proto.directory import WorkerInfo
from baton.services.common.link import WorkerLink

_ADVERTISE = "Start it with --advertise-host set to an address that the other hosts reach"


async def check_worker(info: WorkerInfo, link: WorkerLink, seconds: float) -> Finding:
    addresses = [info.address, *info.kv_addresses]
    errors = await asyncio.gather(*(_connect(address, seconds) for address in addresses))
    closed = {_port(a): error for a, error in zip(addresses, errors, strict=True) if error}
    ports = ", ".join(closed)
    if len(closed) == len(addresses):
        remedy = f"{_ADVERTISE}. If that address is right, open ports {ports} in the firewall."
        return Finding(info.id, f"nothing answers at {info.address} ({errors[0]})", remedy)
    if closed:
        remedy = f"Let every service reach port {ports}. --port makes a worker's ports fixed."
        return Finding(info.id, f"port {ports} of {info.address} is blocked", remedy)

    await wait_for(lambda: link.status is not None, seconds)
    if link.status is None:
        remedy = "Give every service the same BATON_CLUSTER_SECRET. If it has that, restart it."
        text = "it takes connections but does not answer: it has another secret, or is frozen"
        return Finding(info.id, text, remedy)
    if link.status.worker != info.id:
        return Finding(info.id, f"{link.status.worker} answers at {info.address}", f"{_ADVERTISE}.")
    if link.status.state == "stalled":
        return Finding(info.id, "its engine has stalled", "Read its log, and restart it.")
    about = f"TP {info.tp}, PP {info.pp}, Baton {info.version}, fingerprint {info.fingerprint[:12]}"
    return Finding(info.id, f"{link.status.state} at {info.address}, {about}")


async def wait_for(condition: Callable[[], object], seconds: float) -> None:
    """Returns when `condition()` holds, or the time is over."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():  # noqa: ASYNC110 (a link has no event)
                await asyncio.sleep(0.02)


def _port(address: str) -> str:
    return address.rpartition(":")[2]


async def _connect(address: str, seconds: float) -> str | None:
    """Tries a TCP connection. Returns why it failed, or None if it succeeded."""
    try:
        parts = urlsplit(address)
        async with asyncio.timeout(seconds):
            _, writer = await asyncio.open_connection(parts.hostname, parts.port)
    except (OSError, ValueError) as error:
        return str(error) or "timed out"
    writer.close()
    return None
