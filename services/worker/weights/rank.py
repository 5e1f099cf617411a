"""One rank's part in a `WeightsJob`."""

import logging
import threading
from collections.abc import Callable
from functools import partial

import msgspec
import torch

from baton.engine.config import EngineConfig
from baton.engine.weights.checkpoints import open_original, open_update
from baton.engine.weights.reloader import NewWeights, Reloader
from baton.models.loading.config_files import read_config
from baton.proto import weights as ops
from baton.proto.errors import SetupError
from baton.services.worker.weights.mapped import card_uuid
from baton.services.worker.weights.sleep import SleepStore
from baton.services.worker.weights.staging import Staging

_log = logging.getLogger(__name__)


class RankWeights:
    """Runs one rank's part of each `WeightsJob`.

    The caller sees to it that no step runs from `Close` to `Release`, or while it sleeps.
    """

    def __init__(
        self, reloader: Reloader, config: EngineConfig, hf_overrides: str | None, rank: int
    ) -> None:
        self._reloader, self._config, self._hf_overrides = reloader, config, hf_overrides
        self._rank, self._device = rank, reloader.loader.weights.device
        self.staging = Staging(self._device, reloader.loader.weights.dtype, rank)
        self._opened: tuple[NewWeights, str] | None = None  # and their path
        # Opens the present weights again. None if they came from a trainer.
        self._reopen: Callable[[], NewWeights] | None = partial(open_original, reloader, config)
        self._is_discarded = False

    def execute(self, job: ops.WeightsJob, notify: Callable[[ops.RankDone], None]) -> None:
        """Runs a job, and gives the outcome to `notify`. Call it on the thread that runs steps.

        An operation that leaves the model alone runs beside the steps, on a thread of its own.
        """

        def run() -> None:
            try:
                done = ops.RankDone(job.job, self._rank, self.run(job.operation))
            except Exception as error:  # libraries raise many kinds, and the worker must answer
                if not isinstance(error, SetupError):
                    _log.warning("%s failed: %r", type(job.operation).__name__, error)
                done = ops.RankDone(job.job, self._rank, error=str(error) or repr(error))
            notify(done)

        if isinstance(job.operation, ops.Join | ops.Receive | ops.Map | ops.Open):
            threading.Thread(target=run, daemon=True).start()
        else:
            run()

    def run(self, operation: ops.Operation) -> str:
        """Runs an operation on this thread, and returns its result if it has one."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        match operation:
            case ops.Describe():
                return msgspec.json.encode(self._describe()).decode()
            case ops.Join():
                self.staging.join(operation)
            case ops.Begin():
                self.staging.begin()
            case ops.Receive():
                self.staging.receive(operation)
            case ops.Map():
                self.staging.map(operation)
            case ops.Discard():
                self.staging.discard()
                if operation.leaves_group:
                    self.staging.leave()
            case ops.Open(path=path):
                self._opened = (new := self._open(path) if path else self.staging.seal()), path
                return self._reloader.weights_of(new)
            case ops.Close():
                self._reloader.store.stop_reading()
            case ops.Check():
                self._reloader.check(self._ready()[0])
            case ops.Write():
                self._write(operation.update)
            case ops.Release():
                self._release()
            case ops.Sleep(level=level) if level:
                self._is_discarded |= level == 2
                self._sleep_store().sleep(self._device, keeps_weights=not self._is_discarded)
            case ops.Wake() if isinstance(store := self._reloader.store, SleepStore):
                self._wake(store, operation.tags)
        return ""

    def _describe(self) -> ops.Description:
        config, stored = self._config, read_config(self._reloader.checkpoint.folder)
        quantization = stored.get("quantization_config")
        return ops.Description(
            dtype=str(self._reloader.loader.weights.dtype),
            quantization=str(quantization.get("quant_method")) if quantization else None,
            max_loras=config.max_loras if config.enable_lora else 0,
            max_lora_rank=config.max_lora_rank,
            card=card_uuid(self._device),
        )

    def _open(self, path: str) -> NewWeights:
        return open_update(path, self._reloader, self._config, self._hf_overrides)

    def _ready(self) -> tuple[NewWeights, str]:
        if self._opened is None:
            raise SetupError("no new weights have been opened")
        if isinstance(store := self._reloader.store, SleepStore) and "weights" in store.asleep:
            raise SetupError("the weights are asleep: call /wake_up?tags=weights first")
        return self._opened

    def _write(self, update: ops.Update) -> None:
        new, path = self._ready()
        if self._reloader.weights_of(new) != update.weights:
            raise SetupError("the weights that were opened are not those of the update")
        self._reloader.write(new)
        self._reopen, self._is_discarded = partial(self._open, path) if path else None, False

    def _release(self) -> None:
        opened, self._opened = self._opened, None
        if opened and not opened[1]:
            self.staging.discard()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # what loading has used is for the trainer again
        if not self._reloader.store.resume_reading(self._reloader.identity["target"]):
            raise SetupError("another worker has overwritten the weights that they share")

    def _sleep_store(self) -> SleepStore:
        if not isinstance(store := self._reloader.store, SleepStore):
            raise SetupError(ops.NO_SLEEP_MODE)
        return store

    def _wake(self, store: SleepStore, tags: tuple[ops.MemoryTag, ...]) -> None:
        for tag in store.asleep.intersection(tags):
            store.wake(tag)
        if self._is_discarded and not store.asleep:
            new = self._reopen() if self._reopen else None
            if new is None or self._reloader.weights_of(new) != self._reloader.weights:
                raise SetupError(
                    "level 2 has discarded the weights, and no checkpoint has them: send an "
                    "update, and then call /wake_up again"
                )
            self._reloader.write(new)
            self._is_discarded = False
