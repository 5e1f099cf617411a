"""The choice of an all-reduce, on two CPU processes. Stand-ins take symmetric memory's place."""

import logging
import multiprocessing
import time
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from baton.models import small_all_reduce
from baton.models.parallel import Shard
from baton.models.small_all_reduce import SymmetricReducer, choose_small_all_reduce

CPU = torch.device("cpu")


class Reducer:
    """It is right. Its time is simulated: faster than the group up to `fast_bytes`."""

    fast_bytes = (2**16, 2**16)  # by rank
    calls = 0

    def __init__(self, group, device, dtype):
        self.rank = dist.get_rank()

    def connect(self):
        pass

    def __call__(self, partial):
        dist.all_reduce(partial)
        self.calls += 1
        Clock.now += -0.5 if partial.nbytes <= self.fast_bytes[self.rank] else 0.5


class SlowOnOneRank(Reducer):
    fast_bytes = (2**20, 2**12)


class NeverFaster(Reducer):
    fast_bytes = (0, 0)


class NoMemoryOnOneRank(Reducer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        if self.rank == 1:
            raise RuntimeError("no memory")


class NoConnection(Reducer):
    def connect(self):
        raise RuntimeError("no peer access")


class WrongForOneSizeOnOneRank(Reducer):
    def __call__(self, partial):
        super().__call__(partial)
        if self.rank == 1 and partial.nbytes == 2**14:
            partial[-1] += 1


class Stale(Reducer):
    def __call__(self, partial):
        super().__call__(partial)
        partial.copy_(self.__dict__.setdefault(str(partial.nbytes), partial.clone()))


class Clock:
    """Stands in for `time`. Each reading is 100 s after the last."""

    now = 0.0

    @classmethod
    def perf_counter(cls):
        cls.now += 100
        return cls.now


OTHER = "it failed on another rank"
CASES = {  # the largest size that is taken, and the reasons of ranks 0 and 1 for taking none
    Reducer: (2**16, None),
    SlowOnOneRank: (2**12, None),
    NeverFaster: (None, None),
    NoMemoryOnOneRank: (None, [OTHER, "no memory"]),
    NoConnection: (None, ["no peer access"] * 2),
    WrongForOneSizeOnOneRank: (None, [OTHER, "its sums are wrong"]),
    Stale: (None, ["its sums are wrong"] * 2),
    SymmetricReducer: (None, ["", ""]),  # the real one, for which a CPU has no memory
}


def run_rank(rank, file, results):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{file}", timedelta(seconds=60), 2, rank)
    small_all_reduce.time, small_all_reduce._CALLS, small_all_reduce._ROUNDS = Clock, 1, 1
    outcomes, warnings = {}, []
    logging.getLogger(small_all_reduce.__name__).addFilter(
        lambda record: warnings.append(record.getMessage())
    )
    for kind in CASES:
        chosen = choose_small_all_reduce(kind, dist.group.WORLD, CPU, torch.bfloat16)
        shard, taken = replace(Shard(rank, 2), small=chosen), []
        # Small; large; of an odd size; of another type.
        for count, dtype in [(8, "bfloat16"), (2**16, "bfloat16"), (7, "bfloat16"), (8, "float32")]:
            before = chosen and chosen.reduce.calls
            total = shard.all_reduce(torch.full((count,), rank + 1, dtype=getattr(torch, dtype)))
            taken.append(((total == 3).all().item(), bool(chosen) and chosen.reduce.calls > before))
        outcomes[kind] = chosen and chosen.most_bytes, warnings.copy(), taken
        warnings.clear()
    results.put((rank, outcomes))
    time.sleep(60)  # until it is killed, so that the other rank's last collective ends well


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    context, file = multiprocessing.get_context("spawn"), tmp_path_factory.mktemp("store") / "file"
    results = context.Queue()
    ranks = [context.Process(target=run_rank, args=(rank, file, results)) for rank in range(2)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        for rank in ranks:
            rank.start()
    try:
        return dict(results.get(timeout=120) for _ in ranks)
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("kind", CASES)
def test_both_ranks_make_the_same_choice_and_add_up_right(outcomes, kind):
    wanted, reasons = CASES[kind]
    for rank in range(2):
        most_bytes, warnings, taken = outcomes[rank][kind]
        assert most_bytes == wanted
        assert len(warnings) == bool(reasons)
        assert not reasons or warnings[0].startswith(
            f"symmetric memory is not used: {reasons[rank]}"
        )
        assert taken == [(True, bool(wanted)), *[(True, False)] * 3]


def test_the_call_fits_the_operator_of_this_torch():
    schema = torch.ops.symm_mem.one_shot_all_reduce_copy_out.default._schema
    names = [argument.name for argument in schema.arguments]
    assert names == ["symm_buffer", "local_input", "reduce_op", "group_name", "out"]
