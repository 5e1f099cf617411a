"""The hand-over between real worker processes, when all goes well and when it does not."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import zmq

from baton.proto.codec import encode
from baton.proto.control import Generate
from baton.proto.kv import Destination, Endpoint
from baton.proto.secret import secure_client
from tests.engine.support import random_prompt, request
from tests.kv_transfer.ranks import needs_nixl
from tests.services.worker.support import (
    Client,
    address_of,
    all_at_once,
    complete,
    growth,
    pair,
    row_of,
    run_job,
    tokens_of,
)
from tests.support.cluster import wait_for
from tests.support.oracle import greedy_tokens
from tests.support.secret import default_secret

CONNECTORS = [
    "zmq",
    pytest.param("shm", marks=pytest.mark.slow),
    pytest.param("nixl", marks=[pytest.mark.slow, needs_nixl]),
]
TOKEN_BYTES = 7 * 2 * 2 * 16 * 4  # layers, planes, heads, head_dim, float32
PEER_TIMEOUT = ("--peer-timeout", "1.5")
# One token a step makes a prompt last long enough to be disturbed.
SLOW = ("--max-num-batched-tokens", "1", "--max-waiting", "4")
_seeds = count()


def fresh(length):
    return random_prompt(length, 1000 + next(_seeds))


def slow_pair(model, connector):
    shared = ("--kv-connector", connector, *PEER_TIMEOUT)
    return pair(model, SLOW, ("--num-blocks", "32"), shared, gateway=PEER_TIMEOUT)


@pytest.fixture(scope="module", params=CONNECTORS)
def shared_cluster(request, deep_model):
    with slow_pair(deep_model, request.param) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """After every case, a normal request is handed over, and no block stays held."""
    yield shared_cluster
    shared_cluster.wait_ready()
    prompt = fresh(20)
    with growth(shared_cluster, shared_cluster.decode) as grown:
        assert tokens_of(shared_cluster, prompt) == greedy_tokens(shared_cluster.model, prompt, 16)
    assert grown["prefill_tokens"] == 0


def in_mid_transfer(cluster, disturb):
    """Runs a request over HTTP, calls `disturb` when some of its KV has arrived, and checks it."""
    prompt, before = fresh(480), row_of(cluster, cluster.decode)["kv_bytes_received"]
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(tokens_of, cluster, prompt)
        arrived = wait_for(lambda: row_of(cluster, cluster.decode)["kv_bytes_received"] - before)
        disturb()
        assert arrived < 480 * TOKEN_BYTES
        assert answer.result() == greedy_tokens(cluster.model, prompt, 16)


def test_only_what_the_decode_worker_lacks_travels(cluster):
    for length in (31, 32, 33):
        prompt, reused = fresh(length), (length - 1) // 16 * 16
        longer = prompt + fresh(3)
        with growth(cluster, cluster.decode) as grown:
            replies = [complete(cluster, each, 2) for each in (prompt, prompt, longer)]
        tokens = [reply["choices"][0]["token_ids"] for reply in replies]
        assert tokens == [
            greedy_tokens(cluster.model, each, 2) for each in (prompt, prompt, longer)
        ]
        cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
        assert cached == [0, reused, length // 16 * 16]
        assert grown["kv_bytes_received"] == (3 * length + 3 - sum(cached)) * TOKEN_BYTES
        assert grown["prefill_tokens"] == 0


def test_one_token_across_a_hand_over(cluster):
    prompt = fresh(20)
    ended, tokens = run_job(cluster.decode, request(prompt, 1), source=cluster.prefill)
    assert (ended.error, tokens) == (None, greedy_tokens(cluster.model, prompt, 1))


def test_a_cancel_at_any_stage_drains_both_pools(cluster):
    async def cancel_when(stage):
        async with Client(cluster.decode, cluster.prefill) as client:
            await client.until(lambda load: not load.blocks_held)
            before = client.link.status.load.kv_bytes_received
            client.submit(
                request(fresh(8 if stage == "decoding" else 400), 100 + 400 * (stage == "decoding"))
            )
            if stage == "reserved":
                await client.until(lambda load: load.blocks_held)
            elif stage == "arriving":
                await client.until(lambda load: load.kv_bytes_received > before)
            elif stage == "decoding":
                await client.until(lambda _: len(client.outputs) > 1)
            client.link.cancel(client.job)

    for stage in ("sent", "reserved", "arriving", "decoding"):
        with growth(cluster, cluster.decode) as grown:
            if stage == "reserved":
                cluster.prefill.freeze()
            asyncio.run(cancel_when(stage))
            cluster.prefill.thaw()
        assert grown["generated_tokens"] < (499 if stage == "decoding" else 1)


def test_a_late_write_does_not_touch_the_next_owner_of_its_blocks(cluster):
    prompt = fresh(100)

    async def scenario():
        async with Client(cluster.decode, cluster.prefill) as x, Client(cluster.decode) as y:
            await x.until(lambda _: True)
            before = x.link.status.load.kv_bytes_received
            x.submit(request(fresh(500), 4))
            await x.until(lambda load: load.kv_bytes_received > before)
            cluster.prefill.freeze()
            x.link.cancel(x.job)
            y.submit(request(prompt, 300))
            await y.until(lambda _: y.outputs)
            cluster.prefill.thaw()
            await y.result()
            return y.tokens

    assert asyncio.run(scenario()) == greedy_tokens(cluster.model, prompt, 300)


def test_a_lease_is_renewed_in_a_queue_and_a_full_queue_pushes_back(cluster):
    prompt = fresh(20)

    async def scenario():
        ahead = [Client(cluster.prefill) for _ in range(4)]
        for client in ahead:
            (await client.__aenter__()).submit(request(fresh(20), 490))
        await ahead[0].until(lambda load: load.running + load.waiting == 4)
        async with Client(cluster.decode, cluster.prefill) as patient:
            patient.submit(request(prompt, 16))
            await ahead[0].until(lambda load: load.waiting == 4)
            cluster.prefill.freeze()  # so that the queue is still full when the next one comes
            async with Client(cluster.decode, cluster.prefill) as refused:
                refused.submit(request(fresh(20), 16))
                await asyncio.sleep(0.2)
                cluster.prefill.thaw()
                assert (await refused.result()).error == "busy"
            started = asyncio.get_running_loop().time()
            await patient.result()
            assert asyncio.get_running_loop().time() - started > float(PEER_TIMEOUT[1])
        for client in ahead:
            await client.__aexit__()
        return patient.tokens

    with growth(cluster, cluster.decode) as grown:
        assert asyncio.run(scenario()) == greedy_tokens(cluster.model, prompt, 16)
    assert grown["prefill_tokens"] == 0


def test_preemption_after_the_hand_over(cluster):
    prompts = [fresh(10) for _ in range(3)]
    with growth(cluster, cluster.decode) as grown:
        answers = all_at_once(cluster, prompts, 250)
    assert answers == [greedy_tokens(cluster.model, prompt, 250) for prompt in prompts]
    assert grown["preemptions"] > 0


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_a_side_freezes_in_mid_transfer(cluster, side):
    frozen, other = (cluster.prefill, cluster.decode)[:: 1 if side == "prefill" else -1]
    try:
        in_mid_transfer(cluster, frozen.freeze)
        assert row_of(cluster, other)["state"] == "ready"
    finally:
        frozen.thaw()


@pytest.mark.slow
@pytest.mark.parametrize("connector", CONNECTORS)
@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_a_side_is_killed_in_mid_transfer(deep_model, connector, side):
    with slow_pair(deep_model, connector) as cluster:
        in_mid_transfer(cluster, getattr(cluster, side).kill)
        cluster.wait_idle()


def test_a_source_that_is_not_there_costs_only_time(cluster):
    prompt = fresh(20)

    async def with_source(source):
        async with Client(cluster.decode) as client:
            client._source = source
            client.submit(request(prompt, 4))
            return (await client.result()).error, client.tokens

    with zmq.Context() as context, context.socket(zmq.ROUTER) as silent:
        secure_client(silent, default_secret())
        silent.curve_server = True
        port = silent.bind_to_random_port("tcp://127.0.0.1")
        for source in ("no address", f"tcp://127.0.0.1:{port}"):
            assert asyncio.run(with_source(source)) == (
                None,
                greedy_tokens(cluster.model, prompt, 4),
            )


def test_another_models_worker_gets_no_kv(cluster):
    there = Destination((Endpoint(address_of(cluster.decode), ()),), 0, "other", ())
    ended, _ = run_job(cluster.prefill, request(fresh(5)) | {"destination": there})
    assert ended.error == "invalid"
    assert "differ" in ended.message


def test_malformed_frames_are_dropped_and_counted(cluster):
    rng, whole = random.Random(0), encode(Generate(job=1, **request([1, 2, 3])))
    frames = [b"", b"\x02" + whole[1:], *(whole[:end] for end in range(1, len(whole)))]
    frames += [b"\x01" + rng.randbytes(rng.randrange(60)) for _ in range(200)]
    with (
        growth(cluster, cluster.decode) as grown,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as socket,
    ):
        socket.linger = 5000
        secure_client(socket, default_secret())
        socket.connect(address_of(cluster.decode))
        for frame in frames:
            socket.send(frame)
        socket.send_multipart([whole, whole])
    assert grown["dropped_frames"] == len(frames) + 1


def test_a_cached_prefix_is_borrowed_as_far_as_it_goes(cluster):
    first = fresh(40)
    _, answer = run_job(cluster.decode, request(first, 30))
    second, lender = first + answer + fresh(30), {"prefix_from": address_of(cluster.decode)}
    with growth(cluster, cluster.prefill) as grown:
        _, tokens = run_job(cluster.decode, request(second, 8) | lender, source=cluster.prefill)
        _, unknown = run_job(cluster.prefill, request(other := fresh(40), 2) | lender)
    assert tokens == greedy_tokens(cluster.model, second, 8)
    assert unknown == greedy_tokens(cluster.model, other, 2)
    assert grown["kv_bytes_received"] == 64 * TOKEN_BYTES
    assert grown["prefill_tokens"] == len(second) - 64 + len(other)


def test_a_running_request_moves_with_all_its_kv(cluster):
    prompt = fresh(21)

    async def scenario():
        async with Client(cluster.prefill) as old, Client(cluster.decode) as new:
            old.submit(request(prompt, 480))
            await old.until(lambda _: old.tokens)
            so_far = old.tokens
            new.submit(
                request(prompt, 480, output=so_far) | {"prefix_from": address_of(cluster.prefill)}
            )
            await new.until(lambda _: new.tokens)
            old.link.cancel(old.job)
            await new.result()
            return so_far + new.tokens

    with growth(cluster, cluster.decode) as grown:
        assert asyncio.run(scenario()) == greedy_tokens(cluster.model, prompt, 480)
    assert grown["prefill_tokens"] == 0


def test_a_grammar_crosses_the_hand_over_and_a_bad_one_is_refused(cluster):
    fields = {"temperature": 1.0, "ignore_eos": False}
    good, bad = (request([1, 2], 9, grammar=g, **fields) for g in ("start: /[ab]{5}/", "start: x"))
    ended, tokens = run_job(cluster.decode, good, source=cluster.prefill)
    assert (ended.error, len(tokens)) == (None, 6)
    assert tokens == run_job(cluster.prefill, good)[1]
    ended, tokens = run_job(cluster.decode, bad, source=cluster.prefill)
    assert (ended.error, tokens) == ("invalid", [])
