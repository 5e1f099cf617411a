"""`baton status`: the workers as a gateway sees them."""

import asyncio
import sys

from msgspec import Struct
from rich.filesize import decimal

from baton.client import Client, admin_client
from baton.proto.control import Load
from baton.tables import print_table

TIMEOUT_SECONDS = 10


class _Worker(Load, kw_only=True):
    id: str
    role: str
    state: str


class _Workers(Struct):
    workers: list[_Worker]


def show_status(url: str, admin_key: str | None) -> None:
    """Prints a table of the workers, and exits with 1 if none is ready."""
    workers = asyncio.run(_fetch(admin_client(url, admin_key, TIMEOUT_SECONDS)))
    print_table([_row(worker) for worker in workers])
    if not any(worker.state == "ready" for worker in workers):
        sys.exit("no worker is ready")


async def _fetch(client: Client) -> list[_Worker]:
    async with client:
        return (await client.get("/admin/workers", _Workers)).workers


def _row(worker: _Worker) -> dict[str, str]:
    drafted = worker.draft_tokens
    return {
        "worker": worker.id,
        "role": worker.role,
        "state": worker.state,
        "running": f"{worker.running:,}",
        "waiting": f"{worker.waiting:,}",
        "blocks\nheld": f"{worker.blocks_held:,}/{worker.blocks_total:,}",
        "prefilled\ntokens": f"{worker.prefill_tokens:,}",
        "generated\ntokens": f"{worker.generated_tokens:,}",
        "KV\nreceived": decimal(worker.kv_bytes_received),
        "preempted": f"{worker.preemptions:,}",
        "drafts\naccepted": f"{worker.accepted_tokens / drafted:.0%}" if drafted else "-",
    }
