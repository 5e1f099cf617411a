"""Divides one host's cores and cards among its workers. No I/O."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from baton.engine.config import EngineConfig
from baton.proto.control import Role
from baton.proto.errors import SetupError
from baton.services.settings import WorkerSettings

GB = 10**9
WORKING_BYTES = 4 * GB  # a CUDA context, activations and graphs
# A prefill worker holds a prompt only until it is sent; the others hold it for the whole answer.
KV_PARTS: dict[Role, int] = {"prefill": 1, "decode": 4, "both": 4}


@dataclass(frozen=True)
class WorkerPlan:
    role: Role
    settings: WorkerSettings
    engine: EngineConfig
    own_share: bool = False  # --gpu-memory-utilization was given for this role, so is not divided

    def with_engine(self, **changes: Any) -> "WorkerPlan":
        return replace(self, engine=replace(self.engine, **changes))


def share_cores(workers: Sequence[WorkerPlan], cores: int) -> list[WorkerPlan]:
    """Deal out the cores that no --threads has claimed, any odd ones to the last workers."""
    left = cores - sum(worker.engine.threads or 0 for worker in workers)
    unset = sum(worker.engine.threads is None for worker in workers)
    planned = []
    for worker in workers:
        if worker.engine.threads is None:
            threads = max(1, left // unset)
            left, unset = left - threads, unset - 1
            worker = worker.with_engine(threads=threads)
        planned.append(worker)
    return planned


def share_cards(
    workers: Sequence[WorkerPlan], weight_bytes: Sequence[int], card_bytes: Sequence[int]
) -> list[WorkerPlan]:
    """Turn the --gpu-memory-utilization of each card into a share for each worker on it."""
    cards = {f"cuda:{card}": card for card in range(len(card_bytes))}
    if cards:
        cards |= {"auto": 0, "cuda": 0}
    tenants = defaultdict(list)
    for index, worker in enumerate(workers):
        if worker.engine.device in cards:  # a worker itself refuses a card that is not there
            tenants[cards[worker.engine.device]].append(index)

    planned = list(workers)
    for card, indices in tenants.items():
        shares = {index: workers[index].engine.gpu_memory_utilization for index in indices}
        sharing = [index for index in indices if not workers[index].own_share]
        taken = sum(shares[index] for index in indices if index not in sharing)
        if round(taken, 6) > 1:
            raise SetupError(f"--gpu-memory-utilization adds up to {taken:g} on cuda:{card}")
        if not sharing or len(indices) == 1:
            continue
        budget = max(0, shares[sharing[0]] - taken) * card_bytes[card]
        weights = sum(weight_bytes[index] for index in sharing)
        if weights >= budget:
            raise SetupError(
                f"the workers that share cuda:{card} need {weights / GB:.1f} GB for their weights, "
                f"and --gpu-memory-utilization leaves them {budget / GB:.1f} GB: start one worker "
                'with --both 1, or move a role to another card: --decode-args "--device cuda:1"'
            )
        working = min(WORKING_BYTES, (budget - weights) / len(sharing))  # less on a small card
        rest = budget - weights - working * len(sharing)
        parts = sum(KV_PARTS[workers[index].role] for index in sharing)
        for index in sharing:
            size = weight_bytes[index] + working + rest * KV_PARTS[workers[index].role] / parts
            share = size / card_bytes[card]
            planned[index] = workers[index].with_engine(gpu_memory_utilization=share)
    return planned
