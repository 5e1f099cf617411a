"""The kinds of worker that a plan chooses among: estimated for a card, or measured in a fleet."""

import asyncio
import itertools
from dataclasses import dataclass
from statistics import fmean

from msgspec import Struct

from baton.client import admin_client
from baton.engine.scheduling.step_meter import StepMeter, StepSize, step_seconds
from baton.plan.cards import Card
from baton.plan.roofline import Roofline
from baton.plan.settings import PlanSettings
from baton.plan.shape import ModelShape
from baton.plan.worker import WorkerModel
from baton.proto.control import Load
from baton.proto.errors import SetupError
from baton.services.router.balance.forecast import Forecast, Prompt, Workload
from baton.services.router.balance.traffic import Targets
from baton.services.router.balance.window import mean_rates

HOST_CARDS = 8  # a larger worker is tried only if no smaller one fits
ENOUGH = 0.9  # of the requests
_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Option:
    """A kind of worker, and how many of them the cards make."""

    worker: WorkerModel
    count: int
    tp: int = 1

    @property
    def flags(self) -> str:
        """The flags of `baton up` that make such workers, each after a space."""
        flags = f" --tensor-parallel-size {self.tp}" * (self.tp > 1)
        replicas = self.worker.replicas
        return flags + f" --data-parallel-size {replicas} --enable-expert-parallel" * (replicas > 1)

    def most_requests(self, input_tokens: int, output_tokens: int, targets: Targets) -> float:
        """The highest rate at which the balancer's forecast has the objectives met, or else 0."""
        worker, context = self.worker, input_tokens + output_tokens / 2
        meter, chunks = StepMeter(worker.limits), (0, 512, 1024, worker.limits.step_tokens)
        batch = min(worker.limits.rows, worker.limits.pool_tokens / context)
        for part, length, tokens in itertools.product((0.1, 0.3, 0.6), (0.5, 1.5), chunks):
            decodes, keys = max(round(part * batch), 1), length * context
            size = StepSize(decodes, decodes * keys, tokens, tokens * keys / 2)
            meter.add(size, worker.step_seconds([size] * worker.replicas), 0)
        prompts = (Prompt(1, input_tokens, input_tokens),)
        load = Workload(1, prompts, output_tokens, context, context)
        forecast = Forecast(load, meter.rates(0), targets, worker.transfer_rate)
        rates = (10**4 * 0.96**power for power in range(400))
        workers = self.count * worker.replicas
        return next((r for r in rates if forecast.scaled(r).best_share(workers) >= ENOUGH), 0)


def rooflines(
    model: ModelShape, card: Card, settings: PlanSettings, longest: int
) -> list[Roofline]:
    """The ways to make a worker, smallest first. Some may not hold `longest` tokens."""
    sizes = [size for size in (1 << power for power in range(7)) if size <= settings.cards]
    tps = [size for size in sizes if size <= model.most_ranks]
    if chosen := settings.tensor_parallel_size:
        if chosen > (most := min(settings.cards, model.most_ranks)):
            raise SetupError(f"--tensor-parallel-size can be at most {most} with these --cards")
        tps, sizes = [chosen], [chosen * size for size in sizes if chosen * size <= settings.cards]
    found: list[Roofline] = []
    for size in sizes:
        if size > HOST_CARDS and any(each.context >= longest for each in found):
            break
        found += [Roofline(model, card, size)] if size in tps else []
        if model.routed_parameters:
            shared = [Roofline(model, card, tp, size // tp) for tp in tps if tp < size]
            found += [each for each in shared if each.context >= longest][:1] or shared[:1]
    return found


class _Worker(Load, kw_only=True):
    state: str
    role: str


class _Workers(Struct):
    workers: list[_Worker]


def measured_worker(url: str, admin_key: str | None) -> WorkerModel:
    """An average worker of the fleet at `url`."""

    async def fetch() -> list[_Worker]:
        async with admin_client(url, admin_key, _TIMEOUT_SECONDS) as client:
            return (await client.get("/admin/workers", _Workers)).workers

    workers = [each for each in asyncio.run(fetch()) if each.state == "ready"]
    if (rates := mean_rates([(each.role, each.rates) for each in workers if each.rates])) is None:
        raise SetupError(
            f"the workers at {url} have not measured both prompts and answers yet: send them some "
            "load, as with `baton bench`"
        )
    links = [each.transfer_rate for each in workers if each.transfer_rate]
    return WorkerModel(
        limits=rates,
        step_seconds=lambda sizes: step_seconds(rates, sizes[0]),
        context=rates.pool_tokens - 2 * WorkerModel.block_size,
        transfer_rate=fmean(links) if links else float("inf"),
    )
