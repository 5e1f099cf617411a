"""The steps that a worker times before it serves. Here a CPU takes them too."""

import sys

import pytest

from baton.engine import trials
from baton.engine.engine import Engine
from baton.plan import worker as simulated
from baton.proto.control import Generate
from tests.engine.support import DEVICES, generate, make_engine, random_prompt, request
from tests.models.encoder_decoders.support import save_case
from tests.models.support import config_of, save_random
from tests.services.worker.support import tokens_of
from tests.support.cluster import Cluster, clean_environment, wait_for
from tests.support.oracle import greedy_tokens
from tests.support.replicas import Replicas

ON_A_CPU = "from baton.engine import trials; trials.DEVICES = ('cpu',); import baton.__main__"


@pytest.fixture
def on_a_cpu(monkeypatch):
    monkeypatch.setattr(trials, "DEVICES", ("cpu", "cuda"))


def time_trials(engine):
    return trials.time_trials(engine.model, engine.config, engine.model.runner)


def seeded(engine):
    return Engine(engine.model, engine.config, engine.model.runner, trials=time_trials(engine))


def test_a_cpu_takes_none(tiny_model):
    assert time_trials(make_engine(tiny_model)) == []


@pytest.mark.usefixtures("on_a_cpu")
class TestTrials:
    @pytest.mark.parametrize("device", DEVICES)
    @pytest.mark.parametrize("case", ["qwen3_moe", "qwen3_next", "gemma3_text", "deepseek_v3"])
    def test_they_give_rates_and_leave_no_trace(self, tmp_path, case, device):
        model, prompt = save_random(tmp_path, config_of(case)), random_prompt(40, 0)
        engine = seeded(make_engine(model, device=device, speculate="auto", host_cache_gb=0.01))
        load = engine.load()
        assert load.rates.least_prompt_step > 0
        assert (load.prefill_tokens, load.generated_tokens) == (0, 0)
        assert not engine.cache.take_changes()
        assert generate(engine, request(prompt, 8))[0].tokens == greedy_tokens(model, prompt, 8)

    @pytest.mark.parametrize("case", ["t5", "whisper"])
    def test_a_decoder_takes_them_without_its_encoder(self, tmp_path, case):
        steps = time_trials(make_engine(save_case(tmp_path, case)))
        assert {bool(size.prompt_tokens) for size, _ in steps} == {False, True}

    @pytest.mark.parametrize(
        "limits",
        [{"max_model_len": 2}, {"max_model_len": 9}, {"max_num_batched_tokens": 3}],
        ids=str,
    )
    def test_they_fit_small_limits(self, tiny_model, limits):
        engine = seeded(make_engine(tiny_model, max_num_seqs=2, **limits))
        assert generate(engine, request([5], 1))[0].tokens == greedy_tokens(tiny_model, [5], 1)

    def test_the_first_prompt_keeps_the_gap(self, tiny_model):
        engine = make_engine(tiny_model, ahead=False)
        steps = [(size, 0.01 + size.prompt_tokens / 1000) for size, _ in time_trials(engine)]
        engine = Engine(engine.model, engine.config, engine.model.runner, trials=steps)
        engine.load()
        decode = Generate(job=1, max_gap_seconds=0.145, **request([1, 2, 3], 50))
        engine.submit(engine.sequence_for(decode))
        while not engine.step():
            pass
        engine.submit(seq := engine.sequence_for(Generate(job=2, **request([7] * 400, 4))))
        while not seq.num_computed_tokens:
            engine.step()
        assert seq.num_computed_tokens == 127  # or 255 with no limit

    def test_a_simulated_worker_times_the_same_steps(self, tiny_model):
        engine = make_engine(tiny_model, ahead=False)
        limits, context = engine.load().rates, engine.model.context
        model = simulated.WorkerModel(limits, lambda sizes: 1, context, 1)
        assert dict(simulated.time_trials(model)).keys() == dict(time_trials(engine)).keys()

    def test_replicas_that_share_experts_count_none_of_their_tokens(self, tmp_path):
        replicas = Replicas(save_random(tmp_path, config_of("qwen3_moe")), 2)

        def work(engine):
            return trials.time_trials(engine.model, engine.config, engine._executor)

        assert all(replicas.run(work, work))
        assert not any(any(each.load().expert_tokens) for each in replicas.engines)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--tensor-parallel-size 2",
        "--pipeline-parallel-size 2",
        "--data-parallel-size 2 --enable-expert-parallel",
    ],
)
def test_a_worker_of_several_ranks_joins_with_its_rates(tmp_path, flags):
    model, prompt = save_random(tmp_path, config_of("qwen3_moe")), random_prompt(40, 0)
    with Cluster(model) as cluster:
        words = [sys.executable, "-c", ON_A_CPU, "both", model, "--redis-url", cluster.redis_url]
        words += ["--device", "cpu", "--threads", 1, *flags.split()]
        worker = cluster.start("both", words, clean_environment())

        def own_rows():
            return [r for r in cluster.workers() if (r["pid"], r["state"]) == (worker.pid, "ready")]

        (row,) = wait_for(own_rows, 120, worker.log)
        assert row["rates"]["least_prompt_step"] > 0
        assert tokens_of(cluster, prompt) == greedy_tokens(model, prompt, 16)
