"""The pull of disaggregated prefill: another worker computes the prompt."""

import time
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from baton.engine.scheduling.sequence import Sequence
from baton.proto.control import Ended, Generate, Output
from baton.proto.kv import Destination
from baton.services.worker.transfer.pull import Pull, Pulls, loggable_reason


class JobState(Protocol):
    """The parts of a job that change while its hand-over runs."""

    open_choices: set[int]

    @property
    def queue_seconds_left(self) -> float | None: ...


class HandOver(Pull):
    """A pull in which the source computes the prompt, and samples each choice's first token.

    `emit` passes those tokens on to the client. `refuse` ends the job, with the source's message,
    if the source's queue is full.
    """

    computes = True

    def __init__(
        self,
        pulls: Pulls,
        seq: Sequence,
        request: Generate,
        job: JobState,
        *,
        vocab_size: int,
        emit: Callable[[list[Output]], None],
        refuse: Callable[[str], None],
    ) -> None:
        assert request.source is not None
        super().__init__(pulls, seq, request.source, len(seq.tokens))
        self._generate, self._job, self._vocab = request, job, range(vocab_size)
        self._emit, self._refuse = emit, refuse
        self._first_outputs: list[Output] = []

    def on_reply(self, reply: Output | Ended) -> None:
        if isinstance(reply, Output):
            self._on_output(reply)
        elif reply.error == "busy":
            self._refuse(reply.message)
        elif reply.error or not self._has_first_tokens:
            self._fail(loggable_reason(reply) or "it ended without a token")
        else:
            self._restart_deadline()

    @property
    def _has_first_tokens(self) -> bool:
        return len(self._first_outputs) == len(self._generate.choices)

    def _on_output(self, output: Output) -> None:
        expected, tokens = self._generate.choices[len(self._first_outputs) :][:1], output.tokens
        if (output.choice,) != expected or len(tokens) != 1 or tokens[0] not in self._vocab:
            self._fail("it sent a token that was not asked for")
            return
        output.job = self._generate.job
        self._first_outputs.append(output)
        # All are emitted or none, so that after a failure the choices still share one prefill here.
        if self._has_first_tokens:
            seq, first = self._seq, self._first_outputs[0]
            first.stages, seq.stages = seq.stages | (first.stages or {}), {}
            seq.stage_start = time.monotonic()
            self._emit(self._first_outputs)
            if self._job.open_choices and self._is_complete():
                self.give_up()

    def _request(self, destination: Destination) -> Generate:
        return replace(
            self._generate,
            job=self._id,
            source=None,
            destination=replace(destination, checksum=self._generate.checksum),
            max_queue_seconds=self._job.queue_seconds_left,
        )

    def _is_complete(self) -> bool:
        return self._has_first_tokens and self._num_usable_tokens == self._end

    def _resume(self) -> None:
        next_tokens = None
        if self._has_first_tokens:
            outputs = (out for out in self._first_outputs if out.choice in self._job.open_choices)
            next_tokens = {out.choice: out.tokens[0] for out in outputs}
        self._pulls.queues.stop_receiving(self._seq, self._num_usable_tokens, next_tokens)
