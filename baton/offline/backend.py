"""Stands in for the router: runs an engine in this process, stepping it on the event loop."""

import asyncio
import itertools
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

from baton.engine.adapters.cache import HeldAdapter
from baton.engine.config import EngineConfig
from baton.engine.engine import Engine
from baton.engine.execution.loading import read_spec
from baton.engine.execution.startup import load_model
from baton.engine.guidance.factory import GuideFactory
from baton.engine.pooling.engine import PoolingEngine
from baton.engine.pooling.startup import load_encoder
from baton.models.encoder_spec import EncoderSpec
from baton.models.loading.hub import Checkpoint
from baton.models.parallel import Shard
from baton.proto.control import Generate, Output
from baton.proto.errors import SetupError
from baton.proto.media import PromptMedia
from baton.proto.sampling import Adapter, Logprob, SamplingParams
from baton.services.router import Admission, ModelLimits, ServingError, Trace, Unfinished
from baton.services.worker.weights.sleep import SleepStore

# Outputs are handed on at this interval: nobody streams them, and detokenizing in bulk is quicker.
READ_SECONDS = 0.05
_ENCODER_JOBS = 256  # enough of the shortest to make a step worth its launch


class EngineBackend:
    """The gateway pipeline's `Backend`, over one engine in this process."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Path, config: EngineConfig) -> None:
        if config.world_size > 1:
            raise SetupError(
                "--tensor-parallel-size, --pipeline-parallel-size and --data-parallel-size "
                "need a server: use `baton up`"
            )
        self.engine: Engine | PoolingEngine
        if isinstance(spec := read_spec(checkpoint, config), EncoderSpec):
            encoder = load_encoder(checkpoint, spec, config, Shard())
            self.engine, self.jobs_a_step = PoolingEngine(encoder, encoder.runner), _ENCODER_JOBS
        else:
            store = SleepStore() if config.enable_sleep_mode else None
            model = load_model(checkpoint, config, Shard(), store)
            guides = GuideFactory(tokenizer, model.spec, config.trust_remote_code)
            self.engine, self.jobs_a_step = Engine(model, config, model.runner, guides), model.rows
        self.refusals: set[str] = set()  # why the model cannot run now
        self.jobs: dict[int, Job] = {}
        self._ids = itertools.count()
        self._stepping: asyncio.Task[None] | None = None

    def limits(self) -> ModelLimits:
        model = self.engine.model
        return ModelLimits(
            model.context,
            model.spec.vocab_size,
            tasks=model.runner.heads.tasks,
            task_refusals=model.runner.heads.refusals,
            packs_inputs=isinstance(self.engine, PoolingEngine),
            features=frozenset(
                self.engine.model.runner.features if isinstance(self.engine, Engine) else ()
            ),
        )

    def generate(
        self,
        prompt: list[int],
        params: SamplingParams,
        n: int,
        admission: Admission,
        media: PromptMedia | None = None,
        only: Unfinished | None = None,
    ) -> "Job":
        admission.weights = self.engine.model.weights
        choices = only.choices if only else tuple(range(n))  # no stream here, so none has output
        job, (items, inputs) = next(self._ids), media or ((), {})
        request = Generate(job=job, prompt=prompt, params=params, choices=choices, media=items)
        return Job(self, request, inputs)

    def read(self, adapter: Adapter) -> Future[HeldAdapter]:
        assert isinstance(self.engine, Engine)
        assert self.engine.adapters is not None
        return self.engine.adapters.read(adapter)

    async def require_idle(self) -> None:
        """Waits for the steps of cancelled requests. Raises ValueError if a request is running."""
        if self._stepping and not self.jobs:
            await self._stepping
        if self.jobs:
            raise ValueError("another thread's requests are still running")

    def keep_stepping(self) -> None:
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step())

    async def _step(self) -> None:
        engine = self.engine
        try:
            while (outputs := engine.step()) is not None or engine.failures:
                now = time.monotonic()
                for output in outputs or ():
                    if job := self.jobs.get(output.job):
                        job.receive(output, now)
                while engine.failures:
                    failed, why = engine.failures.popitem()
                    if job := self.jobs.get(failed):
                        job.fail(ServingError("invalid", why))
                if isinstance(engine, Engine):
                    engine.cache.take_changes()  # only an index needs them, and they would pile up
                await asyncio.sleep(0)
        except Exception as error:
            for job in self.jobs.values():
                job.fail(error)


class Job:
    """The outputs of one prompt's choices, with the interface of `router.Generation`."""

    def __init__(
        self, backend: EngineBackend, request: Generate, inputs: dict[bytes, bytes]
    ) -> None:
        self.cached_tokens = 0
        self.prompt_logprobs: list[Logprob] | None = None
        self.trace = Trace()
        self._backend, self._request, self._inputs = backend, request, inputs
        self._open = set(request.choices)
        self._unread: list[Output] = []
        self._error: Exception | None = None
        self._news, self._next_read = asyncio.Event(), 0.0

    async def __aenter__(self) -> Self:
        backend = self._backend
        if backend.refusals:
            raise ServingError("invalid", min(backend.refusals))
        try:
            seq: Any = backend.engine.sequence_for(self._request, self._inputs)
        except ValueError as error:
            raise ServingError("invalid", str(error)) from error
        backend.jobs[seq.job] = self
        loop = asyncio.get_running_loop()
        backend.engine.submit(seq, lambda: loop.call_soon_threadsafe(backend.keep_stepping))
        backend.keep_stepping()
        return self

    async def __aexit__(self, *_: object) -> None:
        del self._backend.jobs[self._request.job]
        if self._open:
            self._open.clear()
            self._backend.engine.cancel(self._request.job)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Output]:
        while not self._unread:
            if self._error:
                raise self._error
            if not self._open:
                raise StopAsyncIteration
            self._news.clear()
            await self._news.wait()
        outputs, self._unread = self._unread, []
        return outputs

    def stop(self, choice: int) -> None:
        self._open.discard(choice)
        self._backend.engine.cancel(self._request.job, keep=self._open)

    def receive(self, output: Output, now: float) -> None:
        if output.choice not in self._open:
            return
        if output.choice == output.position == 0:
            self.cached_tokens = output.cached_tokens or 0
            self.prompt_logprobs = output.prompt_logprobs
        self._unread.append(output)
        if output.finish:
            self._open.remove(output.choice)
        if output.finish or now > self._next_read:
            self._next_read = now + READ_SECONDS
            self._news.set()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._news.set()
