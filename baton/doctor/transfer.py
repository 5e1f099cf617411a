"""Tests a KV transfer between two workers, by checksum and against computing the prompt."""

import asyncio
import random
import secrets
from typing import NamedTuple

from baton.doctor.findings import Finding
from baton.doctor.reach import wait_for
from baton.proto.control import Ended, Generate, Output
from baton.proto.directory import WorkerInfo
from baton.proto.sampling import SamplingParams
from baton.services.common.link import WorkerLink, new_job_id

PROMPT_TOKENS = 512
JOB_SECONDS = 120
# The largest difference allowed in a log-probability. Rounding in 16 bits stays well below it.
TOLERANCE = 0.5


class Reached(NamedTuple):
    info: WorkerInfo
    link: WorkerLink


class _Trial(NamedTuple):
    scores: list[float]
    # True if the receiver gave up on the transfer. It passes a source's first token on during the
    # transfer, so a first token that comes after that stage was sampled by the receiver itself.
    gave_up: bool
    intact: bool | None


class _JobError(Exception):
    pass


async def check_pair(sender: Reached, receiver: Reached) -> Finding:
    subject = f"{sender.info.id} -> {receiver.info.id}"
    if sender.info.fingerprint != receiver.info.fingerprint:
        return Finding(subject, "their weights or KV types differ, so no KV moves between them")
    length = min(PROMPT_TOKENS, sender.info.max_model_len // 2, receiver.info.max_model_len // 2)
    prompt = random.choices(range(receiver.info.vocab_size), k=length)
    received = _bytes_received(receiver.link)
    try:
        moved = await _run(receiver.link, prompt, source=sender.info.address)
        computed = await _run(receiver.link, prompt, source=None)
    except _JobError as error:
        return Finding(subject, f"the trial failed: {error}", "Try again, and read both logs.")
    await asyncio.gather(_next_status(sender.link), _next_status(receiver.link))

    # The route may be left from an earlier transfer, so it does not show that this one happened.
    routes = sender.link.status.load.kv_routes if sender.link.status else {}
    route = next((routes[each] for each in receiver.info.kv_addresses if each in routes), None)
    damage = "The KV is damaged on its way. Try another --kv-connector on both, and report it."
    if moved.intact is False:
        return Finding(subject, "the checksums of the KV differ between the two", damage)
    if route is not None and route.error:
        remedy = (
            f"Let {sender.info.id} reach {', '.join(receiver.info.kv_addresses)}, "
            "and give both the same --kv-connector and --encrypt-kv."
        )
        return Finding(subject, route.error, remedy)
    if route is None or moved.gave_up or _bytes_received(receiver.link) == received:
        remedy = f"Let {receiver.info.id} reach {sender.info.address}. Its log has the cause."
        return Finding(subject, "no KV arrived, and the receiver computed the prompt", remedy)
    text = f"{route.way}, {route.bytes_per_s / 1e6:,.0f} MB/s"
    text += ", checksums match" if moved.intact else ", not checksummed"
    pairs = zip(moved.scores, computed.scores, strict=True)
    difference = max(abs(one - other) for one, other in pairs)
    if not difference <= TOLERANCE:
        return Finding(subject, f"{text}, but log-probabilities are {difference:.2f} off", damage)
    return Finding(subject, f"{text}, log-probabilities within {difference:.4f}")


def _bytes_received(link: WorkerLink) -> int:
    return link.status.load.kv_bytes_received if link.status else 0


async def _next_status(link: WorkerLink) -> None:
    earlier = link.status
    await wait_for(lambda: link.status is not earlier, JOB_SECONDS)


async def _run(link: WorkerLink, prompt: list[int], source: str | None) -> _Trial:
    """Scores a forced continuation of `prompt`. A new cache salt prevents any cache hit."""
    params = SamplingParams(
        max_tokens=8,
        temperature=0,
        ignore_eos=True,
        logit_bias={prompt[0]: 100},
        logprobs=0,
        cache_salt=secrets.token_hex(),
    )
    messages: asyncio.Queue[Output | Ended] = asyncio.Queue()
    job, outputs = new_job_id(), list[Output]()
    weights = link.status.weights.weights if link.status and link.status.weights else ""
    request = Generate(
        job=job, prompt=prompt, params=params, source=source, checksum=True, weights=weights
    )
    link.submit(request, messages.put_nowait)
    try:
        async with asyncio.timeout(JOB_SECONDS):
            while isinstance(message := await messages.get(), Output):
                outputs.append(message)
    except TimeoutError:
        link.cancel(job)
        raise _JobError(f"no answer in {JOB_SECONDS} s") from None
    if message.error:
        raise _JobError(message.message)
    scores = [logprob.value for output in outputs for logprob in output.logprobs or ()]
    return _Trial(scores, "transfer" in (outputs[0].stages or {}), message.intact)
