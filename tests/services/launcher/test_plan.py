import pytest

from baton.engine.config import EngineConfig
from baton.engine.memory import GB
from baton.proto.errors import SetupError
from baton.services.common.settings import WorkerSettings
from baton.services.launcher.host import cgroup_quotas
from baton.services.launcher.main import _Layout
from baton.services.launcher.plan import (
    WorkerPlan,
    check_determinism,
    deal_cards,
    pooled_cores,
    share_cards,
    share_cores,
    sharing_groups,
)
from baton.services.launcher.settings import LaunchSettings
from tests.support.files import write_files


def worker(role="decode", share=None, **engine):
    config = EngineConfig(**engine, gpu_memory_utilization=share or 0.9)
    return WorkerPlan(role, WorkerSettings(), config, own_share=share is not None)


def test_deterministic_workers_must_be_alike():
    first = worker("prefill", deterministic=True)
    check_determinism([first, worker(deterministic=True, pipeline_parallel_size=2)])
    for other in (worker(), worker(deterministic=True, tensor_parallel_size=2)):
        with pytest.raises(SetupError, match="needs the same"):
            check_determinism([first, other])


def shares(workers, weights=16, cards=(80,)):
    workers = deal_cards(workers, len(cards))
    planned = share_cards(workers, [weights * GB] * len(workers), [size * GB for size in cards])
    return pytest.approx([plan.engine.gpu_memory_utilization for plan in planned])


@pytest.mark.parametrize(
    ("given", "counts"),
    [
        ({}, [1, 1, 0]),
        ({"decode": 3}, [1, 3, 0]),
        ({"both": 2}, [0, 0, 2]),
        ({"both": 2, "prefill": 2}, [2, 1, 2]),
        ({"prefill": 0}, [0, 1, 0]),
    ],
)
def test_worker_counts(given, counts):
    assert list(LaunchSettings(**given).counts.values()) == [*counts, 0]


@pytest.mark.parametrize(
    ("cores", "given", "threads"),
    [
        (8, [None, None], [4, 4]),
        (8, [None, None, None], [2, 3, 3]),
        (2, [None] * 4, [1] * 4),
        (8, [6, None], [6, 2]),
        (2, [4, None], [4, 1]),
    ],
)
def test_cores_are_not_oversubscribed(cores, given, threads):
    planned = share_cores([worker(threads=count) for count in given], cores)
    assert [plan.engine.threads for plan in planned] == threads


def test_cgroup_quotas_of_both_versions(tmp_path):
    files = {
        "pod/cpu.max": "250000 100000\n",
        "pod/container/cpu.max": "max 100000\n",
        "cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
        "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    }
    write_files(tmp_path, files)
    assert cgroup_quotas(tmp_path, "0::/pod/container\n") == [3]
    assert cgroup_quotas(tmp_path, "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n") == [1]
    assert cgroup_quotas(tmp_path, "0::/\n") == []


def wide(tp, role="decode", **engine):
    return worker(role, tensor_parallel_size=tp, **engine)


def test_only_single_ranks_on_dealt_cores_lend_them():
    planned = share_cores([worker(), worker(threads=2), wide(2), worker(gpus="0"), worker()], 12)
    assert pooled_cores(planned, 12) == ([0, 4], 4)


def test_each_rank_gets_its_part_of_the_cores():
    assert [plan.engine.threads for plan in share_cores([wide(1), wide(4)], 10)] == [2, 8]


@pytest.mark.parametrize(
    ("workers", "count", "dealt"),
    [
        ([wide(2), wide(2), wide(4)], 8, ["4,5", "6,7", "0,1,2,3"]),
        ([wide(1), wide(1), worker(device="cpu")], 4, ["0", "1", None]),
        ([wide(1), wide(2)], 1, ["0", "0,0"]),
        ([wide(2), wide(2, device="cuda:1")], 4, ["0,3", "1,2"]),
        ([wide(1), wide(1, gpus="1"), wide(1, gpus="1")], 2, ["0", "1", "1"]),
        ([wide(1), wide(2, pipeline_parallel_size=3)], 8, ["6", "0,1,2,3,4,5"]),
        ([wide(2), wide(1)], 0, [None, None]),
    ],
)
def test_cards_are_dealt(workers, count, dealt):
    assert [plan.engine.gpus for plan in deal_cards(workers, count)] == dealt


def test_each_rank_takes_its_card(monkeypatch):
    from baton.engine.execution.device import choose_device

    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    config = EngineConfig(device="cuda", tensor_parallel_size=2, gpus="3, 1")
    assert [choose_device(config, rank).index for rank in (0, 1)] == [3, 1]
    with pytest.raises(SetupError, match="cuda:4"):
        choose_device(EngineConfig(device="cuda", gpus="4"), 0)


def test_too_few_cards():
    with pytest.raises(SetupError, match="need 6 cards, one a rank, and 4 of 4 are free"):
        deal_cards([wide(2), wide(4)], 4)
    with pytest.raises(SetupError, match="there is no cuda:4"):
        deal_cards([wide(2, gpus="3,4")], 4)


def test_ranks_on_a_shared_card():
    # Of 72 GB, weights take 32 and three ranks 12 to work in. The other 28 go 1:4.
    assert shares([wide(1, "prefill"), wide(2)]) == [25.6 / 80, 46.4 / 80]
    # On card 1, half of one model and all of the other leave 40 GB for KV.
    assert shares([wide(2, gpus="0,1"), wide(1, gpus="1")], cards=[80, 80]) == [0.4, 0.5]


def test_a_shared_card_gives_most_of_its_kv_to_decoding():
    # Of 72 GB, each has 20 for weights and work, and the other 32 go 1:4.
    assert shares([worker("prefill"), worker()]) == [26.4 / 80, 45.6 / 80]


def test_a_small_card_is_still_shared():
    assert shares([worker("prefill"), worker()], weights=1, cards=[6]) == [0.45, 0.45]


def test_only_workers_on_the_same_card_divide_it():
    workers = [worker(device=name) for name in ("cuda:0", "cuda:1", "cpu", "cuda:0")]
    assert shares(workers, cards=[80, 80]) == [0.45, 0.9, 0.9, 0.45]
    assert shares(workers, cards=[]) == [0.9] * 4


def test_a_share_given_for_one_role_is_kept():
    assert shares([worker("prefill", share=0.3), worker(), worker()]) == [0.3, 0.3, 0.3]
    with pytest.raises(SetupError, match=r"adds up to 1\.2"):
        shares([worker(share=0.6), worker(share=0.6)])


def test_weights_that_do_not_fit_twice():
    with pytest.raises(SetupError, match=r"32\.0 GB.*21\.6 GB.*--both 1"):
        shares([worker("prefill"), worker()], cards=[24])


@pytest.mark.parametrize(
    ("workers", "count", "groups"),
    [
        ([worker("prefill", max_model_len=64), worker(enable_lora=True)], 1, [[0, 1]]),
        ([worker(), worker()], 0, []),
        ([worker(), worker()], 2, []),
        ([worker(gpus="0"), worker(gpus="1")] * 2, 2, [[0, 2], [1, 3]]),
        ([worker(), worker(device="cpu"), wide(2), wide(2), worker()], 1, [[0, 4]]),
        ([worker(), worker(dtype="float32"), worker(load_format="dummy")], 1, []),
        ([worker(), worker(quantization="fp8"), worker(kv_cache_dtype="fp8")], 1, []),
    ],
)
def test_who_shares_weights(workers, count, groups):
    assert sharing_groups(deal_cards(workers, count)) == groups


def engines_that_share(card, **flags):
    workers = deal_cards([worker("prefill"), worker(**flags)], 1)
    layout = _Layout(workers, [16 * GB] * 2, [0, 0], [card * GB])
    return [plan.engine for plan in layout.divide(sharing_groups(workers))]


def test_the_memory_that_sharing_saves_goes_to_kv():
    # Of 72 GB, the holder takes 16.5, each worker 4 to work in, and the other 47.5 go 1:4.
    engines = engines_that_share(80)
    assert [80 * each.gpu_memory_utilization for each in engines] == pytest.approx([21.75, 50.25])
    assert [each.max_num_batched_tokens for each in engines] == [None, None]


def test_shared_weights_fit_a_small_card_with_smaller_steps():
    engines = engines_that_share(24, max_num_batched_tokens=4096)
    assert [each.gpu_memory_utilization for each in engines] == pytest.approx([0.45, 0.45])
    assert [each.max_num_batched_tokens for each in engines] == [2048, 4096]
