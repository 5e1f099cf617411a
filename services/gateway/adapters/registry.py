"""Maps names to LoRA adapters. Workers keep no such map: each request says what to load."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from typing import Self

from baton.proto.errors import SetupError
from baton.proto.sampling import Adapter
from baton.services.directory.store import RedisUnavailableError
from baton.services.gateway.adapters.table import EXCHANGE_SECONDS, Record, SharedTable
from baton.services.gateway.errors import ApiError, bad_field
from baton.services.router import Router, ServingError

MAX_ADAPTERS = 4096
LOAD_SECONDS = 600  # loading may mean a download on every worker

_log = logging.getLogger(__name__)


class AdapterRegistry(Mapping[str, Adapter]):
    """The adapters in service, by name. An async context manager; lookups never wait."""

    def __init__(self, table: SharedTable, router: Router, configured: dict[str, Adapter]) -> None:
        self._table, self._router = table, router
        # Those of --lora-modules: served here, but shared only once workers have loaded them.
        self._unverified = configured

    async def __aenter__(self) -> Self:
        with contextlib.suppress(RedisUnavailableError):
            await self._table.exchange()
        self._drop_overridden()
        self._syncing = asyncio.create_task(self._table.keep_in_sync())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._syncing.cancel()
        await asyncio.wait([self._syncing])
        await self._table.aclose()

    def __getitem__(self, name: str) -> Adapter:
        if adapter := self._unverified.get(name) or self._table.records[name].adapter:
            return adapter
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(
            sorted(name for name in {*self._unverified, *self._table.records} if name in self)
        )

    def __len__(self) -> int:
        return sum(1 for _ in self)

    @property
    def ready(self) -> bool:
        """True once the adapters of --lora-modules have been verified."""
        return not self._unverified

    async def verify_configured(self) -> None:
        """Has the first workers load --lora-modules. Raises SetupError if they refuse one."""
        while self._unverified and not self._router.ready:  # noqa: ASYNC110 (nothing to await)
            await asyncio.sleep(EXCHANGE_SECONDS)
        for name, adapter in list(self._unverified.items()):
            if (old := self._table.records.get(name)) and old.adapter == adapter:
                continue
            try:
                await self._ask_workers(adapter)
            except ServingError as error:
                able = any(worker.adapters is not None for worker in self._router.workers())
                if able and error.kind == "invalid":
                    raise SetupError(f"--lora-modules: {name}: {error}") from error
                _log.warning("--lora-modules: %r could not be tried: %s", name, error)
        self._drop_overridden()  # another gateway may have refilled Redis meanwhile
        for name, adapter in self._unverified.items():
            old = self._table.records.get(name, Record(0, None))
            if (old.adapter, old.flagged) != (adapter, adapter.digest):
                self._table.merge({name: Record(old.stamp + 1, adapter, adapter.digest)})
        if self._unverified:  # once this gateway is ready, the others serve them too
            await self._table.propagate()
        self._unverified = {}

    async def load(self, name: str, adapter: Adapter, *, replace: bool) -> None:
        await self._catch_up()
        self._check_free(name, replace)
        try:
            await self._ask_workers(adapter)
            self._check_free(name, replace)  # the name may have been taken meanwhile
        except (ServingError, ApiError):
            await self._release(adapter)
            raise
        await self._set(name, adapter)

    async def unload(self, name: str) -> None:
        await self._catch_up()
        if name not in self:
            raise ApiError(404, f"There is no adapter {name!r}.", param="lora_name")
        await self._set(name, None)

    def _drop_overridden(self) -> None:
        """Drops the adapters of --lora-modules that an operator has since unloaded or replaced.

        A gateway that restarts with the same flag must not undo that.
        """
        for name, record in self._table.records.items():
            if name in self._unverified and self._unverified[name].digest == record.flagged:
                if record.adapter and record.adapter.digest == record.flagged:
                    continue
                del self._unverified[name]
                _log.warning("--lora-modules: %r has since been unloaded or replaced", name)

    async def _catch_up(self) -> None:
        if not self.ready:
            raise ApiError(503, "Waiting for workers.")
        try:
            await self._table.exchange()
        except RedisUnavailableError:
            raise ApiError(503, "Redis is away, so other gateways could not be told.") from None

    def _check_free(self, name: str, replace: bool) -> None:
        if name in self and not replace:
            raise bad_field("lora_name", f"{name!r} has already been loaded; set `load_inplace`")
        if name not in self and len(self) >= MAX_ADAPTERS:
            raise bad_field("lora_name", f"there may be {MAX_ADAPTERS} adapters at most")

    async def _ask_workers(self, adapter: Adapter) -> None:
        try:
            async with asyncio.timeout(LOAD_SECONDS):
                await self._router.broadcast_command("load-adapter", adapter)
        except TimeoutError:
            raise ServingError("unavailable", f"loading took over {LOAD_SECONDS} s") from None

    async def _set(self, name: str, adapter: Adapter | None) -> None:
        old = self._table.records.get(name, Record(0, None))
        stamp = max(time.time_ns() // 10**6, old.stamp + 1)
        self._table.merge({name: Record(stamp, adapter, old.flagged)})
        await self._table.propagate()
        if old.adapter:
            await self._release(old.adapter)

    async def _release(self, adapter: Adapter) -> None:
        """Tells workers to unload `adapter` if no name uses it.

        A worker that misses this evicts the adapter when it needs the slot.
        """
        if all(other.digest != adapter.digest for other in self.values()):
            with contextlib.suppress(ServingError):
                await self._router.broadcast_command("unload-adapter", adapter)
