"""New weights, sleeping and waking for an engine in this process."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from torch import Tensor

from baton.engine.config import EngineConfig
from baton.engine.engine import Engine
from baton.offline.backend import EngineBackend
from baton.proto import weights as ops
from baton.services.gateway.api.training.bodies import Init, Transfer
from baton.services.worker.weights.rank import RankWeights

_ASLEEP = "the model is asleep: call wake_up()"
_MIXED = "an update failed halfway, so the model needs new weights"


class LocalWeights:
    """Does what a worker's `WeightsControl` does. Use it on the engine's event loop."""

    def __init__(
        self, backend: EngineBackend, config: EngineConfig, hf_overrides: str | None
    ) -> None:
        if not isinstance(backend.engine, Engine):
            raise ValueError("an encoder can neither sleep nor take new weights")
        self._backend, self._engine = backend, backend.engine
        self._rank = RankWeights(self._engine.model.reloader, config, hf_overrides, 0)
        self._asleep: set[ops.MemoryTag] = set()

    async def join(self, request: Mapping[str, Any]) -> None:
        if terms := msgspec.convert(request, Init).init_info.operation(None):
            self._rank.run(terms)

    async def begin(self) -> None:
        self._rank.run(ops.Begin())

    async def add(self, request: Mapping[str, Any] | Iterable[tuple[str, Tensor]]) -> None:
        if not isinstance(request, Mapping):
            self._rank.staging.add(request)
        elif "update_info" not in request:  # a state dict
            self._rank.staging.add(request.items())
        elif "weights" in request["update_info"]:  # vLLM's backend "inproc"
            self._rank.staging.add(request["update_info"]["weights"])
        else:
            sent = msgspec.convert(request, Transfer).update_info.operation()
            is_mapped = isinstance(sent, ops.Map)
            self._rank.run(
                msgspec.structs.replace(sent, releasing_ranks=(0,)) if is_mapped else sent
            )

    async def update(self, path: str) -> str:
        """Loads new weights from a checkpoint, or with no path from what `add` has been given."""
        await self._backend.require_idle()
        try:
            weights = self._rank.run(ops.Open(0, path))
            self._rank.run(ops.Check(0))
            self._backend.refusals.add(_MIXED)
            self._rank.run(ops.Write(0, ops.Update(weights, 0, "")))
            self._engine.adopt_weights()
            self._backend.refusals.remove(_MIXED)
        finally:
            self._rank.run(ops.Release(0))
        return f"fp_{weights[:16]}"

    async def sleep(self, level: int) -> None:
        if level not in (1, 2):
            raise ValueError("level must be 1 or 2")
        await self._backend.require_idle()
        self._engine.move_blocks()
        self._engine.reset_caches()
        self._rank.run(ops.Sleep(level, "wait"))
        self._asleep = {"weights", "kv_cache"}
        self._backend.refusals.add(_ASLEEP)

    async def wake(self, tags: Iterable[str] | None) -> None:
        wake = msgspec.convert({"tags": list(tags)}, ops.Wake) if tags else ops.Wake()
        self._rank.run(wake)
        self._asleep.difference_update(wake.tags)
        if not self._asleep:
            self._backend.refusals.discard(_ASLEEP)
