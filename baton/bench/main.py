"""Runs `baton bench`: checks the settings, measures each load level, and reports."""

import asyncio
import gc
import os
import secrets
import signal
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import uvloop
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from baton.bench.driver import Driver, Sample
from baton.bench.loads import Conversation, Load
from baton.bench.report import print_results
from baton.bench.results import VERSION, Results, read_results, summarize
from baton.bench.settings import Level, LoadSettings, Objectives, PaceSettings, ReportSettings
from baton.bench.words import COMMON_WORDS, words_of
from baton.client import Client, ServerError
from baton.models.loading.tokenizer import tokenizer_file
from baton.proto.errors import SetupError
from baton.services.common.limits import allow_many_connections
from baton.settings import ClientSettings


def run_bench(
    url: str,
    server: ClientSettings,
    settings: LoadSettings,
    pace: PaceSettings,
    objectives: Objectives,
    report: ReportSettings,
) -> None:
    # Whatever can be wrong is found before the first request, not after the last.
    levels = pace.levels(traced=settings.trace is not None)
    client, load = Client(url, server.api_key, server.timeout), Load(settings)
    save = _saver(report, inputs=[settings.prompts, settings.trace, report.overlay])
    seed = secrets.randbits(32) if settings.seed is None else settings.seed
    results = Results(
        version=VERSION,
        label=report.label or client.url,
        url=client.url,
        model=server.model or "",
        load=str(load),
        settings=asdict(settings) | {"seed": seed},
        objectives=objectives,
        runs=[],
    )

    async def measure() -> None:
        task = asyncio.current_task()
        assert task is not None
        task.get_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        async with client:
            results.model = results.model or await client.first_model()
            words = _words(settings, results.model)
            driver = Driver(client, results.model, settings)
            await _warm_up(driver)
            gc.freeze()  # a full collection would show as a gap in every stream
            for number, level in enumerate(levels):
                samples, lag = await _run(driver, level, load, words, f"{seed} {number}")
                results.runs.append(summarize(level, samples, objectives, lag))

    allow_many_connections()
    try:
        uvloop.run(measure())
    except asyncio.CancelledError:
        raise SystemExit(128 + signal.SIGTERM) from None
    finally:  # after Ctrl-C or SIGTERM too, the finished levels are kept
        if results.runs:
            print_results(results)
            save(results)
    if unserved := [run for run in results.runs if not run.completed]:
        raise ServerError(f"every request failed at {unserved[0].level}")


def _saver(report: ReportSettings, inputs: list[Path | None]) -> Callable[[Results], None]:
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, [report.json, report.plot]):
        if path.resolve() in taken:
            raise SetupError(f"{path} is named twice, and would be overwritten")
        taken.add(path.resolve())
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise SetupError(f"cannot write {path}: it needs a writable folder and a file's name")
    earlier = [read_results(report.overlay)] if report.overlay else []
    if report.plot:
        from baton.bench.plot import draw

    def save(results: Results) -> None:
        try:
            if report.json:
                results.write(report.json)
            if report.plot:
                draw(report.plot, [results, *earlier])
        except OSError as error:
            raise SetupError(f"cannot write the results: {error}") from error

    return save


def _words(settings: LoadSettings, model: str) -> list[str]:
    source = settings.tokenizer or (model if tokenizer_file(Path(model)) else None)
    return words_of(source) if source and not settings.prompts else COMMON_WORDS


async def _warm_up(driver: Driver) -> None:
    """Sends one unmeasured request, which shows a wrong key or model at once."""
    samples: list[Sample] = []
    await driver.converse(Conversation([[{"role": "user", "content": "Hi"}]], 2), samples.append)
    if error := samples[0].error:
        raise ServerError(error)


async def _run(
    driver: Driver, level: Level, load: Load, words: list[str], seed: str
) -> tuple[list[Sample], float]:
    samples: list[Sample] = []
    columns = [*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()]
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as progress:
        bar = progress.add_task(str(level), total=load.count(level) * load.turns)

        def record(sample: Sample) -> None:
            samples.append(sample)
            progress.advance(bar)

        lag = await driver.run(level, load.conversations(level, words, seed), record)
    return samples, lag
