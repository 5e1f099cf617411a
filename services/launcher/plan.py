"""Divides one host's cores, cards and GPU memory among its workers. It does no I/O."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from baton.engine.config import EngineConfig
from baton.engine.memory import GB
from baton.proto.control import WorkerRole
from baton.proto.errors import SetupError
from baton.services.common.settings import GatewaySettings, WorkerSettings

WORKING_BYTES = 4 * GB  # a CUDA context, activations and graphs
SMALL_STEP_TOKENS = 2048  # the token budget of a worker with less, to leave room for KV
# The ratio in which workers on one card divide its spare memory. A prefill worker holds a prompt's
# KV only until it is sent, and the others hold it for the whole answer.
KV_PARTS: dict[WorkerRole, int] = {"prefill": 1, "decode": 4, "both": 4, "encode": 0}
GATEWAY_CHUNKS = 20_000  # a second, that one gateway process sends
CARD_TOKENS = 80_000  # a second, about, that an H100 would make with a billion active parameters
MOST_GATEWAYS_A_CARD, CORES_A_GATEWAY = 4, 4


@dataclass(frozen=True)
class WorkerPlan:
    """The settings that one worker will be started with."""

    role: WorkerRole
    settings: WorkerSettings
    engine: EngineConfig
    own_share: bool = False  # True if its role has its own --gpu-memory-utilization
    dealt_cores: bool = False  # True if the launcher chose its --threads

    @property
    def ranks(self) -> int:
        return self.engine.world_size

    @property
    def placement(self) -> str:
        engine = self.engine
        where = f"cards {engine.gpus} (memory share {engine.gpu_memory_utilization:.2f}), "
        sizes = f"TP {engine.tensor_parallel_size}, PP {engine.pipeline_parallel_size}"
        sizes += f", DP {engine.data_parallel_size}" if engine.data_parallel_size > 1 else ""
        return f"{where if engine.gpus else ''}{sizes}, CPU threads {engine.threads}"

    def with_engine(self, **changes: Any) -> "WorkerPlan":
        return replace(self, engine=replace(self.engine, **changes))


def count_replicas(workers: Sequence[WorkerPlan]) -> int:
    """Number of workers that a gateway will see: each data-parallel replica joins as one."""
    return sum(worker.engine.data_parallel_size for worker in workers)


def check_minimums(workers: Sequence[WorkerPlan], gateway: GatewaySettings) -> None:
    for role, least in (("prefill", gateway.min_prefill), ("decode", gateway.min_decode)):
        if count_replicas([each for each in workers if each.role in (role, "both")]) < least:
            raise SetupError(f"--min-{role} {least} is more than the workers that would run")


def enough_gateways(cards: int, active_parameters: int, cores: int) -> int:
    """How many gateway processes keep up with the tokens that `cards` make."""
    tokens = cards * CARD_TOKENS * 10**9 / max(active_parameters, 1)
    most = min(MOST_GATEWAYS_A_CARD * cards, cores // CORES_A_GATEWAY)
    return max(min(math.ceil(tokens / GATEWAY_CHUNKS), most), 1)


def check_determinism(workers: Sequence[WorkerPlan]) -> None:
    """Raises SetupError if an answer under --deterministic would depend on the worker."""
    engines = [worker.engine for worker in workers if worker.role != "encode"]
    if not any(engine.deterministic for engine in engines):
        return
    for name in ("deterministic", "tensor_parallel_size", "enable_expert_parallel", "dtype"):
        if len({getattr(engine, name) for engine in engines}) > 1:
            raise SetupError(
                f"--deterministic needs the same --{name.replace('_', '-')} in all workers"
            )


def share_cores(workers: Sequence[WorkerPlan], cores: int) -> list[WorkerPlan]:
    """Sets --threads where it was not given, dividing the unclaimed cores evenly among ranks.

    Any remainder goes to the last workers.
    """
    left = cores - sum(worker.engine.threads or 0 for worker in workers)
    unset = sum(worker.ranks for worker in workers if worker.engine.threads is None)
    planned = []
    for worker in workers:
        if worker.engine.threads is None:
            threads = max(1, left // unset) * worker.ranks
            left, unset = left - threads, unset - worker.ranks
            worker = replace(worker.with_engine(threads=threads), dealt_cores=True)
        planned.append(worker)
    return planned


def pooled_cores(workers: Sequence[WorkerPlan], cores: int) -> tuple[list[int], int]:
    """The indices of the workers that may use each other's idle cores, and their core count."""
    pooled = [
        index
        for index, worker in enumerate(workers)
        if worker.dealt_cores and worker.ranks == 1 and not worker.engine.cards
    ]
    others = [worker for index, worker in enumerate(workers) if index not in pooled]
    return pooled, cores - sum(worker.engine.threads or 0 for worker in others)


def deal_cards(
    workers: Sequence[WorkerPlan], count: int, reserved: Collection[int] = ()
) -> list[WorkerPlan]:
    """Sets each GPU worker's --gpus. Workers share a card only if it is the only one or named."""
    if not count:  # the workers will use the CPU, or fail with their own message
        return list(workers)
    chosen = [_chosen_cards(worker, count) for worker in workers]
    free = [
        card for card in range(count) if not any(card in cards for cards in (*chosen, reserved))
    ]
    unplaced = [
        index
        for index, worker in enumerate(workers)
        if worker.engine.device in ("auto", "cuda") and not chosen[index]
    ]
    needed = sum(workers[index].ranks for index in unplaced)
    if count == 1 and not reserved:
        free = [0] * needed
    if needed > len(free):
        sharing = ', or say which cards they share, as in --decode-args "--gpus 1"'
        raise SetupError(
            f"the workers need {needed} cards, one a rank, and {len(free)} of {count} are free: "
            f"start fewer{'' if reserved else sharing}"
        )
    # Workers with the most ranks go first, to get aligned runs of cards, which are linked best.
    for index in sorted(unplaced, key=lambda index: -workers[index].ranks):
        chosen[index], free = free[: workers[index].ranks], free[workers[index].ranks :]
    return [
        worker.with_engine(
            device="auto" if worker.engine.device == "auto" else "cuda",
            gpus=",".join(map(str, cards)),
        )
        if cards
        else worker
        for worker, cards in zip(workers, chosen, strict=True)
    ]


def _chosen_cards(worker: WorkerPlan, count: int) -> list[int]:
    """The cards that the worker's own flags name, if any."""
    named = re.fullmatch(r"cuda:([0-9]+)", worker.engine.device)
    cards = [int(named[1])] if named else worker.engine.cards
    if cards and max(cards) >= count:
        raise SetupError(f"there is no cuda:{max(cards)}: the cards are 0 to {count - 1}")
    return [(cards[0] + rank) % count for rank in range(worker.ranks)] if named else cards


def sharing_groups(workers: Sequence[WorkerPlan]) -> list[list[int]]:
    """Groups of workers, by index, that have the same single card and the same weights."""
    groups: dict[tuple[int, str], list[int]] = {}
    for index, engine in enumerate(worker.engine for worker in workers):
        may_share = workers[index].role != "encode" and not engine.enable_sleep_mode
        if len(engine.cards) == 1 and may_share:
            groups.setdefault((engine.cards[0], engine.weights_form), []).append(index)
    return [group for group in groups.values() if len(group) > 1]


def share_cards(
    workers: Sequence[WorkerPlan], weight_bytes: Sequence[int], card_bytes: Sequence[int]
) -> list[WorkerPlan]:
    """Divides each card's --gpu-memory-utilization among the workers that were assigned to it.

    A worker has one share for all of its cards, so it gets the smallest.
    """
    shares = [worker.engine.gpu_memory_utilization for worker in workers]
    for card, size in enumerate(card_bytes):
        on_card = {i: worker for i, worker in enumerate(workers) if card in worker.engine.cards}
        if len(on_card) > 1:
            for index, share in _divide(card, size, on_card, weight_bytes).items():
                shares[index] = min(shares[index], share)
    planned = []
    for worker, share, weights in zip(workers, shares, weight_bytes, strict=True):
        engine = worker.engine
        if engine.max_num_batched_tokens is None and share < engine.gpu_memory_utilization:
            room = share * card_bytes[engine.cards[0]] - weights / engine.ranks
            if room < WORKING_BYTES:
                worker = worker.with_engine(max_num_batched_tokens=SMALL_STEP_TOKENS)
        planned.append(worker.with_engine(gpu_memory_utilization=share))
    return planned


def _divide(
    card: int, size: int, on_card: dict[int, WorkerPlan], weight_bytes: Sequence[int]
) -> dict[int, float]:
    """Each worker's share of one card: its weights, working memory and a part of the rest.

    Workers with their own --gpu-memory-utilization keep that, and are left out of the result.
    """
    taken = sum(w.engine.gpu_memory_utilization for w in on_card.values() if w.own_share)
    if round(taken, 6) > 1:
        raise SetupError(f"--gpu-memory-utilization adds up to {taken:g} on cuda:{card}")
    if not (sharing := {i: worker for i, worker in on_card.items() if not worker.own_share}):
        return {}
    budget = max(0, next(iter(sharing.values())).engine.gpu_memory_utilization - taken) * size
    ranks = {i: worker.engine.cards.count(card) for i, worker in sharing.items()}
    # Each replica counts for a whole model, which is too much if they share experts.
    weights = {i: weight_bytes[i] * ranks[i] / each.engine.ranks for i, each in sharing.items()}
    if (spare := budget - sum(weights.values())) <= 0:
        raise SetupError(
            f"the workers on cuda:{card} need {sum(weights.values()) / GB:.1f} GB for their "
            f"weights, and --gpu-memory-utilization leaves them {budget / GB:.1f} GB: start one "
            "worker with --both 1, or use more cards"
        )
    working = min(WORKING_BYTES, spare / sum(ranks.values()))  # less on a small card
    parts = {i: KV_PARTS[worker.role] for i, worker in sharing.items()}
    part = (spare - working * sum(ranks.values())) / max(sum(parts.values()), 1)
    return {i: (weights[i] + working * ranks[i] + part * parts[i]) / size for i in sharing}
