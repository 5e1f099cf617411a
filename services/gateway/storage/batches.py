"""Batches in Redis: what clients see of them, and the lease under which one gateway runs each."""

import secrets
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, cast

import msgspec
from msgspec import Struct

from baton.services.common.keys import Tenant
from baton.services.gateway.errors import ApiError, bad_field
from baton.services.gateway.storage import file_scripts as scripts
from baton.services.gateway.storage.files import (
    FILE_PREFIX,
    FULL,
    LIFETIME_SECONDS,
    FileInfo,
    FileStore,
    Item,
    file_object,
    new_id,
    not_found,
)
from baton.services.gateway.tenants import current_tenant

BATCH_PREFIX = "batch_"
WINDOW_SECONDS = 24 * 3600
LEASE_SECONDS = 6
MAX_ACTIVE_BATCHES = 64  # of one key

Ending = Literal["completed", "failed", "expired", "cancelled"]
Status = Literal["validating", "in_progress", "cancelling"] | Ending
# What a save tells the runner. It has "lost" the batch if another has taken the lease.
Outcome = Literal["ok", "cancelled", "expired", "full", "damaged", "lost"]

_TIMES = ("in_progress", "cancelling", "completed", "failed", "expired", "cancelled")


class BatchError(Struct):
    code: str
    message: str
    line: int | None = None
    param: None = None


class BatchErrors(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[BatchError]


class RequestCounts(Struct):
    total: int
    completed: int
    failed: int


class Batch(Struct, kw_only=True):
    id: str
    object: Literal["batch"] = "batch"
    endpoint: str
    input_file_id: str
    completion_window: Literal["24h"] = "24h"
    status: Status
    errors: BatchErrors | None
    output_file_id: str | None
    error_file_id: str | None
    request_counts: RequestCounts
    metadata: dict[str, str] | None
    created_at: int
    expires_at: int
    in_progress_at: int | None
    cancelling_at: int | None
    completed_at: int | None
    failed_at: int | None
    expired_at: int | None
    cancelled_at: int | None


class BatchInfo(Struct, kw_only=True):
    """A batch's sealed `info`. Its field names are part of the stored format."""

    endpoint: str
    metadata: dict[str, str] | None
    tenant: Tenant
    input_file: str
    input_chunks: int
    output_file: str
    error_file: str
    output_seconds: int


class Row(NamedTuple):
    """One line of a batch's output or error file."""

    position: int  # of its request among those of the input
    data: bytes
    is_error: bool


class BatchStore:
    """The batches of the current API key, and the queue of all that one model has to run."""

    def __init__(self, files: FileStore, config_digest: str) -> None:
        self.files = files
        self._queue = files.vault.digest(f"queue {config_digest}")

    async def create(
        self, file_id: str, endpoint: str, metadata: dict[str, str] | None, output_seconds: int
    ) -> Batch:
        file = await self.files.item(FILE_PREFIX, file_id, "input_file_id")
        if file_object(file).purpose != "batch":
            raise bad_field("input_file_id", "must name a file with the purpose `batch`")
        batch_id = new_id(BATCH_PREFIX)
        info = BatchInfo(
            endpoint=endpoint,
            metadata=metadata,
            tenant=current_tenant.get(),
            input_file=file_id,
            input_chunks=file.number("chunks"),
            output_file=new_id(FILE_PREFIX),
            error_file=new_id(FILE_PREFIX),
            output_seconds=output_seconds,
        )
        outcome = await self.files.run(
            scripts.CREATE_BATCH,
            *(batch_id, self._queue, self.files.sealed(batch_id, info)),
            *(file_id, info.output_file, info.error_file),
            *(WINDOW_SECONDS, WINDOW_SECONDS + LIFETIME_SECONDS, MAX_ACTIVE_BATCHES),
        )
        match outcome:
            case b"absent":
                raise not_found(file_id, "input_file_id")
            case b"busy":
                raise ApiError(429, f"A key may have {MAX_ACTIVE_BATCHES} unfinished batches.")
            case b"full":
                raise ApiError(413, FULL, code="storage_full")
        return await self.get(batch_id)

    async def get(self, batch_id: str) -> Batch:
        return self._batch(await self.files.item(BATCH_PREFIX, batch_id))

    async def page(self, after: str, limit: int) -> tuple[list[Batch], bool]:
        return await self.files.page(BATCH_PREFIX, self._batch, after, limit)

    async def cancel(self, batch_id: str) -> Batch:
        await self.get(batch_id)
        await self.files.run(scripts.CANCEL, batch_id)
        batch = await self.get(batch_id)
        if batch.status not in ("cancelling", "cancelled"):
            raise ApiError(400, f"The batch cannot be cancelled: its status is {batch.status}.")
        return batch

    async def claim(self) -> "Lease | None":
        """The lease of one unfinished batch that has no runner, whichever key it belongs to."""
        runner = secrets.token_hex(8)
        claimed = await self.files.run(scripts.CLAIM, "", self._queue, runner, LEASE_SECONDS)
        if claimed and (item := self.files.opened(claimed[0].decode(), claimed[1])):
            return Lease(self.files, item, claimed[2], self._queue, runner)
        return None

    def _batch(self, item: Item) -> Batch:
        info = msgspec.json.decode(item.info, type=BatchInfo)
        sealed = item.fields.get("errors")
        errors = sealed and self.files.vault.unseal(f"{item.id} errors", sealed)
        times: dict[str, Any] = {f"{name}_at": item.number(f"{name}_at") or None for name in _TIMES}
        return Batch(
            id=item.id,
            endpoint=info.endpoint,
            input_file_id=info.input_file,
            status=cast(Status, item.fields["status"].decode()),
            errors=msgspec.json.decode(errors, type=BatchErrors) if errors else None,
            output_file_id=info.output_file if item.number("has_output") else None,
            error_file_id=info.error_file if item.number("has_errors") else None,
            request_counts=RequestCounts(*map(item.number, RequestCounts.__struct_fields__)),
            metadata=info.metadata,
            created_at=item.number("created"),
            expires_at=item.number("deadline"),
            **times,
        )


class Lease:
    """One gateway's right to add to a batch. Use it with `info.tenant` as the current tenant."""

    def __init__(self, files: FileStore, item: Item, bits: bytes, queue: str, runner: str) -> None:
        self.id, self.info = item.id, msgspec.json.decode(item.info, type=BatchInfo)
        self.total = item.number("total")  # 0 until the input has been validated
        self._files, self._bits = files, bits
        self._as_runner = (item.id, queue, runner, self.info.output_file, self.info.error_file)

    def was_answered(self, position: int) -> bool:
        """True if an earlier runner saved the row of this request."""
        byte, bit = divmod(position, 8)
        return byte < len(self._bits) and bool(self._bits[byte] & 0x80 >> bit)

    async def input_chunk(self, index: int) -> bytes:
        """One chunk of the input file, or no bytes past its end."""
        if index >= self.info.input_chunks:
            return b""
        return await self._files.chunk(self.info.input_file, index)

    async def save(self, rows: Sequence[Row], seconds: int = LEASE_SECONDS) -> Outcome:
        """Adds `rows` to the files, and makes the lease last `seconds` from now."""
        args: list[bytes | int] = [seconds, self.total]
        for file, is_error in ((self.info.output_file, False), (self.info.error_file, True)):
            own = [row for row in rows if row.is_error == is_error]
            data = b"".join(row.data for row in own)
            sealed = data and await self._files.sealed_chunk(file, data)
            args += [msgspec.json.encode([row.position for row in own]), sealed, len(data)]
        outcome = await self._files.run(scripts.SAVE, *self._as_runner, *args)
        return cast(Outcome, outcome.decode())

    async def finish(self, ending: Ending, errors: Sequence[BatchError] = ()) -> None:
        files, info = self._files, self.info
        listed = msgspec.json.encode(BatchErrors(data=list(errors)))
        problems = files.vault.seal(f"{self.id} errors", listed) if errors else b""
        infos = (
            files.sealed(file, FileInfo(f"{self.id}_{name}.jsonl", "batch_output"))
            for file, name in ((info.output_file, "output"), (info.error_file, "error"))
        )
        await files.run(
            scripts.FINISH,
            *self._as_runner,
            *(ending, problems, info.input_file, info.output_seconds, *infos),
        )
