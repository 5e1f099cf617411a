"""The router against scripted workers, for faults that a real one cannot show on demand."""

import asyncio
import contextlib
from functools import partial

import pytest
from redis import Redis

from baton.proto.control import Cancel, Load, Status
from baton.proto.sampling import Logprob, SamplingParams
from baton.services.directory import Directory, Match, publisher
from baton.services.router import Admission, ModelLimits, ServingError, unindexed
from baton.services.router.costs import Demand
from baton.services.router.history import MAX_WORKERS_AT_RISK
from baton.services.router.retries import MAX_LOSSES, MAX_REFUSALS
from tests.services.router.stage import PROMPT, failure, read_all
from tests.services.router.support import chain, eventually

pytestmark = pytest.mark.anyio

LOGPROBS = [Logprob(-1.0, [], [])]


async def test_a_request_goes_to_the_decode_worker_and_names_its_source(stage):
    prefill, decode = await stage.add("p", "prefill"), await stage.add("d", "decode")
    generation = await stage.generate()
    request = await decode.next_request()
    assert (request.prompt, request.source) == (PROMPT, prefill.info.address)
    await decode.emit(request, 0, [5], cached_tokens=32)
    await decode.emit(request, 1, [6, 7], finish="stop")
    assert await read_all(generation) == {0: [5, 6, 7]}
    assert (generation.cached_tokens, prefill.requests) == (32, [])


@pytest.mark.parametrize("fault", ["lost", "gap", "repeat", "ended", "forgot", "mute", "stalled"])
async def test_each_choice_continues_elsewhere_from_its_own_tokens(stage, fault):
    first = await stage.add("first", "both")
    generation = await stage.generate(n=5, prompt_logprobs=0)
    second = await stage.add("second", "both")
    request = await first.next_request()
    await first.emit(request, 0, [1, 2], cached_tokens=0, prompt_logprobs=LOGPROBS)
    await first.emit(request, 0, [3], choice=1, finish="stop")
    await first.emit(request, 0, [4], choice=3)
    match fault:
        case "lost" | "ended":
            await first.end(request, "lost" if fault == "lost" else None)
        case "gap" | "repeat":
            await first.emit(request, 3 if fault == "gap" else 1, [99])
            await first.emit(request, 2, [98])
        case "forgot":
            first.clients.clear()
        case "mute":
            first.mute = True
        case "stalled":
            first.state = "stalled"

    retries = [await second.next_request() for _ in range(3)]
    assert {r.choices: r.output for r in retries} == {(2, 4): [], (0,): [1, 2], (3,): [4]}
    for retry in retries:
        assert retry.params == SamplingParams(max_tokens=10)
        for choice in retry.choices:
            await second.emit(retry, len(retry.output), [7], choice, finish="stop", cached_tokens=9)
    assert await read_all(generation) == {0: [1, 2, 7], 1: [3], 2: [7], 3: [4, 7], 4: [7]}
    assert (generation.cached_tokens, generation.prompt_logprobs) == (0, LOGPROBS)


async def test_nothing_is_yielded_before_the_prompts_logprobs(stage):
    worker = await stage.add("w", "both")
    generation = await stage.generate(n=2, prompt_logprobs=0)
    first_outputs = asyncio.create_task(anext(generation))
    request = await worker.next_request()
    await worker.emit(request, 0, [1], choice=1, finish="stop")
    await worker.end(request, "lost")

    retry = await worker.next_request()
    assert (retry.choices, retry.params.prompt_logprobs) == ((0, 1), 0)
    await worker.emit(retry, 0, [1], choice=1, finish="stop")
    await asyncio.sleep(0.05)
    assert not first_outputs.done()
    await worker.emit(retry, 0, [2], prompt_logprobs=LOGPROBS)
    assert [output.tokens for output in await first_outputs] == [[1], [2]]
    assert generation.prompt_logprobs == LOGPROBS


async def test_stopping_a_choice_and_leaving_both_reach_the_worker(stage):
    worker = await stage.add("w", "both")
    async with stage.router.generate(PROMPT, SamplingParams(max_tokens=9), 2) as generation:
        request = await worker.next_request()
        await worker.emit(request, 0, [1])
        await anext(generation)
        await worker.emit(request, 1, [2])
        await asyncio.sleep(0.05)
        generation.stop(0)
        await worker.emit(request, 2, [3])
        await worker.emit(request, 0, [4], choice=1)
        assert [output.tokens for output in await anext(generation)] == [[4]]
    await eventually(lambda: worker.cancels, [Cancel(request.job, 0), Cancel(request.job)])


async def test_stopping_the_last_choice_ends_the_iteration(stage):
    worker = await stage.add("w", "both")
    generation = await stage.generate()
    request = await worker.next_request()
    await worker.emit(request, 0, [1])
    await anext(generation)
    generation.stop(0)
    assert await read_all(generation) == {}
    await eventually(lambda: worker.cancels, [Cancel(request.job)])


async def test_a_busy_worker_is_passed_over_and_asked_only_once(stage):
    full = await stage.add("full", "both")
    full.refusal = "busy"
    assert (await failure(await stage.generate())).kind == "busy"
    assert len(full.requests) == 1

    free = await stage.add("free", "both")
    free.load = Load(blocks_total=10_000, queued_tokens=5000)  # or it would be the first choice
    await eventually(lambda: stage.router.workers()[0].load.queued_tokens, 5000)
    generation = await stage.generate()
    await free.emit(await free.next_request(), 0, [1], finish="stop")
    assert await read_all(generation) == {0: [1]}
    assert len(full.requests) == 2


@pytest.mark.parametrize(
    ("refusal", "kind", "attempts"),
    [
        ("busy", "busy", MAX_REFUSALS),
        ("lost", "unavailable", MAX_WORKERS_AT_RISK),
        ("invalid", "invalid", 1),
    ],
)
async def test_attempts_are_bounded(stage, refusal, kind, attempts):
    workers = [await stage.add(f"w{n}", "both") for n in range(5)]
    for worker in workers:
        worker.refusal = refusal
    assert (await failure(await stage.generate())).kind == kind
    assert (
        sorted(len(worker.requests) for worker in workers) == [0] * (5 - attempts) + [1] * attempts
    )


async def test_a_worker_that_loses_a_job_and_lives_is_not_tried_for_ever(stage):
    worker = await stage.add("w", "both")
    generation = await stage.generate(max_tokens=1000)
    for _ in range(MAX_LOSSES):
        request = await worker.next_request()
        await worker.emit(request, len(request.output), [1])
        await worker.end(request, "lost")
    assert (await failure(generation)).kind == "unavailable"
    assert len(worker.requests) == MAX_LOSSES


async def test_an_answer_is_fetched_from_its_writer_before_the_index_shows_it(stage):
    await stage.add("p", "prefill")
    decode, answer = await stage.add("d", "decode"), [7] * 40
    generation = await stage.generate(max_tokens=40)
    request = await decode.next_request()
    assert request.prefix_from is None
    await decode.emit(request, 0, answer, finish="length")
    await read_all(generation)
    await stage.generate([*PROMPT, *answer, 1, 2, 3])
    assert (await decode.next_request()).prefix_from == decode.info.address


async def test_with_no_worker_left_the_tokens_so_far_come_before_the_error(stage):
    with pytest.raises(ServingError, match="no worker"):
        await stage.generate()
    worker = await stage.add("w", "both")
    generation = await stage.generate()
    await worker.emit(await worker.next_request(), 0, [1])
    worker.mute = True
    await eventually(stage.states, {"w": "unreachable"})
    assert [output.tokens for output in await anext(generation)] == [[1]]
    assert (await failure(generation)).kind == "unavailable"
    assert not stage.router.ready
    with pytest.raises(ServingError, match="no worker"):
        stage.router.limits()


async def test_a_burst_spreads_before_any_status_shows_it(stage):
    prefills = [await stage.add(f"p{n}", "prefill") for n in range(2)]
    decodes = [await stage.add(f"d{n}", "decode") for n in range(2)]
    await asyncio.gather(*(stage.generate([n] * (700 if n == 0 else 100)) for n in range(8)))
    await eventually(lambda: [len(worker.requests) for worker in decodes], [4, 4])
    sources = [request.source for worker in decodes for request in worker.requests]
    assert sorted(sources.count(worker.info.address) for worker in prefills) == [1, 7]


async def test_the_load_of_other_gateways_counts(stage):
    loaded, idle = await stage.add("loaded", "both"), await stage.add("idle", "both")
    loaded.load = Load(blocks_total=10_000, queued_tokens=5000)
    await eventually(lambda: stage.router.workers()[1].load.queued_tokens, 5000)
    for n in range(3):
        await stage.generate([n] * 100)
    await eventually(lambda: len(idle.requests), 3)


async def test_a_late_status_does_not_pass_own_work_off_as_anothers(stage):
    worker = await stage.add("w", "both")
    worker.mute = True
    await asyncio.sleep(0.05)
    generation = await stage.generate()
    await worker.emit(await worker.next_request(), 0, [1], finish="stop")
    await read_all(generation)
    known = stage.router._fleet.workers["w"]
    late = Load(blocks_total=10_000, queued_tokens=len(PROMPT))
    for others in (0, len(PROMPT)):  # the second status cannot be about the job
        known.note_status(Status("w", "ready", late))
        assert (
            known.candidate([], Match(), 0, Demand(tokens=1, new_tokens=1)).queued_tokens == others
        )


async def test_a_prefix_is_expected_where_it_was_sent_until_the_index_can_tell(stage, monkeypatch):
    monkeypatch.setattr(unindexed, "INDEX_LAG_SECONDS", 0)
    first, second = await stage.add("first", "prefill"), await stage.add("second", "prefill")
    generations = [await stage.generate([*PROMPT, n], max_tokens=1) for n in range(3)]
    for generation in generations:
        request = await first.next_request()
        await first.emit(request, 0, [1], finish="length")
        await first.end(request)
        await read_all(generation)

    await asyncio.sleep(0.02)
    second.publisher.record(dict.fromkeys(chain(PROMPT[:160]), "device"))
    async with contextlib.aclosing(Directory(stage.redis_url)) as directory:
        await eventually(lambda: directory.matches([chain(PROMPT)]), {"second": (160, 160, 0)})
    await stage.generate([7] * 20, max_tokens=1)  # now a tie would go to the first
    await stage.generate(max_tokens=1)
    await eventually(lambda: len(second.requests), 2)


async def test_a_large_fleet_is_sampled_but_a_prefix_is_never_missed(stage):
    workers = [await stage.add(f"w{n}", "prefill", wait=False) for n in range(40)]
    workers[7].publisher.record(dict.fromkeys(chain(PROMPT), "device"))
    await eventually(lambda: list(stage.states().values()), ["ready"] * 40)
    async with contextlib.aclosing(Directory(stage.redis_url)) as directory:
        await eventually(lambda: directory.matches([chain(PROMPT)]), {"w7": (320, 320, 0)})
    for _ in range(5):
        await stage.generate([*PROMPT, 99], max_tokens=1)
    await eventually(lambda: len(workers[7].requests), 5)

    for n in range(20):
        # Only this gateway knows where the first went. Both end before the next two begin, or a
        # queue behind an earlier pair could rightly part them.
        async with contextlib.AsyncExitStack() as pair:
            for _ in range(2):
                job = stage.router.generate([n] * 320, SamplingParams(max_tokens=1), 1)
                await pair.enter_async_context(job)
    await eventually(lambda: sum(len(worker.requests) for worker in workers), 45)
    served = [{request.prompt[-1] for request in worker.requests} for worker in workers]
    assert sum(map(len, served)) == 1 + 20
    assert sum(map(bool, served)) >= 15


async def test_a_large_fleet_rounds_the_middle_of_a_long_prompt_down(stage):
    workers = [await stage.add(f"w{n}", "prefill", wait=False) for n in range(13)]
    await eventually(lambda: list(stage.states().values()), ["ready"] * 13)
    for n, (held, counted) in enumerate([(64, 64), (1008, 768), (2976, 2976), (2992, 2992)]):
        prompt = [n] * 3000
        workers[n].publisher.record(dict.fromkeys(chain(prompt[:held]), "device"))
        async with contextlib.aclosing(Directory(stage.redis_url)) as directory:
            found = partial(directory.matches, [chain(prompt)])
            await eventually(found, {f"w{n}": (held, held, 0)})
        async with stage.router.generate(prompt, SamplingParams(max_tokens=1), 1) as generation:
            route = generation.trace.route
        assert (route.lender or route.worker, route.computed_tokens) == (f"w{n}", 3000 - counted)


async def test_readiness_waits_for_the_initial_workers_only_once(stage):
    await stage.start(initial_workers=2)
    await stage.add("short", "prefill", max_model_len=100)
    assert not stage.router.ready
    long = await stage.add("long", "decode", max_model_len=200)
    assert (stage.router.ready, stage.router.limits()) == (True, ModelLimits(200, 1000, (100,)))
    long.state = "stopping"
    await eventually(stage.states, {"short": "ready", "long": "stopping"})
    assert (stage.router.ready, stage.router.limits()) == (True, ModelLimits(100, 1000))


async def test_a_worker_is_forgotten_only_when_both_silent_and_unlisted(stage, monkeypatch):
    monkeypatch.setattr(publisher, "HEARTBEAT_SECONDS", 60)
    worker = await stage.add("w", "both")
    with Redis.from_url(stage.redis_url) as redis:
        redis.flushall()
    await asyncio.sleep(0.2)
    assert stage.states() == {"w": "ready"}
    worker.mute = True
    await eventually(stage.states, {})


async def test_a_new_worker_at_an_old_address_is_not_taken_for_the_old_one(stage):
    old = await stage.add("old", "both")
    old.close_socket()
    await asyncio.sleep(0.1)  # ZMQ lets go of the port in the background
    await stage.add("new", "both", address=old.info.address)
    await asyncio.sleep(0.3)  # the old link reconnects
    assert stage.states() == {"old": "unreachable", "new": "ready"}


async def test_workers_that_cannot_be_used_are_logged_once(stage, caplog):
    await stage.add("other-model", "both", wait=False, config_digest="other")
    await stage.add("good", "both")
    await asyncio.sleep(0.1)
    assert stage.states() == {"good": "ready"}
    assert caplog.text.count("another config.json") == 1


async def test_a_salt_keeps_prefixes_apart(stage):
    await stage.add("p", "prefill")
    decode = await stage.add("d", "decode")
    decode.publisher.record(dict.fromkeys(chain(PROMPT, salt="a"), "device"))
    async with contextlib.aclosing(Directory(stage.redis_url)) as directory:
        await eventually(lambda: directory.matches([chain(PROMPT, salt="a")]), {"d": (320, 320, 0)})
    for salt, lender in [("", None), ("b", None), ("a", decode.info.address)]:
        async with stage.router.generate(PROMPT, SamplingParams(max_tokens=9, cache_salt=salt), 1):
            assert (await decode.next_request()).prefix_from == lender


async def test_the_trace_follows_a_request_across_workers(stage):
    await stage.add("p", "prefill")
    first = await stage.add("d1", "decode")
    generation = await stage.generate()
    second = await stage.add("d2", "decode")
    request = await first.next_request()
    await first.emit(request, 0, [1], stages={"queue": 1, "compute": 2})
    await first.end(request, "lost")
    await second.emit(await second.next_request(), 1, [2], finish="stop", stages={"compute": 4})
    await read_all(generation)
    trace = generation.trace
    assert (trace.route.worker, trace.route.source, trace.route.reason) == ("d1", "p", "load")
    assert (trace.workers, trace.stages) == (["p", "d1", "d2"], {"queue": 1, "compute": 6})
    assert (trace.failovers, trace.migrations) == (1, 0)
    assert trace.routing_seconds > 0


async def test_a_new_role_counts_before_redis_lists_it(stage):
    first, second = await stage.add("first", "prefill"), await stage.add("second", "decode")
    await stage.router.set_role("first", "decode")
    await stage.router.set_role("second", "prefill")
    await asyncio.sleep(0.1)  # Redis, which has the old roles, is read again
    assert [view.info.role for view in stage.router.workers()] == ["decode", "prefill"]
    await stage.generate()
    assert (await first.next_request()).source == second.info.address

    with pytest.raises(KeyError):
        await stage.router.drain("third")
    first.mute = True
    with pytest.raises(ServingError, match="first does not answer"):
        await stage.router.drain("first")


async def test_a_standing_queue_refuses_newcomers_but_no_urgent_or_begun_request(stage):
    await stage.start(max_queue_seconds=1)
    worker = await stage.add("w", "both")
    await stage.generate(admission=(admission := Admission()))
    begun = await worker.next_request()
    await worker.emit(begun, 0, [1])
    for _ in range(20):
        await stage.generate()
    await asyncio.sleep(0.3)
    with pytest.raises(ServingError, match="queues are full"):
        await stage.generate()
    await stage.generate(priority=-1)
    await worker.end(begun, "lost")
    await eventually(lambda: (len(worker.requests), worker.requests[-1].output), (23, [1]))
    await stage.generate(admission=admission)
    await eventually(lambda: [r.admitted for r in worker.requests], [False] * 22 + [True] * 2)

    other = await stage.add("other", "both")
    other.load = Load(blocks_total=10_000, running=99)
    await eventually(lambda: stage.router.workers()[0].load.running, 99)
    await stage.generate()
    await other.next_request()
