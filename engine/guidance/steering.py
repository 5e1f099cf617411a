"""The host's part between a step's forward pass and its sampling."""

from baton.engine.guidance.processors import needs_processing
from baton.engine.scheduler import Step
from baton.engine.sequence import Sequence
from baton.proto.steps import Processing, Steering, StepResult


def steer(step: Step, drafts: list[int]) -> Steering:
    """Every earlier step must be committed. `drafts` has the token at each sample's position."""
    steering, masks, first = Steering(), [], 0
    for seq, span in zip(step.seqs, step.spans, strict=True):
        if span.steered and not seq.done:
            prompt, output = seq.tokens[: seq.prompt_length], seq.tokens[seq.prompt_length :]
            drafted, params = drafts[first : first + span.drafts], seq.params
            own = seq.guide.masks(output, drafted) if seq.guide else []
            # A span has either several choices, which all see the same tokens, or drafts.
            for index in range(span.samples):
                depth = min(index, span.drafts)
                if seq.guide and depth < len(own):
                    steering.masked.append(first + index)
                    masks.append(own[depth].tobytes())
                    if not own[depth].any():
                        steering.failures[first + index] = seq.guide.error
                if needs_processing(params):
                    how = (params.processors, params.typical_p, params.temperature)
                    steering.processing.append(
                        Processing(first + index, prompt, output + drafted[:depth], *how)
                    )
        first += span.samples
    steering.masks = b"".join(masks)
    return steering


def failed_sequences(step: Step, result: StepResult) -> dict[Sequence, str]:
    """Those with a sample that could not be drawn, unless it came after a rejected draft."""
    failed, first = {}, 0
    for seq, span in zip(step.seqs, step.spans, strict=True):
        used = result.counts[first] if span.drafts else span.samples
        for sample in range(first, first + used):
            if sample in result.failures and not seq.done:
                failed[seq] = result.failures[sample]
        first += span.samples
    return failed
