"""Answers OpenAI requests in this process."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from baton.engine.config import EngineConfig
from baton.models.loading.hub import fetch_checkpoint
from baton.models.loading.overrides import overridden
from baton.offline.backend import EngineBackend
from baton.proto.errors import SetupError
from baton.services.common.settings import GatewaySettings, MediaSettings
from baton.services.gateway.adapters.names import named_adapters
from baton.services.gateway.api.formatter import Formatter
from baton.services.gateway.api.openai.batches.lines import prepare_body
from baton.services.gateway.pipeline import load_pipeline
from baton.services.gateway.request import Json
from baton.services.gateway.run import Run
from baton.settings import OfflineSettings

PREPARING = 16  # requests that are tokenized, or have their grammar compiled, at once

_Item = TypeVar("_Item")


class LocalPipeline:
    """A pipeline over a local engine. Make and use it on one event loop, which runs the model."""

    def __init__(self, model: str, settings: OfflineSettings, config: EngineConfig) -> None:
        real = config.load_format != "dummy"
        checkpoint = fetch_checkpoint(model, settings.revision, weights=real)
        source = checkpoint = overridden(checkpoint, settings.hf_overrides)
        if settings.tokenizer is not None and settings.tokenizer != model:
            source = fetch_checkpoint(settings.tokenizer, weights=False)
        text = GatewaySettings(
            served_model_name=settings.served_model_name,
            chat_template=settings.chat_template,
            trust_remote_code=config.trust_remote_code,
            language_model_only=config.language_model_only,
            logprobs_mode=settings.logprobs_mode,
            tool_call_parser=settings.tool_call_parser,
            reasoning_parser=settings.reasoning_parser,
            **{name: getattr(settings, name) for name in vars(MediaSettings())},
        )
        adapters = named_adapters(settings.lora_modules, text.model_names(model))
        config = dataclasses.replace(config, enable_lora=bool(adapters))
        self.backend = EngineBackend(checkpoint, source.folder, config)
        for name, adapter in adapters.items():
            try:
                self.backend.read(adapter).result()
            except SetupError as error:
                raise SetupError(f"--lora-modules: {name}: {error}") from error
        self.pipeline = load_pipeline(checkpoint, settings.tokenizer, text, self.backend, adapters)
        self._preparing = asyncio.Semaphore(PREPARING)

    async def prepare(self, url: str, fields: Json) -> tuple[Run, Formatter]:
        async with self._preparing:
            return await prepare_body(self.pipeline, url, fields)

    async def each(
        self, items: Iterable[_Item], work: Callable[[_Item], Awaitable[None]], total: int | None
    ) -> None:
        """Runs `work` on enough items at once to fill the engine.

        `total` turns on a progress bar.
        """
        console, left = Console(stderr=True), iter(items)
        hidden = total is None or not (console.is_terminal or console.is_jupyter)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())

        async def consume() -> None:
            for item in left:
                await work(item)
                progress.advance(bar)

        with Progress(*columns, console=console, disable=hidden) as progress:
            bar = progress.add_task("Generating", total=total)
            tasks = [asyncio.create_task(consume()) for _ in range(2 * self.backend.jobs_a_step)]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
