"""One request's tokens, across however many workers it takes."""

import asyncio
import logging
from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace

from baton.proto.control import Ended, Generate, Output
from baton.proto.sampling import Logprob, SamplingParams
from baton.services.directory import Match
from baton.services.link import new_job_id
from baton.services.router.costs import Demand
from baton.services.router.dispatch import Booking, Dispatcher, History, Prefix
from baton.services.router.errors import ServingError

# Bounded, so that a request that crashes its worker cannot go through the whole fleet.
# An attempt that gave a good run of tokens was probably not what killed its worker.
MAX_FRUITLESS_LOSSES = 3
FRUITFUL_TOKENS = 32
MAX_LOSSES = 8
MAX_REFUSALS = 3

_log = logging.getLogger(__name__)


@dataclass
class _Job:
    """One attempt at some of the choices."""

    choices: tuple[int, ...]
    booking: Booking
    history: History
    start: int  # the output tokens that each of them had before it


class Generation:
    """Entering submits the request, iterating gives its outputs, and leaving cancels the rest.

    Each item is whatever has arrived since the last. A choice's positions run from 0 with no gap
    or repeat, whichever workers made them. Recovery runs in the links' callbacks, so it does not
    wait for a slow reader.
    """

    def __init__(
        self, dispatcher: Dispatcher, prompt: list[int], params: SamplingParams, n: int
    ) -> None:
        # Both are set before the first outputs are yielded.
        self.cached_tokens = 0
        self.prompt_logprobs: list[Logprob] | None = None
        self._started = False

        self._dispatcher = dispatcher
        self._prompt = prompt
        self._params = params
        self._prefix = Prefix()
        self._open: dict[int, list[int]] = {choice: [] for choice in range(n)}  # tokens so far
        self._jobs: dict[int, _Job] = {}
        self._unread: list[Output] = []
        self._error: ServingError | None = None
        self._news = asyncio.Event()

    async def __aenter__(self) -> Self:
        if self._params.prompt_logprobs is None:  # those are computed whatever is cached
            self._prefix = await self._dispatcher.look_up(self._prompt)
        self._submit(tuple(self._open), History())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Output]:
        while not (self._unread and (self._started or not self._open)):
            if self._error is not None:
                raise self._error
            if not self._open:
                raise StopAsyncIteration
            self._news.clear()
            await self._news.wait()
        outputs, self._unread = self._unread, []
        return outputs

    def stop(self, choice: int) -> None:
        """End one choice early. No more of its outputs are yielded."""
        self._unread = [output for output in self._unread if output.choice != choice]
        if (tokens := self._open.pop(choice, None)) is None:
            return
        for job_id, job in list(self._jobs.items()):
            if choice in job.choices and tokens:
                job.booking.answered(self._prompt, tokens)
            if not any(each in self._open for each in job.choices):
                self._drop(job_id)
            elif choice in job.choices and self._started:
                job.booking.worker.link.cancel(job_id, choice)
        self._news.set()

    def _submit(self, choices: tuple[int, ...], history: History) -> None:
        """Start a job for choices that all have the same output so far."""
        output = self._open[choices[0]]
        demand = Demand(
            tokens=len(self._prompt) + len(output),
            new_tokens=self._params.max_tokens - len(output),
            choices=len(choices),
        )
        booking = self._dispatcher.book(demand, self._prefix, history)
        request = Generate(
            job=new_job_id(),
            prompt=self._prompt,
            params=replace(self._params, prompt_logprobs=None) if self._started else self._params,
            output=output,
            choices=choices,
            source=booking.source.info.address if booking.route.source else None,
            prefix_from=booking.lender.info.address if booking.lender else None,
        )
        self._jobs[request.job] = _Job(choices, booking, history, len(output))
        booking.worker.link.submit(request, self._receive)

    def _receive(self, message: Output | Ended) -> None:
        job = self._jobs[message.job]
        if isinstance(message, Ended):
            self._recover(message)
            return
        tokens = self._open.get(message.choice)
        if tokens is not None and message.position != len(tokens):
            self._recover(Ended(message.job, "lost", "some of its tokens did not arrive"))
            return
        if job.booking.prefilling and message.choice == job.choices[0]:
            self._note_first_output(job, message)
        if tokens is not None:
            tokens += message.tokens
            self._unread.append(message)
            if message.finish is not None:
                job.booking.answered(self._prompt, self._open.pop(message.choice))
        self._news.set()

    def _note_first_output(self, job: _Job, output: Output) -> None:
        job.booking.prefilled()
        # If the job has to continue elsewhere, this is the place to get the prompt's KV.
        length = len(self._prompt)
        self._prefix.matches[job.booking.source.info.id] = Match(length, length)
        if not self._started:
            self._started = True
            self.cached_tokens = output.cached_tokens or 0
            self.prompt_logprobs = output.prompt_logprobs

    def _recover(self, ended: Ended) -> None:
        """A job is over. Continue those of its choices that are not."""
        job = self._drop(ended.job)
        self._news.set()
        if not self._started:
            # Nothing has been yielded, so start afresh: the first choice brings the prompt's facts.
            unstopped = [*self._open, *(output.choice for output in self._unread)]
            self._open = {choice: [] for choice in unstopped}
            self._unread = []
        choices = [choice for choice in job.choices if choice in self._open]
        if not choices:
            return
        fresh = tuple(choice for choice in choices if not self._open[choice])
        groups = [(choice,) for choice in choices if self._open[choice]]
        try:
            history = _with_failure(job, ended, max(len(self._open[c]) for c in choices))
            for group in [fresh, *groups] if fresh else groups:
                self._submit(group, history)
        except ServingError as error:
            self._error = error
            self._close()

    def _drop(self, job_id: int) -> _Job:
        job = self._jobs.pop(job_id)
        job.booking.worker.link.cancel(job_id)
        job.booking.release()
        return job

    def _close(self) -> None:
        for job_id in list(self._jobs):
            self._drop(job_id)
        self._open.clear()
        self._news.set()


def _with_failure(job: _Job, ended: Ended, reached: int) -> History:
    """The history for the next attempt. Raises if there is to be none."""
    history, route = job.history, job.booking.route
    if ended.error == "invalid":
        raise ServingError("invalid", ended.message)
    if ended.error == "busy":
        if len(history.refused_by) + 1 == MAX_REFUSALS:
            raise ServingError("busy", "the workers' queues are full")
        return History(history.lost_by, (*history.refused_by, route), history.fruitless)
    _log.warning("worker %s lost a job: %s", route.worker, ended.message or "it ended early")
    lost_by = (*history.lost_by, route.worker)
    fruitless = 0 if reached - job.start >= FRUITFUL_TOKENS else history.fruitless + 1
    if fruitless == MAX_FRUITLESS_LOSSES or len(lost_by) == MAX_LOSSES:
        raise ServingError("unavailable", f"workers failed {len(lost_by)} times on this request")
    return History(lost_by, (), fruitless)
