"""Streams one prompt's tokens, with failover and migration between workers."""

import asyncio
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from msgspec.structs import replace

from baton.proto.codec import encoded_once
from baton.proto.control import Ended, Generate, Output, Recall
from baton.proto.media import PromptMedia
from baton.proto.sampling import Logprob, SamplingParams
from baton.services.common.link import new_job_id
from baton.services.directory import Match
from baton.services.router.assignment import Assignment
from baton.services.router.balance.traffic import Watch
from baton.services.router.costs import Demand
from baton.services.router.dispatch import Dispatcher
from baton.services.router.errors import ServingError
from baton.services.router.history import Admission, Attempts, History, Unfinished
from baton.services.router.marks import send_mark
from baton.services.router.prefix_lookup import PrefixLookup
from baton.services.router.retries import after_failure, after_refusal
from baton.services.router.trace import Trace
from baton.services.router.worker_view import WorkerView

MAX_OUTPUTS_AT_ONCE = 2048
MIGRATION_SECONDS = 5.0  # the longest that a stream pauses for a migration
MIGRATION_RETRY_SECONDS = 1.0
WATCH_SECONDS = 0.1  # between checks on the source of a job that has no token yet


@dataclass
class _Job:
    """One attempt by one worker at some of the choices."""

    choices: list[int]  # without those that have migrated away
    assignment: Assignment
    attempts: Attempts
    start: int  # the number of output tokens that each choice had when the job began
    next_migration: float = 0  # the earliest time to try a migration


@dataclass
class _Migration:
    """A choice that is moving off a draining worker.

    The old job goes on, and its outputs are withheld, in case the migration fails.
    """

    old_job: int
    new_job: int
    deadline: float
    withheld: list[Output] = field(default_factory=list)


class Generation:
    """One prompt's outputs from the fleet, as an async context manager and iterator.

    Entering submits the request, iterating gives its outputs, and leaving cancels the rest. Each
    item is whatever has arrived since the last. A choice's positions run on from `start` with no
    gap or repeat, whichever workers made them. Recovery runs in the links' callbacks, so it does
    not wait for a slow reader.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        prompt: list[int],
        params: SamplingParams,
        start: Unfinished,
        admission: Admission,
        media: PromptMedia | None = None,
    ) -> None:
        # Both are set before the first outputs are yielded.
        self.cached_tokens = 0
        self.prompt_logprobs: list[Logprob] | None = None
        self.trace = Trace()
        self._started, self._sent_at = False, 0.0
        self._queue_deadline: float | None = None
        self._watch: Watch | None = None  # under --balance-roles

        self._dispatcher = dispatcher
        self._prompt, self._media, self._items = prompt, media, media.items if media else ()
        self._encoded_prompt: list[int] | None = None
        self._params = params
        self._prefix, self._history, self._admission = PrefixLookup(), History(admission), admission
        self._begun = start.output
        self._open = {choice: list(start.output) for choice in start.choices}  # tokens so far
        self._jobs: dict[int, _Job] = {}
        self._migrations: dict[int, _Migration] = {}  # by choice
        self._parked: list[tuple[list[int], Attempts]] = []  # jobs that wait for a worker to open
        self._unread: list[Output] = []
        self._error: ServingError | None = None
        self._wake_reader = asyncio.Event()

    async def __aenter__(self) -> Self:
        began = time.monotonic()
        if limit := self._dispatcher.max_queue_seconds:
            self._queue_deadline = began + limit
        asyncio.get_running_loop().call_soon(self._encode_prompt)  # while the index is asked
        # Log-probabilities need the whole prompt computed, and an encoder caches nothing.
        if self._params.prompt_logprobs is None and not self._params.pooling.lengths:
            self._prefix = await self._dispatcher.look_up(
                self._prompt, self._params.scope, self._items
            )
        self._history.admitted = self._admission.granted
        try:
            self._submit(list(self._open), Attempts())
        finally:  # a refused request is load too, and counts as a miss once it is overdue
            if traffic := self._dispatcher.traffic:
                route, length = self.trace.route, len(self._prompt)
                self._watch = traffic.arrive(
                    length, route.computed_tokens if route else length, began
                )
        self._admission.granted = True
        if self._media:
            self._dispatcher.media.add(self._media)
        self.trace.routing_seconds = (self._sent_at or time.monotonic()) - began
        return self

    async def __aexit__(self, *_: object) -> None:
        self._close()
        if self._watch:
            self._watch.cancel(time.monotonic())
        if self._media:
            self._dispatcher.media.remove(self._media)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Output]:
        while not (self._unread and (self._started or not self._open)):
            if self._error is not None:
                raise self._error
            if not self._open:
                raise StopAsyncIteration
            self._wake_reader.clear()
            await self._wake_reader.wait()
        if len(self._unread) > MAX_OUTPUTS_AT_ONCE:
            await asyncio.sleep(0)  # a reader that is far behind must not keep the event loop
        outputs = self._unread[:MAX_OUTPUTS_AT_ONCE]
        del self._unread[:MAX_OUTPUTS_AT_ONCE]
        return outputs

    def stop(self, choice: int) -> None:
        """Ends one choice early. No more of its outputs are yielded."""
        self._unread = [output for output in self._unread if output.choice != choice]
        if (tokens := self._open.pop(choice, None)) is None:
            return
        self._migrations.pop(choice, None)
        for job_id, job in list(self._jobs.items()):
            if choice in job.choices:
                if not job.assignment.prefilling:
                    self._note_answer(job.assignment, tokens)
                self._cancel_choice(job_id, choice)
        self._wake_reader.set()

    def _encode_prompt(self) -> list[int]:
        if self._encoded_prompt is None:
            self._encoded_prompt = encoded_once(self._prompt)
        return self._encoded_prompt

    def _queue_seconds_left(self) -> float | None:
        """How much longer the request may queue, or None if it has no deadline."""
        if self._queue_deadline is None or self._history.admitted or self._started:
            return None
        return max(self._queue_deadline - time.monotonic(), 0)

    def _demand(self, choices: list[int]) -> Demand:
        length, params = len(self._open[choices[0]]), self._params
        tokens = max(packed) - 1 if (packed := params.pooling.lengths) else len(self._prompt)
        return Demand(
            tokens=tokens + length,
            packed_tokens=len(self._prompt) - tokens,
            new_tokens=1 if params.embed else params.max_tokens - length,
            choices=len(choices),
            priority=params.priority,
            adapter=params.adapter.digest if params.adapter else None,
            task=params.task,
            modalities=frozenset(item.modality for item in self._items),
            features=params.features,
            media_end=self._items[-1].end if self._items else 0,
        )

    def _submit(self, choices: list[int], attempts: Attempts, was_held: bool = False) -> None:
        """Routes and sends a job for choices that all have the same output so far."""
        demand = self._demand(choices)
        continues = bool(self._admission.bound_weights) and not attempts.is_kept
        try:
            assignment = self._dispatcher.assign(demand, self._prefix, self._history, attempts)
        except ServingError as error:
            if error.kind != "unavailable" or not (was_held or self._dispatcher.has_closed_workers):
                raise
            self._parked.append((choices, attempts))
            self._dispatcher.parking.add(self._unpark)
            return
        if self._admission.suspects:
            self._admission.replacement = assignment.worker.id
        if not self._started:
            self.trace.route = assignment.route
        self._send(choices, assignment, attempts, continues)

    def _unpark(self) -> None:
        parking, parked, self._parked = self._dispatcher.parking, self._parked, []
        try:
            if parked and (parking.is_overdue(self._unpark) or self._queue_seconds_left() == 0):
                raise ServingError("busy", "the workers have been paused for too long")
            for choices, attempts in parked:
                if choices := [choice for choice in choices if choice in self._open]:
                    self._submit(choices, attempts)
        except ServingError as error:
            self._error = error
            self._close()
        if not self._parked:
            parking.remove(self._unpark)

    def _send(
        self, choices: list[int], assignment: Assignment, attempts: Attempts, continues: bool = True
    ) -> int:
        output = self._open[choices[0]]
        params = replace(self._params, max_tokens=len(output) + assignment.new_tokens)
        request = Generate(
            job=new_job_id(),
            prompt=self._encode_prompt(),
            params=replace(params, prompt_logprobs=None) if self._started else params,
            admitted=self._history.admitted or self._started,
            max_queue_seconds=self._queue_seconds_left(),
            max_gap_seconds=self._dispatcher.max_gap_seconds,
            weights=assignment.worker.info.weights,
            continues=continues,
            output=output,
            choices=tuple(choices),
            source=assignment.source.info.address if assignment.route.source else None,
            prefix_from=assignment.lender.info.address if assignment.lender else None,
        )
        if self._items:
            request = replace(
                request,
                media=self._items,
                suppliers=tuple({assignment.worker.link.name, assignment.source.link.name}),
                has_encoders=bool(self._dispatcher.media.encoders_for(assignment.source)),
            )
        self._jobs[request.job] = _Job(choices, assignment, attempts, len(output))
        self.trace.note_workers(assignment.route)
        assignment.worker.link.submit(request, self._receive)
        self._sent_at = time.monotonic()
        assignment.sent()
        if assignment.route.source:
            asyncio.get_running_loop().call_later(WATCH_SECONDS, self._watch_source, request.job)
        return request.job

    def _watch_source(self, job_id: int) -> None:
        """Reroutes a job whose source has failed, and recalls it from one that drains.

        Otherwise each queued job would wait out a lost source, and then be computed by its decode
        worker.
        """
        if (job := self._jobs.get(job_id)) is None or not job.assignment.prefilling:
            return
        if (source := job.assignment.source).failed:
            self._recover(Ended(job_id, "lost", "it is gone as the source"), culprit=source)
            return
        if source.draining:
            job.assignment.worker.link.command(Recall(job_id))
        asyncio.get_running_loop().call_later(WATCH_SECONDS, self._watch_source, job_id)

    def _receive(self, message: Output | Ended) -> None:
        if isinstance(message, Ended):
            self._recover(message)
            return
        job, choice = self._jobs[message.job], message.choice
        if choice not in job.choices:
            return
        migration = self._migrations.get(choice)
        if migration and message.job == migration.old_job:
            self._withhold(migration, message)
            return
        tokens = self._open.get(choice)
        if tokens is not None and message.position != len(tokens):
            self._recover(Ended(message.job, "lost", "some of its tokens did not arrive"))
            return
        if migration:
            self._complete_migration(choice)
        if job.assignment.prefilling and choice == job.choices[0]:
            self._note_first_output(job, message)
        if message.stages and choice == 0:
            self.trace.add_stages(message.stages)
        if tokens is not None:
            tokens += message.tokens
            if self._watch:
                self._watch.note((time.monotonic(),), len(self._prompt) + len(tokens))
            self._unread.append(message)
            if message.finish is not None:
                self._note_answer(job.assignment, self._open.pop(choice))
            # A job's first token may come from its source, ahead of the KV.
            elif job.assignment.worker.draining and message.position > job.start:
                self._begin_migration(message.job, choice)
        self._wake_reader.set()

    def _note_answer(self, assignment: Assignment, output: list[int]) -> None:
        self._dispatcher.note_answer(assignment, output)
        if self._admission.mark is None:
            turn = self._prompt, output, self.cached_tokens, self._params.scope, self._items
            workers = {assignment.worker, assignment.source}
            self._admission.mark = partial(send_mark, workers, self._prefix, *turn)

    def _note_first_output(self, job: _Job, output: Output) -> None:
        job.assignment.prefilled()
        # If the job must continue elsewhere, its source is where to fetch the prompt's KV.
        length = len(self._prompt)
        self._prefix.matches[job.assignment.source.id] = Match(length, length)
        if not self._started:
            self._started, self.trace.route = True, job.assignment.route
            self._admission.answered = True
            self._history.fingerprint = job.assignment.worker.info.fingerprint
            self.cached_tokens = output.cached_tokens or 0
            self.prompt_logprobs = output.prompt_logprobs

    def _recover(self, ended: Ended, culprit: WorkerView | None = None) -> None:
        """Handles the end of a job, resubmitting those of its choices that have not finished."""
        for choice, migration in list(self._migrations.items()):
            if ended.job == migration.new_job:
                self._abandon_migration(choice)
                return
            if ended.job == migration.old_job:  # the new worker computes what it could not fetch
                del self._migrations[choice]
                self._jobs[ended.job].choices.remove(choice)
        at_risk = self._jobs[ended.job].assignment.at_risk
        job = self._drop(ended.job)
        self._wake_reader.set()
        if not self._started:
            # Nothing has been yielded, so start afresh: only the first choice's first output
            # carries the cached token count and the prompt's log-probabilities.
            unstopped = [*self._open, *(output.choice for output in self._unread)]
            self._open = {choice: list(self._begun) for choice in unstopped}
            self._unread = []
        choices = [choice for choice in job.choices if choice in self._open]
        if not choices:
            return
        if ended.error == "aborted" and self._abort(ended.job, choices):
            return
        fresh = [choice for choice in choices if not self._open[choice]]
        groups = [[choice] for choice in choices if self._open[choice]]
        try:
            attempts = self._note_failure(job, ended, culprit or job.assignment.worker, at_risk)
            for group in [fresh, *groups] if fresh else groups:
                if not self._end_if_outgrown(ended.job, group[0]):
                    self._submit(group, attempts, was_held=ended.error in ("held", "kept"))
            self.trace.failovers += ended.error not in ("busy", "recalled", "held", "kept")
        except ServingError as error:
            self._error = error
            self._close()

    def _note_failure(
        self, job: _Job, ended: Ended, culprit: WorkerView, at_risk: set[str]
    ) -> Attempts:
        """Records why a job ended. Returns the retry's `Attempts`, or raises if none is allowed."""
        past = self._history, job.attempts, job.assignment.route
        if ended.error != "busy":
            return after_failure(*past, ended, culprit.id, at_risk)
        is_overdue = self._queue_seconds_left() == 0
        return after_refusal(*past, self._dispatcher.max_queue_seconds if is_overdue else None)

    def _abort(self, job_id: int, choices: list[int]) -> bool:
        """Finishes choices with what they have. False if the answer needs more than its tokens."""
        params = self._params
        is_one_step = params.embed or params.max_tokens == 1  # as in a beam search
        if not self._started and (is_one_step or params.prompt_logprobs is not None):
            return False
        for choice in choices:
            self._unread.append(Output(job_id, choice, len(self._open.pop(choice)), [], "abort"))
        return True

    def _end_if_outgrown(self, job_id: int, choice: int) -> bool:
        """Finishes a choice with "length" if it fills the longest remaining context. True if so."""
        position = len(self._open[choice])
        contexts = self._dispatcher.contexts(self._demand([choice]))
        if not position or not contexts or len(self._prompt) + position < contexts[-1]:
            return False
        del self._open[choice]
        self._unread.append(Output(job_id, choice, position, [], "length"))
        return True

    def _begin_migration(self, job_id: int, choice: int) -> None:
        job, now = self._jobs[job_id], time.monotonic()
        if now < job.next_migration or job.assignment.prefilling:
            return
        demand, old = self._demand([choice]), job.assignment.worker
        if assignment := self._dispatcher.assign_migration(
            demand, self._prefix, self._admission, old
        ):
            new_job = self._send([choice], assignment, job.attempts)
            self._migrations[choice] = _Migration(job_id, new_job, now + MIGRATION_SECONDS)
        else:
            job.next_migration = now + MIGRATION_RETRY_SECONDS

    def _withhold(self, migration: _Migration, output: Output) -> None:
        migration.withheld.append(output)
        if output.finish or time.monotonic() > migration.deadline:
            self._abandon_migration(output.choice)

    def _complete_migration(self, choice: int) -> None:
        old_job = self._migrations.pop(choice).old_job
        self._jobs[old_job].choices.remove(choice)
        self._cancel_choice(old_job, choice)
        self.trace.migrations += 1

    def _abandon_migration(self, choice: int) -> None:
        migration = self._migrations.pop(choice)
        self._drop(migration.new_job)
        self._jobs[migration.old_job].next_migration = time.monotonic() + MIGRATION_RETRY_SECONDS
        for output in migration.withheld:
            if migration.old_job in self._jobs:  # a gap in the withheld outputs ends that job
                self._receive(output)

    def _cancel_choice(self, job_id: int, choice: int) -> None:
        job = self._jobs[job_id]
        if not any(each in self._open for each in job.choices):
            self._drop(job_id)
        elif self._started:
            job.assignment.worker.link.cancel(job_id, choice)

    def _drop(self, job_id: int) -> _Job:
        job = self._jobs.pop(job_id)
        job.assignment.worker.link.cancel(job_id)
        job.assignment.release()
        return job

    def _close(self) -> None:
        for job_id in list(self._jobs):
            self._drop(job_id)
        self._open.clear()
        self._migrations.clear()
        self._parked.clear()
        self._dispatcher.parking.remove(self._unpark)
        self._wake_reader.set()
