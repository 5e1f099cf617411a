"""A real hand-over between two workers, compared with the receiver's own computation."""

import asyncio
import random
import secrets
from typing import NamedTuple

from baton.doctor.findings import Finding
from baton.doctor.reach import wait_for
from baton.proto.control import Ended, Generate, Output
from baton.proto.directory import WorkerInfo
from baton.proto.sampling import SamplingParams
from baton.services.link import WorkerLink, new_job_id

PROMPT_TOKENS = 512
JOB_SECONDS = 120
# Of a log-probability. Rounding in 16 bits stays well below it.
TOLERANCE = 0.5


class Reached(NamedTuple):
    info: WorkerInfo
    link: WorkerLink


class _JobError(Exception):
    pass


async def check_pair(sender: Reached, receiver: Reached) -> Finding:
    subject = f"{sender.info.id} -> {receiver.info.id}"
    if sender.info.fingerprint != receiver.info.fingerprint:
        return Finding(subject, "their weights or KV types differ, so no KV moves between them")
    length = min(PROMPT_TOKENS, sender.info.max_model_len // 2, receiver.info.max_model_len // 2)
    prompt = random.choices(range(receiver.info.vocab_size), k=length)
    try:
        moved = await _scores(receiver.link, prompt, source=sender.info.address)
        computed = await _scores(receiver.link, prompt, source=None)
    except _JobError as error:
        return Finding(subject, f"the trial failed: {error}", "Try again, and read both logs.")
    earlier = sender.link.status
    await wait_for(lambda: sender.link.status is not earlier, JOB_SECONDS)

    routes = sender.link.status.load.kv_routes if sender.link.status else {}
    route = next((routes[each] for each in receiver.info.kv_addresses if each in routes), None)
    if route is None:
        remedy = f"Let {receiver.info.id} reach {sender.info.address}."
        return Finding(subject, "the receiver's request for KV did not arrive", remedy)
    if route.error:
        remedy = (
            f"Let {sender.info.id} reach {', '.join(receiver.info.kv_addresses)}, "
            "and give both the same --kv-connector and --encrypt-kv."
        )
        return Finding(subject, route.error, remedy)
    text = f"{route.way}, {route.bytes_per_s / 1e6:,.0f} MB/s"
    difference = max(abs(one - other) for one, other in zip(moved, computed, strict=True))
    if not difference <= TOLERANCE:
        remedy = "The KV is damaged on its way. Start both with --kv-connector zmq, and report it."
        return Finding(subject, f"{text}, but log-probabilities are {difference:.2f} off", remedy)
    return Finding(subject, f"{text}, log-probabilities within {difference:.4f}")


async def _scores(link: WorkerLink, prompt: list[int], source: str | None) -> list[float]:
    """The log-probabilities of a forced continuation. A new salt keeps every cache out of it."""
    params = SamplingParams(
        max_tokens=8,
        temperature=0,
        ignore_eos=True,
        logit_bias={prompt[0]: 100},
        logprobs=0,
        cache_salt=secrets.token_hex(),
    )
    messages: asyncio.Queue[Output | Ended] = asyncio.Queue()
    job, scores = new_job_id(), list[float]()
    link.submit(Generate(job=job, prompt=prompt, params=params, source=source), messages.put_nowait)
    try:
        async with asyncio.timeout(JOB_SECONDS):
            while isinstance(message := await messages.get(), Output):
                scores += [logprob.value for logprob in message.logprobs or ()]
    except TimeoutError:
        link.cancel(job)
        raise _JobError(f"no answer in {JOB_SECONDS} s") from None
    if message.error:
        raise _JobError(message.message)
    return scores
