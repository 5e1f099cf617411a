"""The files that clients keep in Redis: in sealed chunks, for one API key, until they expire."""

import contextlib
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from baton.services.common.settings import ClusterSettings
from baton.services.gateway.errors import ApiError
from baton.services.gateway.offload import offload
from baton.services.gateway.storage import file_scripts as scripts
from baton.services.gateway.storage.vault import Vault

FILE_PREFIX = "file-"
LIFETIME_SECONDS = 30 * 24 * 3600
# Redis answers nobody else while it takes or gives a chunk.
CHUNK_BYTES = 2**18
_PAGE_ITEMS = 100
_ID = re.compile(r"[a-z]+[-_][0-9a-f]{32}")

_Listed = TypeVar("_Listed")


class FileObject(Struct, kw_only=True):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: Literal["batch", "batch_output"]
    status: Literal["processed"] = "processed"


class FileInfo(Struct):
    """A file's sealed `info`. Its field names are part of the stored format."""

    filename: str
    purpose: Literal["batch", "batch_output"]


class Item(NamedTuple):
    """A file or a batch as Redis has it. `file_scripts.py` lists the fields."""

    id: str
    info: bytes  # unsealed JSON
    fields: dict[str, bytes]

    def number(self, name: str) -> int:
        return int(self.fields.get(name, 0))


def new_id(prefix: str) -> str:
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"


def not_found(item_id: str, param: str | None = None) -> ApiError:
    message = f"There is no {item_id[:80]!r}. It may have expired, or belong to another key."
    return ApiError(404, message, param=param)


FULL = "The space for files is used up. Delete some, or raise the gateway's --file-store-mb."
DAMAGED = "Part of a file is no longer in Redis."


class FileStore:
    """The current API key's files, and the items that batches are made of.

    All items together take at most `capacity` bytes, and those of one key `share` of that. Nothing
    is dropped to make room: a write that does not fit is refused.
    """

    def __init__(self, cluster: ClusterSettings, capacity: int, share: float) -> None:
        self.vault = Vault(cluster, f"files {scripts.FORMAT_VERSION}")
        self._limits = capacity, str(share)

    async def run(self, script: bytes, item_id: str, *args: bytes | str | int) -> Any:
        """Runs one of `file_scripts` for the current key. Raises a 503."""
        return await self.vault.run(script, item_id, self.vault.owner(), *self._limits, *args)

    async def item(self, prefix: str, item_id: str, param: str | None = None) -> Item:
        """The current key's item of the kind `prefix`. Raises a 404."""
        is_id = item_id.startswith(prefix) and _ID.fullmatch(item_id)
        if is_id and (item := self.opened(item_id, await self.run(scripts.GET, item_id))):
            return item
        raise not_found(item_id, param)

    async def page(
        self,
        prefix: str,
        make: Callable[[Item], _Listed | None],
        after: str,
        limit: int,
        *,
        ascending: bool = False,
    ) -> tuple[list[_Listed], bool]:
        """`make` of the items after an id, which need no longer exist, and whether more follow."""
        command = "ZRANGEBYLEX" if ascending else "ZREVRANGEBYLEX"
        first, last = (prefix, prefix + "~") if ascending else (prefix + "~", prefix)
        if after and not (after.startswith(prefix) and _ID.fullmatch(after)):
            raise not_found(after, "after")
        found: list[_Listed] = []
        while len(found) <= limit:
            bounds = f"({after or first}", f"({last}"
            rows = await self.run(scripts.LIST, "", command, *bounds, _PAGE_ITEMS)
            items = filter(None, (self.opened(name.decode(), fields) for name, fields in rows))
            found += filter(None, map(make, items))
            if len(rows) < _PAGE_ITEMS:
                break
            after = rows[-1][0].decode()
        return found[:limit], len(found) > limit

    def sealed(self, item_id: str, info: object) -> bytes:
        return self.vault.seal(f"{self.vault.owner()} {item_id}", msgspec.json.encode(info))

    def opened(self, item_id: str, flat: list[bytes]) -> Item | None:
        """The item with these names and values, or None unless a gateway sealed it."""
        fields = {name.decode(): value for name, value in zip(flat[::2], flat[1::2], strict=True)}
        if "info" not in fields:
            return None
        info = self.vault.unseal(f"{fields['owner'].decode()} {item_id}", fields["info"])
        return None if info is None else Item(item_id, info, fields)

    async def chunk(self, file_id: str, index: int) -> bytes:
        """One chunk of a file whose owner has been checked. Raises a 404 if it is gone."""
        sealed = await self.run(scripts.READ, file_id, index)
        data = await offload(lambda: self.vault.unseal(file_id, sealed), len(sealed))
        if data is None:
            raise ApiError(404, DAMAGED)
        return data

    async def sealed_chunk(self, file_id: str, data: bytes) -> bytes:
        return await offload(lambda: self.vault.seal(file_id, data), len(data))

    @contextlib.asynccontextmanager
    async def upload(self, seconds: int) -> AsyncIterator["Upload"]:
        """A new file, which is removed unless it is published within `seconds`."""
        upload = Upload(self, seconds)
        try:
            yield upload
        except Exception:
            with contextlib.suppress(ApiError):
                await self.delete(upload.id)
            raise

    async def delete(self, file_id: str) -> None:
        await self.run(scripts.DELETE, file_id)

    async def aclose(self) -> None:
        await self.vault.aclose()


class Upload:
    """A file that is being written, and is not listed yet."""

    def __init__(self, files: FileStore, seconds: int) -> None:
        self.id = new_id(FILE_PREFIX)
        self._files, self._seconds = files, seconds
        self._buffer, self._chunks = bytearray(), 0

    async def write(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) > CHUNK_BYTES:
            await self._store_chunk()

    async def publish(self, info: FileInfo, lifetime: int) -> FileObject:
        await self._store_chunk()
        files = self._files
        fields = await files.run(scripts.PUBLISH, self.id, files.sealed(self.id, info), lifetime)
        if (item := files.opened(self.id, fields)) is None:
            raise ApiError(503, DAMAGED)
        return file_object(item)

    async def _store_chunk(self) -> None:
        data = bytes(self._buffer[:CHUNK_BYTES])
        del self._buffer[:CHUNK_BYTES]
        sealed = await self._files.sealed_chunk(self.id, data)
        outcome = await self._files.run(
            scripts.WRITE, self.id, self._chunks, sealed, len(data), self._seconds
        )
        if outcome == b"full":
            raise ApiError(413, FULL, code="storage_full")
        if outcome != b"ok":
            raise ApiError(503, DAMAGED)
        self._chunks += 1


def file_object(item: Item) -> FileObject:
    info = msgspec.json.decode(item.info, type=FileInfo)
    return FileObject(
        id=item.id,
        bytes=item.number("bytes"),
        created_at=item.number("created"),
        expires_at=item.number("expires"),
        filename=info.filename,
        purpose=info.purpose,
    )
