"""Routing and failover with real workers, seen from outside the gateway."""

import asyncio
import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from baton.services.common.processes import free_port
from baton.services.directory import Directory
from tests.services.router import chaos, faults
from tests.services.router.fleet import FLAGS, PEER_TIMEOUT, living
from tests.services.router.support import chain
from tests.support.cluster import wait_for
from tests.support.oracle import greedy_tokens

TWO_BLOCKS = 32

_rng = random.Random(0)


def new_tokens(count):
    return _rng.choices(range(256), k=count)


def complete(cluster, prompt, max_tokens=2, **fields):
    extra = {"ignore_eos": True, "return_token_ids": True}
    fields.setdefault("temperature", 0)
    return cluster.openai.completions.create(
        model=cluster.model, prompt=prompt, max_tokens=max_tokens, extra_body=extra, **fields
    )


def cached_tokens(cluster, prompt):
    return complete(cluster, prompt).usage.prompt_tokens_details.cached_tokens


def counts(rows, counter, role):
    return {r["pid"]: r[counter] for r in rows if r["role"] == role and r["state"] == "ready"}


@contextlib.contextmanager
def growth(cluster, counter, role):
    """Gives a dict that is filled on leaving: pid -> how much the counter grew, if it did.

    Nothing may have been sent since the last `wait_idle`, with which every test ends.
    """
    before, grown = counts(cluster.workers(), counter, role), {}
    yield grown
    after = counts(cluster.wait_idle(), counter, role)
    grown |= {pid: after[pid] - before[pid] for pid in after if after[pid] > before[pid]}


def indexed(cluster, prompt):
    """pid -> how much of the prompt Redis says that prefill worker holds."""

    async def read():
        async with contextlib.aclosing(Directory(cluster.redis_url)) as directory:
            infos = [info for info in await directory.workers() or [] if info.role == "prefill"]
            chains = [chain(prompt, info.fingerprint) for info in infos]
            held = await directory.matches(chains)
            return {info.pid: held[info.id].tokens for info in infos if info.id in held}

    return asyncio.run(read())


def test_a_repeated_long_prefix_goes_to_the_worker_that_holds_it(cluster):
    prefixes = new_tokens(320), new_tokens(320)
    with growth(cluster, "prefill_tokens", "prefill") as cold:
        assert [cached_tokens(cluster, prefix + new_tokens(5)) for prefix in prefixes] == [0, 0]
    assert list(cold.values()) == [325, 325]

    cluster.restart_gateway()  # so that only the index can know
    cluster.wait_ready()
    with growth(cluster, "prefill_tokens", "prefill") as warm:
        for which in (0, 0, 0, 1, 1, 0):
            assert cached_tokens(cluster, prefixes[which] + new_tokens(5)) == 320
    assert sorted(warm.values()) == [2 * 5, 4 * 5]


def test_a_burst_spreads_over_both_roles(cluster):
    prompts = [new_tokens(100) for _ in range(16)]
    with (
        growth(cluster, "prefill_tokens", "prefill") as prefilled,
        growth(cluster, "generated_tokens", "decode") as decoded,
        ThreadPoolExecutor(len(prompts)) as pool,
    ):
        list(pool.map(lambda prompt: complete(cluster, prompt, 30), prompts))
    for work in (prefilled, decoded):
        assert len(work) == 2
        assert min(work.values()) >= sum(work.values()) / 4


def computed_tokens(cluster):
    return sum(row["prefill_tokens"] for row in cluster.wait_idle() if row["state"] == "ready")


def test_a_next_turn_computes_little_more_than_its_new_tokens(cluster):
    before, history = computed_tokens(cluster), []
    for _ in range(3):  # with no pause, so the index may not show the last answer yet
        prompt = history + new_tokens(40)
        answer = complete(cluster, prompt, 100)
        history = prompt + answer.choices[0].token_ids
    assert computed_tokens(cluster) - before <= 3 * 40 + 2 * TWO_BLOCKS
    assert answer.usage.prompt_tokens_details.cached_tokens >= 280 - TWO_BLOCKS
    assert history[-100:] == greedy_tokens(cluster.model, prompt, 100)


@pytest.mark.slow
def test_a_real_chats_second_turn_computes_only_its_new_tokens(smol_cluster):
    def ask(content):
        messages.append({"role": "user", "content": content})
        return smol_cluster.openai.chat.completions.create(
            model=smol_cluster.model, messages=messages, max_tokens=80, temperature=0
        )

    messages = []
    first = ask("Tell me a long story about a relay race.")
    assert first.usage.completion_tokens > 2 * TWO_BLOCKS
    messages.append({"role": "assistant", "content": first.choices[0].message.content})
    before = computed_tokens(smol_cluster)
    new = ask("Who won?").usage.prompt_tokens - first.usage.total_tokens
    assert computed_tokens(smol_cluster) - before <= new + TWO_BLOCKS


def test_serving_goes_on_without_redis_and_the_index_comes_back(cluster):
    evicted, kept = new_tokens(325), new_tokens(325)
    complete(cluster, evicted)
    wait_for(lambda: indexed(cluster, evicted))

    cluster.redis.kill()
    for prompt in [*(new_tokens(500) for _ in range(8)), kept]:
        assert complete(cluster, prompt).usage.completion_tokens == 2
    cluster.restart_redis()
    wait_for(lambda: list(indexed(cluster, kept).values()) == [320])
    assert indexed(cluster, evicted) == {}
    time.sleep(1.1)  # the gateway has polled, and no longer merely remembers where it sent `kept`
    assert [cached_tokens(cluster, kept) for _ in range(2)] == [320, 320]


def test_the_check_excuses_only_near_ties(cluster):
    rng = random.Random(0)
    for temperature, grammar in [(0, None), (1, None), (1, chaos.GRAMMAR)]:
        (request,) = chaos.mixed_requests(rng, 1)
        request |= {"temperature": temperature, "n": 2, "max_tokens": 30, "frequency_penalty": 0.5}
        request |= {"structured_outputs": grammar, "ignore_eos": not grammar}
        (answer,) = chaos.answers(cluster, [request])
        tokens, text = answer[1]
        best = [
            chaos.next_scores(cluster.model, request, 1, tokens[:n]).argmax() for n in range(30)
        ]
        assert best == tokens
        wrong = [answer[0], ([*tokens[:-1], tokens[-1] ^ 1], text)]
        with pytest.raises(AssertionError, match="choice 1 differs at token 29"):
            chaos.count_near_ties(cluster.model, [request], [answer], [wrong])


def test_short_chaos(cluster):
    rounds = [
        [(faults.freeze, "decode"), (faults.restart_redis, None)],
        [(faults.drain_under_a_stream, None), (faults.change_role, "prefill")],
        [(faults.kill, "prefill"), (faults.kill, "decode")],
    ]
    faults.run_rounds(cluster, random.Random(0), rounds, 12)
    wait_for(lambda: sum(row["state"] == "ready" for row in cluster.workers()) == 2)


@pytest.mark.slow
def test_a_worker_restarted_on_its_old_port_starts_with_an_empty_index(cluster):
    for worker in living(cluster, "prefill"):
        assert worker.stop() == 0
    flags = ("--port", free_port(), *PEER_TIMEOUT, *FLAGS["prefill"])
    old = cluster.add_worker("prefill", *flags)
    cluster.wait_ready()
    prompt = new_tokens(325)
    complete(cluster, prompt)
    wait_for(lambda: indexed(cluster, prompt) == {old.pid: 320})

    old.kill()
    new = cluster.add_worker("prefill", *flags)
    cluster.wait_ready()
    wait_for(lambda: [r["pid"] for r in cluster.workers() if r["role"] == "prefill"] == [new.pid])
    assert indexed(cluster, prompt) == {}
    complete(cluster, prompt)
    wait_for(lambda: indexed(cluster, prompt) == {new.pid: 320})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "fields"),
    [
        ("freeze", {}),
        ("kill", {"n": 3, "seed": 5, "temperature": 1, "frequency_penalty": 0.5}),
    ],
)
def test_a_stream_outlives_its_decode_worker_with_the_same_text(cluster, fault, fields):
    prompt = new_tokens(70)
    with growth(cluster, "generated_tokens", "decode") as undisturbed:
        expected = complete(cluster, prompt, 400, **fields).choices
    # It has the prompt cached now, so it is chosen again.
    (victim,) = (s for s in living(cluster, "decode") if s.pid in undisturbed)

    tokens, texts = [[] for _ in expected], ["" for _ in expected]
    with growth(cluster, "generated_tokens", "decode") as continued:
        for chunk in complete(cluster, prompt, 400, stream=True, **fields):
            for choice in chunk.choices:
                tokens[choice.index] += choice.token_ids
                texts[choice.index] += choice.text
            if victim.expected and len(tokens[0]) >= 10:
                getattr(victim, fault)()
    if fault == "freeze":
        victim.thaw()
        cluster.wait_ready()
    assert tokens == [choice.token_ids for choice in expected]
    assert texts == [choice.text for choice in expected]
    (by_survivor,) = continued.values()
    assert 0 < by_survivor < undisturbed[victim.pid]


@pytest.mark.slow
def test_a_drained_workers_stream_moves_with_nothing_computed_again(cluster):
    prompt, fields = new_tokens(30), {"n": 3, "seed": 5, "temperature": 1, "presence_penalty": 1}
    with growth(cluster, "generated_tokens", "decode") as undisturbed:
        expected = complete(cluster, prompt, 480, **fields).choices
    (victim,) = (s for s in living(cluster, "decode") if s.pid in undisturbed)

    tokens, lost = [[] for _ in expected], chaos.continued_jobs(cluster)
    with (
        growth(cluster, "generated_tokens", "decode") as moved,
        growth(cluster, "prefill_tokens", "decode") as recomputed,
        growth(cluster, "prefill_tokens", "prefill") as prefilled,
    ):
        for chunk in complete(cluster, prompt, 480, stream=True, **fields):
            for choice in chunk.choices:
                tokens[choice.index] += choice.token_ids
            if victim.expected:
                victim.expected = False
                victim.process.terminate()
        assert victim.process.wait(30) == 0
    assert tokens == [choice.token_ids for choice in expected]
    assert (len(moved), recomputed, chaos.continued_jobs(cluster)) == (1, {}, lost)
    assert sum(prefilled.values()) <= len(prompt)


@pytest.mark.slow
def test_the_last_worker_serves_alone_and_its_death_is_a_prompt_error(cluster):
    prompt = new_tokens(40)
    expected = complete(cluster, prompt, 20).choices[0].token_ids
    last, *others = living(cluster, "prefill", "decode")
    for worker in others:
        worker.kill()
    wait_for(lambda: [r["pid"] for r in cluster.workers() if r["state"] == "ready"] == [last.pid])
    assert complete(cluster, prompt, 20).choices[0].token_ids == expected

    stream = complete(cluster, prompt, 450, stream=True, timeout=20)
    next(stream)
    last.kill()
    with pytest.raises(openai.APIError, match="no worker"):
        list(stream)
    with pytest.raises(openai.APIStatusError, match="no worker") as refusal:
        complete(cluster, prompt)
    assert refusal.value.status_code == cluster.http.get("/ready").status_code == 503
