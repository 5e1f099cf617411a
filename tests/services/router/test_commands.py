"""What a real worker does with the router's commands, and a fleet of unequal workers."""

import asyncio
import signal
import subprocess
import sys

import pytest

from baton.proto.control import Drain, Recall, SetRole
from baton.proto.sampling import SamplingParams
from tests.services.worker.support import Client, growth, run_job
from tests.support.cluster import Cluster, wait_for
from tests.support.oracle import greedy_tokens

SHORT = 128
STUCK = """
import signal, time
from baton.services.worker import deadline
deadline.GRACE_SECONDS = 0
signal.signal(signal.SIGTERM, lambda *_: None)
enforcer = deadline.DrainDeadline(0.1, lambda: None)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # no handler runs, as inside a kernel
print(flush=True)
if input():
    enforcer.start()
time.sleep(60)
"""


@pytest.fixture(scope="module")
def unequal(tiny_model):
    with Cluster(tiny_model) as cluster:
        cluster.prefill = cluster.add_worker("prefill", "--max-model-len", SHORT)
        cluster.decode = cluster.add_worker("decode", "--max-num-seqs", 1, "--max-waiting", 2)
        cluster.wait_ready()
        yield cluster


def job(prompt, max_tokens, **fields):
    params = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, **fields)
    return {"prompt": prompt, "params": params}


@pytest.mark.parametrize("by_signal", [True, False])
def test_a_stuck_worker_ends_at_its_drain_timeout(by_signal):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", STUCK], text=True, **pipes) as process:
        try:
            process.stdout.readline()
            if by_signal:
                process.send_signal(signal.SIGTERM)
            _, log = process.communicate("\n" if by_signal else "drain\n", timeout=20)
        finally:
            process.kill()
    assert (process.returncode, "--drain-timeout" in log) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("length", [50, SHORT - 1])
def test_a_source_needs_room_for_one_token_only(unequal, length):
    prompt = [length, *range(length - 1)]
    body = job(prompt, 100)
    with growth(unequal, unequal.decode) as grown:
        _, tokens = run_job(unequal.decode, body, unequal.prefill)
    assert (tokens, grown["prefill_tokens"]) == (greedy_tokens(unequal.model, prompt, 100), 0)


@pytest.mark.slow
def test_a_chat_gets_the_rest_of_the_smallest_context_that_holds_it(unequal):
    def total(words, **fields):
        body = {"messages": [{"role": "user", "content": "hi " * words}], "ignore_eos": True}
        reply = unequal.http.post("/v1/chat/completions", json=body | fields)
        return reply.raise_for_status().json()["usage"]["total_tokens"]

    assert total(1) == SHORT
    assert total(SHORT) == total(1, min_tokens=SHORT) > SHORT


@pytest.mark.slow
@pytest.mark.parametrize(
    "body", [{"prompt": [[n] for n in range(20)]}, {"prompt": [1], "use_beam_search": True, "n": 8}]
)
def test_a_request_is_admitted_once(unequal, body):
    unequal.prefill.freeze()  # so that every job meets the decode worker's short queue
    try:
        wait_for(lambda: sum(row["state"] == "ready" for row in unequal.workers()) == 1)
        reply = unequal.http.post("/v1/completions", json=body | {"max_tokens": 5})
    finally:
        unequal.prefill.thaw()
        unequal.wait_ready()
    assert reply.status_code == 200, reply.text


@pytest.mark.slow
@pytest.mark.anyio
async def test_only_a_job_that_has_not_begun_to_fetch_is_recalled(unequal):
    pair = unequal.decode, unequal.prefill
    async with Client(*pair) as begun, Client(*pair) as queued:
        unequal.prefill.freeze()
        try:
            for client in (begun, queued):
                client.submit(job(list(range(40)), 3))
                await client.until(lambda load: load.waiting)
            await queued.until(lambda load: load.waiting == 2)
            assert (queued.link.status.rows, queued.link.status.queue) == (1, 1)
            for client in (begun, queued):
                client.link.command(Recall(client.job))
            assert (await queued.result()).error == "recalled"
        finally:
            unequal.prefill.thaw()
        assert ((await begun.result()).error, len(begun.tokens)) == (None, 3)


@pytest.mark.slow
@pytest.mark.anyio
async def test_commands_for_another_worker_are_ignored(unequal):
    async with Client(unequal.decode) as client:
        client.link.command(Drain("its predecessor"))
        client.link.command(SetRole("both", "its predecessor"))
        await asyncio.sleep(1)
        assert (client.link.status.state, client.link.status.role) == ("ready", "decode")


@pytest.mark.slow
def test_what_a_source_finds_invalid_stays_out_of_the_log(unequal):
    ended, _ = run_job(unequal.decode, job([7] * SHORT, 2), unequal.prefill)
    assert ended.error is None
    assert unequal.decode.log().rstrip().endswith("failed: invalid")
