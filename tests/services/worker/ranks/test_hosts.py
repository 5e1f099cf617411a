"""One worker that several commands start, all on loopback. `hosts_check.py` separates them."""

import shutil
import sys
from pathlib import Path

import psutil
import pytest

from baton.services.common.processes import free_port
from tests.engine.support import random_prompt
from tests.services.worker.ranks.test_pipeline import assert_handed_over, sizes
from tests.services.worker.support import tokens_of
from tests.support.checkpoints import save_tiny_llama
from tests.support.cluster import START_SECONDS, Cluster, clean_environment, wait_for
from tests.support.oracle import greedy_tokens
from tests.support.two_hosts import run_in_new_network

slow = pytest.mark.slow


def hosts(count, port):
    return "--nnodes", count, "--master-addr", "127.0.0.1", "--master-port", port


def add_host(cluster, role, number, *flags):
    """A host after the first is no row of /admin/workers, so the cluster does not wait for it."""
    host = cluster.add_worker(role, "--node-rank", number, *flags)
    host.expected = number == 0
    return host


def errors_of(*services):
    assert [each.process.wait(60) for each in services] == [1] * len(services)
    assert not any("Traceback" in each.log() for each in services)
    return [each.log().partition("error: ")[2] for each in services]


@pytest.fixture(scope="module")
def cluster(tiny_model):
    with Cluster(tiny_model) as cluster:
        yield cluster


@slow
def test_two_hosts_serve_turn_a_third_away_and_drain_together(tiny_model):
    flags = *sizes(1, 2), *hosts(2, free_port()), "--kv-connector", "zmq"
    with Cluster(tiny_model) as cluster:
        second, cluster.decode = (add_host(cluster, "decode", n, *flags) for n in (1, 0))
        cluster.add_worker("prefill")
        cluster.wait_ready()
        (error,) = errors_of(add_host(cluster, "decode", 1, *flags))
        assert "has all its hosts already" in error
        assert_handed_over(cluster, tiny_model)
        assert second.stop() == 0 == cluster.decode.process.wait(30)
        assert "draining" in cluster.decode.log()


@pytest.mark.parametrize(
    ("own", "difference"),
    [
        (["--block-size", 32], "--block-size is 32 there, but 16 on host 0"),
        pytest.param(sizes(1, 4), "number of ranks is 4 there, but 2 on host 0", marks=slow),
        pytest.param(["--hf-overrides", '{"rms_norm_eps": 0.1}'], "config.json is", marks=slow),
    ],
)
def test_hosts_that_disagree_both_name_the_host_and_the_difference(cluster, own, difference):
    flags = *sizes(1, 2), *hosts(2, free_port())
    started = add_host(cluster, "both", 1, *flags, *own), add_host(cluster, "both", 0, *flags)
    for error in errors_of(*started):
        assert error.startswith("host 1 (")
        assert difference in error


@slow
def test_hosts_may_keep_the_model_anywhere_but_not_with_other_weights(cluster, tmp_path):
    from safetensors.torch import load_file, save_file

    copy = shutil.copytree(cluster.model, tmp_path / "copy")
    weights = load_file(copy / "model.safetensors")
    weights["model.norm.weight"][0] += 1
    save_file(weights, copy / "model.safetensors")
    flags = *sizes(1, 2), *hosts(2, free_port())
    first = add_host(cluster, "both", 0, *flags)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cluster, "model", str(copy))
        second = add_host(cluster, "both", 1, *flags)
    for error in errors_of(first, second):
        assert error.startswith("host 1 (")
        assert "the fingerprint of the weights is" in error


@slow
def test_ranks_on_two_hosts_refuse_the_disk_tier(cluster, tmp_path):
    flags = *sizes(1, 2), *hosts(2, free_port()), "--disk-cache-dir", tmp_path, "--disk-cache-gb", 1
    for error in errors_of(*(add_host(cluster, "both", n, *flags) for n in (0, 1))):
        assert "--disk-cache-dir needs all TP and PP ranks of a replica on one host" in error


@slow
def test_a_host_that_never_arrives_is_named_on_all_others(cluster):
    flags = *sizes(1, 3), *hosts(3, free_port()), "--distributed-timeout-seconds", 3
    for error in errors_of(*(add_host(cluster, "both", n, *flags) for n in (0, 2))):
        assert error.startswith("host 1 did not arrive")
    (error,) = errors_of(add_host(cluster, "both", 2, *flags))
    assert error.startswith("host 0 did not arrive")


@slow
def test_two_hosts_with_one_number_are_refused(cluster):
    flags = *sizes(1, 3), *hosts(3, free_port())
    for error in errors_of(*(add_host(cluster, "both", n, *flags) for n in (1, 1, 0))):
        assert "have the same --node-rank" in error


@slow
@pytest.mark.parametrize("secret", [["--cluster-secret", "another-long-secret"], ["--insecure"]])
def test_a_host_without_the_secret_is_refused_and_ends_nothing(cluster, secret):
    flags = *sizes(1, 2), *hosts(2, free_port())
    first = add_host(cluster, "both", 0, *flags)
    (error,) = errors_of(add_host(cluster, "both", 1, *flags, *secret))
    assert "the same cluster secret" in error
    assert first.stop() == 0


@slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((*sizes(1, 3), *hosts(2, 1)), "--nnodes 2 does not divide this worker's 3 ranks"),
        (("--nnodes", 2), "--nnodes needs --master-addr"),
        (("--node-rank", 1), "--node-rank must be from 0 to 0"),
        ((*sizes(1, 2), "--distributed-backend", "nccl"), "nccl needs a GPU"),
    ],
)
def test_bad_flags_are_named(cluster, flags, message):
    (error,) = errors_of(cluster.add_worker("both", *flags))
    assert message in error


@slow
def test_a_frozen_rank_ends_its_worker_and_a_slow_one_does_not(tiny_model, tmp_path, monkeypatch):
    """The logits processor holds the GIL for twice as long as a rank may be silent."""
    (info := tmp_path / "hog-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: hog\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[baton.logits_processors]\nhog = hog:hog\n")
    (tmp_path / "hog.py").write_text(
        "import ctypes\n"
        "def hog(logits, prompt, output):\n"
        "    ctypes.PyDLL(None).sleep(3)\n"
        "    return logits\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    prompt = random_prompt(20, 0)
    with Cluster(tiny_model, ["--peer-timeout", 20]) as cluster:
        worker = cluster.add_worker("both", *sizes(1, 2), "--peer-timeout", 0.5)
        cluster.wait_ready()
        tokens = tokens_of(cluster, prompt, 1, logits_processors=["hog"])
        assert tokens == greedy_tokens(tiny_model, prompt, 1)

        (rank,) = psutil.Process(worker.pid).children()
        rank.suspend()
        assert worker.process.wait(10) == 1
        assert "rank 1 has ended or is frozen" in worker.log()
        assert not rank.is_running()


@slow
def test_torchrun_starts_the_ranks(tmp_path):
    model = save_tiny_llama(tmp_path)
    with Cluster(model) as cluster:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
        torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port(), "-m", "baton"]
        worker = ["both", model, "--redis-url", cluster.redis_url, "--device", "cpu", *sizes(1, 2)]
        worker += ["--master-port", free_port()]
        agent = cluster.start("torchrun", torchrun + worker, clean_environment())
        try:
            wait_for(lambda: [r for r in cluster.workers() if r["state"] == "ready"], START_SECONDS)
            prompt = random_prompt(40, 0)
            assert tokens_of(cluster, prompt) == greedy_tokens(model, prompt, 16)
        finally:
            agent.stop()  # its ranks are in sessions of their own
        assert "draining" in agent.log()


@slow
@pytest.mark.timeout(900)
def test_in_two_network_namespaces():
    run_in_new_network("-xs", Path(__file__).with_name("hosts_check.py"))
