"""Updates, pauses and sleep, through a gateway, with a prefill and a decode worker."""

import itertools
import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton.services.worker.weights.groups import GlooGroup
from baton.trainer import WeightSender
from tests.engine.support import random_prompt
from tests.engine.weights.test_reloader import DOWN, changed
from tests.services.worker.weights.support import (
    PROMPT,
    ask,
    asking,
    command,
    expected,
    states,
    tensors_in,
    tokens,
    update,
)
from tests.support.cluster import START_SECONDS, Cluster, wait_for

slow = pytest.mark.slow
FLAGS = ("--enable-sleep-mode", "--speculate", "off", "--num-blocks", 128, "--host-cache-gb", 0.01)
LONG = 400  # tokens, which take a worker longer than a command does


@pytest.fixture(scope="module")
def started(old):
    with Cluster(old) as cluster:
        for role in ("prefill", "decode"):
            cluster.add_worker(role, *FLAGS)
        cluster.wait_ready()
        yield cluster


@pytest.fixture
def pair(started, old):
    update(started, old)
    yield started
    assert set(states(started).values()) == {"ready"}
    started.wait_idle()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as threads:
        yield threads


def begin_stream(cluster, pool):
    """Returns once a long answer has begun. The future has its chunks."""
    begun = threading.Event()

    def read():
        chunks = []
        with cluster.http.stream("POST", "/v1/completions", json=asking(LONG, stream=True)) as got:
            for line in got.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    chunks.append(json.loads(line[6:]))
                if len(chunks) > 2:
                    begun.set()
        return chunks

    future = pool.submit(read)
    wait_for(lambda: begun.is_set() or future.done())
    assert begun.is_set(), future.result()
    return future


def joined(chunks):
    return [token for chunk in chunks for token in tokens(chunk)]


def test_an_update_from_disk_leaves_nothing_cached(pair, old, new):
    pids = set(states(pair))
    before = [ask(pair) for _ in range(2)][1]
    assert before["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    name = update(pair, new)
    after = ask(pair, return_trace=True)
    assert tokens(before) == expected(old) != expected(new) == tokens(after)
    assert before["system_fingerprint"] != name == after["system_fingerprint"]
    assert after["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert after["trace"]["source"] is not None
    assert set(states(pair)) == pids
    assert update(pair, old) == before["system_fingerprint"]


@slow
def test_a_bad_checkpoint_is_refused_and_changes_nothing(pair, old, new, tmp_path):
    lacking = changed(new, tmp_path / "lacking", lambda tensors: tensors.pop(DOWN))
    for path, message in ((lacking, f"lack {DOWN}"), (tmp_path / "absent", "absent")):
        answer = command(pair, "/update_weights_from_disk", 400, model_path=str(path))
        assert message in answer["error"]["message"]
    assert tokens(ask(pair)) == expected(old)


def test_a_trainers_tensors_have_their_checkpoints_name(pair, old, new):
    sender = WeightSender(pair.url)
    name = sender.send(tensors_in(new).items())
    assert tokens(ask(pair)) == expected(new)

    wrong = tensors_in(old) | {DOWN: torch.zeros(3, 3)}
    lacking = {key: value for key, value in wrong.items() if key != DOWN}
    for tensors, message in ((wrong, r"is \[3, 3\]"), (lacking, f"lack {DOWN}")):
        with pytest.raises(RuntimeError, match=message):
            sender.send(tensors.items())
    assert tokens(ask(pair)) == expected(new)
    assert update(pair, new) == name
    assert "no update has been started" in str(command(pair, "/finish_weight_update", 400))


@slow
def test_skyrls_calls_and_packing(pair, new, pool):
    listener = socket.create_server(("127.0.0.1", 0))
    port, size = listener.getsockname()[1], pair.http.get("/get_world_size").json()["world_size"]
    info = {"master_address": "127.0.0.1", "master_port": port, "world_size": size + 1}
    joining = pool.submit(command, pair, "/init_weight_transfer_engine", init_info=info)
    group = GlooGroup("127.0.0.1", port, 0, size + 1, listener.detach())
    joining.result()
    named = tensors_in(new)
    info = {"names": list(named), "dtype_names": ["float32"] * len(named), "packed": True}
    info["shapes"] = [list(each.shape) for each in named.values()]

    def call(method, **arguments):
        command(pair, "/collective_rpc", method=method, kwargs=arguments)

    call("skyrl_start_weight_update", is_checkpoint_format=True)
    receiving = pool.submit(call, "update_weights_nccl", update_info=info)
    group.broadcast(torch.cat([each.view(-1).view(torch.uint8) for each in named.values()]), 0)
    receiving.result()
    call("skyrl_finish_weight_update")
    assert tokens(ask(pair)) == expected(new)
    command(pair, "/collective_rpc", 400, method="anything_else")


def test_a_kept_request_goes_on_with_the_new_weights_and_none_of_its_old_kv(pair, old, new, pool):
    stream = begin_stream(pair, pool)
    command(pair, "/pause?mode=keep&clear_cache=false")
    waiting = pool.submit(ask, pair)
    name = update(pair, new)
    assert pair.http.get("/is_paused").json() == {"is_paused": True}
    assert pair.http.get("/ready").is_success
    assert [stream.done(), waiting.done()] == [False, False]
    command(pair, "/resume")

    chunks = stream.result()
    first = joined(chunk for chunk in chunks if chunk["system_fingerprint"] != name)
    assert 0 < len(first) < LONG
    assert first == expected(old, len(first))
    rest = joined(chunks)[len(first) :]
    assert len(rest) == LONG - len(first)
    assert rest[:20] == expected(new, 20, (*PROMPT, *first))
    assert tokens(waiting.result()) == expected(new)


@slow
def test_a_pause_waits_for_requests_or_aborts_them(pair, pool):
    stream = begin_stream(pair, pool)
    command(pair, "/pause?mode=wait")
    assert len(joined(stream.result())) == LONG
    command(pair, "/resume")

    stream = begin_stream(pair, pool)
    command(pair, "/pause")
    assert stream.result()[-1]["choices"][0]["finish_reason"] == "abort"
    command(pair, "/resume")
    command(pair, "/pause?mode=never", 400)

    many = asking(LONG, logprobs=0) | {"prompt": [random_prompt(100, seed) for seed in range(60)]}
    queued = pool.submit(command, pair, "/v1/completions", **many)
    wait_for(lambda: any(row["waiting"] > 30 for row in pair.workers()))
    command(pair, "/pause")
    last = queued.result()["choices"][-1]
    assert (last["finish_reason"], last["token_ids"]) == ("abort", [])
    command(pair, "/resume")


@slow
def test_a_worker_that_starts_during_a_pause_is_paused_too(old, pool):
    with Cluster(old) as cluster:
        first = cluster.add_worker("both")
        cluster.wait_ready()
        command(cluster, "/pause?mode=keep")
        waiting = pool.submit(ask, cluster)
        late = cluster.add_worker("both")
        wait_for(lambda: states(cluster).get(late.pid) == "paused", START_SECONDS, cluster.logs)
        assert not waiting.done()

        first.freeze()  # so it misses the end of the pause
        wait_for(lambda: states(cluster).get(first.pid, "unreachable") == "unreachable")
        command(cluster, "/resume")
        assert tokens(waiting.result()) == expected(old)
        first.thaw()
        wait_for(lambda: states(cluster).get(first.pid) == "ready", describe=cluster.logs)


def test_equal_prompts_of_one_request_are_sampled_independently(pair):
    def samples(**fields):
        body = asking(temperature=1, **fields) | {"prompt": [PROMPT] * 4}
        choices = command(pair, "/v1/completions", **body)["choices"]
        return {tuple(choice["token_ids"]) for choice in choices}

    assert (len(samples()), len(samples(seed=5))) == (4, 1)


def test_sleep_wake_the_weights_update_and_wake_the_cache(pair, old, new, pool):
    for level in (1, 2):  # level 2 reads the checkpoint again
        command(pair, f"/sleep?level={level}")
        waiting = pool.submit(ask, pair)
        assert pair.http.get("/is_sleeping").json() == {"is_sleeping": True}
        assert command(pair, "/wake_up") == {"status": "awake"}
        assert tokens(waiting.result()) == expected(old)

    sender = WeightSender(pair.url)
    command(pair, "/sleep?level=2")
    with pytest.raises(RuntimeError, match="asleep"):
        sender.send(tensors_in(new).items())
    assert command(pair, "/wake_up?tags=weights") == {"status": "sleeping"}
    sender.send(tensors_in(new).items())
    command(pair, "/wake_up?tags=kv_cache")
    assert tokens(ask(pair)) == expected(new)

    command(pair, "/sleep?level=2")  # now only the trainer has them
    assert "send an update" in command(pair, "/wake_up", 400)["error"]["message"]
    update(pair, old)
    command(pair, "/wake_up")
    assert tokens(ask(pair)) == expected(old)


@slow
def test_twenty_updates_under_load_lose_no_request(pair, old, new, pool):
    prompts = [tuple(random_prompt(length, length)) for length in (5, 33, 70)]
    wanted = {(f, p): expected(f, 24, p) for f in (old, new) for p in prompts}
    folders, answers, is_over = {update(pair, each): each for each in (new, old)}, [], False
    beams = {"use_beam_search": True, "n": 2}
    searched = {}
    for folder in (new, old):
        name = update(pair, folder)
        searched[name] = tokens(ask(pair, 6, **beams))

    def load(fields):
        while not is_over:
            answers.append((fields, ask(pair, **fields)))

    kinds = [{"count": 24, "prompt": each} for each in (*prompts, prompts)]
    clients = [pool.submit(load, each) for each in (*kinds, {"count": 6} | beams)]
    try:
        sender = WeightSender(pair.url)
        for number, folder in zip(range(20), itertools.cycle((new, old))):
            count = len(answers)
            wait_for(lambda count=count: len(answers) > count + 2 or any(c.done() for c in clients))
            if number % 4 < 2:
                update(pair, folder)
            else:
                sender.send(tensors_in(folder).items())
    finally:
        is_over = True
    for client in clients:
        client.result()
    for fields, answer in answers:
        folder = folders[answer["system_fingerprint"]]
        if "n" in fields:
            assert tokens(answer) == searched[answer["system_fingerprint"]]
        else:
            asked = prompts if fields["prompt"] is prompts else [fields["prompt"]]
            got = [choice["token_ids"] for choice in answer["choices"]]
            assert got == [wanted[folder, each] for each in asked]
    assert {answer["system_fingerprint"] for _, answer in answers} == folders.keys()
    print(f"{len(answers)} answers")


DYING_TRAINER = """
import os, sys
from safetensors.torch import load_file
from baton.trainer import WeightSender

class Dying(WeightSender):
    def _send_all(self, tensors):
        super()._send_all(tensors[: len(tensors) // 2])
        os._exit(9)

Dying(sys.argv[1]).send(load_file(sys.argv[2] + "/model.safetensors").items())
"""


@slow
def test_a_trainer_that_dies_halfway_changes_nothing(pair, old, new):
    trainer = subprocess.run([sys.executable, "-c", DYING_TRAINER, pair.url, new], timeout=120)
    assert trainer.returncode == 9
    wait_for(lambda: "Receive failed" in pair.gateway.log(), describe=pair.logs)
    command(pair, "/finish_weight_update", 400)
    assert tokens(ask(pair)) == expected(old)
    WeightSender(pair.url).send(tensors_in(new).items())
    assert tokens(ask(pair)) == expected(new)


@slow
def test_workers_of_any_shape_die_restart_and_join(old, new, pool):
    with Cluster(old) as cluster:
        cluster.add_worker("prefill", "--pipeline-parallel-size", 2, "--speculate", "off")
        decode = cluster.add_worker("decode", "--tensor-parallel-size", 2, "--speculate", "off")
        cluster.wait_ready()
        assert cluster.http.get("/get_world_size").json() == {"world_size": 4}
        assert "--enable-sleep-mode" in str(command(cluster, "/sleep", 400))
        sender = WeightSender(cluster.url)
        name = sender.send(tensors_in(new).items())
        assert tokens(ask(cluster)) == expected(new)
        update(cluster, old)

        # The decode worker is the first to be updated. It dies while it finishes an answer.
        stream = begin_stream(cluster, pool)
        updating = pool.submit(command, cluster, "/update_weights_from_disk", model_path=str(new))
        wait_for(lambda: states(cluster)[decode.pid] == "paused")
        decode.kill()
        assert len(updating.result()["failed"]) == 1
        chunks = stream.result()
        assert len({chunk["system_fingerprint"] for chunk in chunks}) == 1
        assert (len(joined(chunks)), joined(chunks)[:8]) == (LONG, expected(old))
        assert tokens(ask(cluster)) == expected(new)

        late = cluster.add_worker("both")  # it starts with the old weights, and is given the new
        cluster.wait_ready()
        assert {f"fp_{row['weights'][:16]}" for row in cluster.workers()} == {name}
        assert tokens(ask(cluster)) == expected(new)

        sender.send((key, 2 * value) for key, value in tensors_in(new).items())
        for worker in cluster.services[2:]:
            worker.kill()
        late = cluster.add_worker("both")  # nobody can give it these
        wait_for(lambda: "must stay out" in cluster.gateway.log(), START_SECONDS, cluster.logs)
        cluster.restart_gateway()
        wait_for(lambda: states(cluster).get(late.pid) == "standby")
        time.sleep(1.5)  # a few elections
        assert cluster.http.post("/v1/completions", json=asking()).status_code == 503
        assert sender.send(tensors_in(new).items()) == name
        assert tokens(ask(cluster)) == expected(new)


@slow
def test_workers_open_again_when_their_gateway_dies_halfway(pair, old, new, pool):
    many = asking(LONG) | {"prompt": [random_prompt(20, seed) for seed in range(60)]}
    pool.submit(pair.http.post, "/v1/completions", json=many)
    wait_for(lambda: any(row["running"] for row in pair.workers()))
    pool.submit(pair.http.post, "/update_weights_from_disk", json={"model_path": str(new)})
    wait_for(lambda: "paused" in states(pair).values())
    pair.restart_gateway()
    pair.wait_ready()
    assert tokens(ask(pair)) == expected(old)
    update(pair, new)
    assert tokens(ask(pair)) == expected(new)
