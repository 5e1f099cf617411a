"""Steering: the host makes masks between a step's forward pass and its sampling."""

from concurrent.futures import wait
from typing import NamedTuple

from baton.engine.guidance.guide import PATIENCE_SECONDS
from baton.engine.guidance.processors import needs_processing
from baton.engine.scheduling.scheduler import ScheduledStep
from baton.engine.scheduling.sequence import Sequence
from baton.proto.steps import Processing, Span, Steering, StepResult

_PATIENCE_ALONE_SECONDS = 0.02  # for a step with one sequence, which holds up nobody else


class _Steered(NamedTuple):
    seq: Sequence
    span: Span
    first: int  # its first sample
    output: list[int]
    drafts: list[int]


def steer(step: ScheduledStep, drafts: list[int]) -> Steering:
    """The masks and processors for a step's sampling. Every earlier step must be committed.

    `drafts` has the token at each sample's position. If a span `may_repeat` and its mask is
    late, it samples nothing, and its token is fed again in the next step.
    """
    steered, first = [], 0
    for seq, span in zip(step.seqs, step.spans, strict=True):
        if span.steered and not seq.done:
            output = seq.tokens[seq.prompt_length :]
            steered.append(_Steered(seq, span, first, output, drafts[first : first + span.drafts]))
        first += span.samples
    patience = PATIENCE_SECONDS if len(step.seqs) > 1 else _PATIENCE_ALONE_SECONDS
    _make_masks(steered, patience)

    steering, masks = Steering(), []
    for seq, span, first, output, drafted in steered:
        own = seq.guide.masks(output, drafted) if seq.guide else []
        if seq.guide and not own:
            steering.sitting_out.append(first)
            seq.num_recorded_tokens = 0  # the step has replayed them all the same
            continue
        # A span has either several choices, which all see the same tokens, or drafts.
        for index in range(span.samples):
            depth, params = min(index, span.drafts), seq.params
            if seq.guide and depth < len(own):
                steering.masked.append(first + index)
                masks.append(own[depth].data)
                if not own[depth].any():
                    steering.failures[first + index] = seq.guide.error
            if needs_processing(params):
                prompt, seen = seq.tokens[: seq.prompt_length], output + drafted[:depth]
                how = (params.processors, params.typical_p, params.temperature)
                steering.processing.append(Processing(first + index, prompt, seen, *how))
    steering.masks = b"".join(masks)
    return steering


def _make_masks(steered: list[_Steered], patience: float) -> None:
    """Waits up to `patience` seconds for new masks, and not at all for those already late."""
    jobs = []
    for seq, span, _, output, drafts in steered:
        if seq.guide and not span.may_repeat:  # it cannot sit the step out
            seq.guide.complete(output)
        elif seq.guide and (job := seq.guide.begin(output, drafts)):
            jobs.append(job)
    if jobs:
        wait(jobs, patience)


def failed_sequences(step: ScheduledStep, result: StepResult) -> dict[Sequence, str]:
    """The sequences that failed to sample, with why. Samples after a rejected draft are ignored."""
    failed, first = {}, 0
    for seq, span in zip(step.seqs, step.spans, strict=True):
        used = result.counts[first] if span.drafts else span.samples
        for sample in range(first, first + used):
            if sample in result.failures and not seq.done:
                failed[seq] = result.failures[sample]
        first += span.samples
    return failed
