"""The disk tier under real workers, which restart, differ in their ranks, and are killed."""

import asyncio
import contextlib
import os
import random
import time

import pytest
import torch

from baton.kv_transfer.disk.files import UNFINISHED, root_in
from baton.services.directory import Directory
from tests.engine.support import DEVICES, random_prompt, request
from tests.models.encoder_decoders.conftest import case_folder  # noqa: F401
from tests.models.encoder_decoders.support import assert_greedy, reference
from tests.models.families.test_handover import checked_turn
from tests.models.support import assert_logprobs_match
from tests.services.router.support import chain
from tests.services.worker.disk.support import entries_in
from tests.services.worker.support import Client, complete, growth, row_of
from tests.services.worker.weights.support import command
from tests.support.checkpoints import save_tiny_llama
from tests.support.cluster import Cluster, wait_for

pytestmark = pytest.mark.slow

TP, PP = "--tensor-parallel-size", "--pipeline-parallel-size"
SMALL = ("--dtype", "float32", "--max-num-seqs", 2, "--speculate", "off", "--num-blocks", 160)
KILLS = int(os.environ.get("KILLS", 5))


def start(cluster, folder, *flags, role="both", gb=1):
    worker = cluster.add_worker(
        role, *SMALL, "--disk-cache-dir", folder, "--disk-cache-gb", gb, *flags
    )
    cluster.wait_ready()
    return worker


def is_on_disk(cluster, prompt):
    """True if the index lists all whole blocks of the prompt on one worker's disk."""

    async def look_up():
        async with contextlib.aclosing(Directory(cluster.redis_url)) as directory:
            return await directory.matches([chain(prompt, cluster.workers()[0]["fingerprint"])])

    return [match.on_disk for match in asyncio.run(look_up()).values()] == [len(prompt) // 16 * 16]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("case", "writer", "reader"),
    [
        ("qwen3_next", (TP, 2), (PP, 2, "--block-size", 32)),
        ("gpt_oss", (PP, 2), (TP, 2, "--host-cache-gb", 0.01)),
        ("deepseek_v3", (TP, 2), ()),
    ],
)
def test_other_ranks_read_what_a_drained_worker_wrote(
    saved, tmp_path, case, writer, reader, device
):
    model, first, tolerance = saved(case), random_prompt(310, 0), 2e-4 if device == "cpu" else 1e-3
    with Cluster(model) as cluster:
        worker = start(cluster, tmp_path, "--device", device, *writer)
        reply, _ = checked_turn(cluster, model, first, tolerance)
        assert worker.stop() == 0
        worker = start(cluster, tmp_path, "--device", device, *reader)
        with growth(cluster, worker) as grown:
            assert checked_turn(cluster, model, first + reply + [1, 2] * 10, tolerance)[1] == 320
        assert (grown["disk_hit_tokens"], grown["prefill_tokens"]) == (320, 22)


def test_cross_attention_needs_no_encoder_after_a_restart(case_folder, tmp_path):  # noqa: F811
    model, source = case_folder("bart"), random_prompt(70, 0)
    begin = [reference(model).config.decoder_start_token_id]
    with Cluster(model) as cluster:
        worker = start(cluster, tmp_path)
        complete(cluster, source, 20)
        assert worker.stop() == 0
        worker = start(cluster, tmp_path)
        with growth(cluster, worker) as grown:
            (choice,) = complete(cluster, source, 20, logprobs=0)["choices"]
    values, ids = choice["logprobs"]["token_logprobs"], torch.tensor([source])
    assert_greedy(model, begin, choice["token_ids"], values, "cpu", input_ids=ids)
    assert grown["disk_hit_tokens"] >= len(source)
    assert grown["tower_runs"] == 0


def test_the_router_finds_the_disk_and_a_reset_empties_it(tiny_model, tmp_path):
    prompt = random_prompt(300, 0)

    with Cluster(tiny_model) as cluster:
        worker = start(cluster, tmp_path)
        checked_turn(cluster, tiny_model, prompt, 2e-4)
        assert worker.stop() == 0
        for role in ("prefill", "decode"):
            cluster.add_worker(role, *SMALL)
        worker = start(cluster, tmp_path, role="prefill")
        wait_for(lambda: is_on_disk(cluster, prompt))
        with growth(cluster, worker) as grown:
            assert checked_turn(cluster, tiny_model, prompt, 2e-4)[1] == 288
        assert grown["disk_hit_tokens"] == 288
        assert 'tier="disk"' in cluster.http.get("/metrics").text
        assert row_of(cluster, worker)["disk_bytes"] > 0

        cluster.http.post("/admin/reset-prefix-cache").raise_for_status()
        wait_for(lambda: not entries_in(tmp_path))
        assert checked_turn(cluster, tiny_model, prompt, 2e-4)[1] == 0


def test_only_the_key_that_left_a_prompt_finds_it_after_a_restart(tiny_model, tmp_path):
    def cached(key):
        cluster.http.headers["Authorization"] = f"Bearer {key}"
        return checked_turn(cluster, tiny_model, random_prompt(300, 0), 2e-4)[1]

    keys = ("--api-key", "one", "--api-key", "other", "--admin-key", "admin")
    with Cluster(tiny_model, keys) as cluster:
        worker = start(cluster, tmp_path)
        cached("one")
        assert worker.stop() == 0
        start(cluster, tmp_path)
        assert [cached("other"), cached("one")] == [0, 288]


@pytest.mark.timeout(120 + 30 * KILLS)
def test_no_wrong_token_after_kills_in_mid_write(tmp_path):
    """`KILLS=100` sets their number. A kill counts only if it leaves an unfinished file."""
    model = save_tiny_llama(tmp_path / "model", head_dim=512, max_position_embeddings=2048)
    unfinished, rng = root_in(tmp_path) / UNFINISHED, random.Random(0)
    kills, cached = 0, []

    async def live(worker, last, prompt):
        """Checks the answer to the last life's prompt, and dies while it writes the next."""
        if last:
            async with Client(worker) as client:
                client.submit(request(last, 8, logprobs=0))
                assert (await client.result()).error is None
            values = [each.value for output in client.outputs for each in output.logprobs]
            assert_logprobs_match(model, last, client.tokens, values, 1e-3)
            cached.append(client.outputs[0].cached_tokens)
            await asyncio.sleep(0.2)  # for what that turn writes
        if not prompt:
            return False
        async with Client(worker) as client:
            old, seen, which = set(os.listdir(unfinished)), set(), rng.randint(1, 4)
            client.submit(request(prompt, 1))
            await client.result()
            deadline = time.monotonic() + 1
            while len(seen) < which and time.monotonic() < deadline:
                seen |= set(os.listdir(unfinished)) - old
            worker.kill()
        return bool(set(os.listdir(unfinished)) - old)

    with Cluster(model) as cluster:
        last = None
        for life in range(4 * KILLS + 4):
            prompt = random_prompt(1290, life) if kills < KILLS else None
            flags = (*SMALL, "--disk-cache-dir", tmp_path, "--disk-cache-gb", 0.1)
            kills += asyncio.run(live(cluster.add_worker("both", *flags), last, prompt))
            if not (last := prompt):
                break
    print(f"{kills} kills in mid-write, of {life}; then cached: {sorted(cached)}")
    assert kills == KILLS
    assert any(cached)


def test_an_update_of_the_weights_leaves_nothing_older_on_offer(tiny_model, tmp_path):
    new, prompt = save_tiny_llama(tmp_path / "new", seed=1), random_prompt(300, 0)
    with Cluster(tiny_model) as cluster:
        worker = start(cluster, tmp_path)
        checked_turn(cluster, tiny_model, prompt, 2e-4)
        wait_for(lambda: row_of(cluster, worker)["disk_bytes_written"])
        command(cluster, "/update_weights_from_disk", model_path=str(new))
        assert checked_turn(cluster, new, prompt, 2e-4)[1] == 0
        # With the first weights, their entries are right again.
        command(cluster, "/update_weights_from_disk", model_path=str(tiny_model))
        wait_for(lambda: is_on_disk(cluster, prompt))
        assert checked_turn(cluster, tiny_model, prompt, 2e-4)[1] == 288
