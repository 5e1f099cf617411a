"""Decides what each step feeds to the model, and records its results. No tensors.

A step is scheduled before the one ahead of it has been read. Steps are committed in order.
"""

import math
from dataclasses import dataclass, field
from operator import attrgetter

from baton.engine.config import MAX_DRAFT_TOKENS
from baton.engine.media.cache import MediaCache
from baton.engine.media.spans import span_media
from baton.engine.scheduling.budget import Budget, Chunker, GapLimit
from baton.engine.scheduling.queues import RequestQueues
from baton.engine.scheduling.rate import Rate
from baton.engine.scheduling.sequence import Sequence
from baton.engine.scheduling.shared_prefixes import SharedPrefixes
from baton.engine.speculation.policy import Speculator
from baton.engine.speculation.proposer import Offer
from baton.proto.control import Output, Rates
from baton.proto.steps import BlockCopy, NewRow, Patch, RoutedExperts, Span, StepPlan, StepResult

MOST_ADAPTIVE_STEPS = 8

_max_gap = attrgetter("max_gap")


@dataclass
class ScheduledStep:
    """A step's plan for the ranks, and what `Scheduler.commit` needs to apply its result."""

    plan: StepPlan
    spans: list[Span]
    seqs: list[Sequence]
    offers: dict[Sequence, Offer]
    lags: list[int] = field(default_factory=list)  # each sequence's `draft_lag` after this step


class Scheduler:
    """For each step call `schedule`, then `note_launched`, and with its result `commit`."""

    def __init__(
        self,
        queues: RequestQueues,
        budget: Budget,
        speculator: Speculator,
        media: MediaCache | None = None,
    ) -> None:
        self.queues, self.speculator, self._media = queues, speculator, media
        self.prefill_tokens = self.generated_tokens = 0
        self.prefill_rate = Rate()
        self.rates = Rates()  # as last measured
        self._cache, self._budget = queues.cache, budget
        self.chunker, self._prefixes = Chunker(queues, budget), SharedPrefixes(self._cache.sharing)
        # In a pipeline, recurrent layers cannot take a token back.
        self._may_repeat = budget.stages == 1 or not self._cache.writes_in_place
        self._in_flight = 0
        # A run: decode steps that were planned together. A change in the queues ends it.
        self._run: list[ScheduledStep] = []
        # Sequences that started and had to wait for media, with their copies, until a step runs.
        self._deferred: tuple[list[Sequence], list[BlockCopy]] | None = None

    def schedule(self) -> ScheduledStep | None:
        """The next step. None if nothing can run until a commit, or a change in the queues."""
        if self.queues.changed or not self._run:
            self._run = self._plan_run()
            self.queues.changed = False
        if not self._run:
            return None
        step = self._run.pop()
        for seq, span in zip(step.seqs, step.spans, strict=True):
            seq.num_in_flight_tokens += span.count
            seq.num_in_flight_samples += bool(span.choices)
            self.speculator.note_scheduled(seq, span)
            step.lags.append(seq.draft_lag)
        self._in_flight += 1
        return step

    def note_launched(self, step: ScheduledStep) -> None:
        """Hashes and publishes a step's blocks while the device runs it, and not before."""
        if not (step.plan.rows or step.spans[-1].is_prompt):
            return
        new_rows = {new.row for new in step.plan.rows}
        for seq, span in zip(step.seqs, step.spans, strict=True):
            if span.row in new_rows:
                seq.update_hashes()
                self.queues.note_computed(seq, seq.num_draft_computed_tokens)
            if span.is_prompt and not self.speculator.proposer.keeps_kv:
                # Whatever reads these blocks is enqueued behind this step.
                self.queues.publish(seq, span.context)

    def commit(self, step: ScheduledStep, result: StepResult) -> list[Output]:
        """Applies the result of the oldest step in flight, and returns its outputs."""
        self._in_flight -= 1
        self._cache.release_copies(step.plan.copies)
        self.speculator.note_time(step.spans, result.seconds)
        if step.spans[-1].is_prompt:
            self.prefill_rate.add(sum(s.count for s in step.spans if s.is_prompt), result.seconds)
        outputs: list[Output] = []
        sample = 0
        for index, (seq, span) in enumerate(zip(step.seqs, step.spans, strict=True)):
            seq.num_in_flight_tokens -= span.count
            seq.num_in_flight_samples -= bool(span.choices)
            ended = seq.done
            if span.is_prompt:
                self.prefill_tokens += span.count
                seq.num_computed_tokens += span.count
                if seq.media:
                    seq.media.release(before=seq.num_computed_tokens)
                seq.prompt_logprobs += result.prompt_logprobs.get(index, [])
                self.queues.note_computed(seq, len(seq.tokens) - span.draft_lag + span.draft_reads)
            if span.choices and not seq.done and result.counts[sample]:
                if span.drafts:
                    accepted = result.counts[sample] - 1
                    self.speculator.note_outcome(seq, step.offers[seq], span.drafts, accepted)
                ended = self._extend(seq, span, result, sample, result.experts.get(index), outputs)
                self.queues.note_computed(seq, len(seq.tokens) - step.lags[index])
            elif seq.done and not span.is_prompt:  # the device has gone on all the same
                seq.num_computed_tokens += result.counts[sample]
            if self._cache.writes_in_place and not span.is_prompt and result.counts[sample]:
                seq.num_recorded_tokens = result.counts[sample] - span.count + span.tentative
            if ended:
                self.queues.finish(seq)
            sample += span.samples
        self.generated_tokens += sum(len(output.tokens) for output in outputs)
        return outputs

    def _extend(
        self,
        seq: Sequence,
        span: Span,
        result: StepResult,
        first: int,
        experts: RoutedExperts | None,
        outputs: list[Output],
    ) -> bool:
        """Appends the outputs of one span's samples. True if the sequence ends here."""

        def output(choice: int, start: int, count: int) -> Output:
            samples = range(start, start + count)
            logprobs = None if span.logprobs is None else [result.logprobs[at] for at in samples]
            outputs.append(seq.output(choice, result.tokens[start : start + count], logprobs))
            if experts:
                outputs[-1].experts = experts.sampled[:count]
            return outputs[-1]

        own = output(seq.choice, first, result.counts[first])
        own.embedding = result.embeddings.get(first)
        if experts and not own.position:
            own.prompt_experts = experts.prompt
        if len(span.choices) > 1:
            forks = [output(choice, first + at, 1) for at, choice in enumerate(seq.forks, 1)]
            if not seq.hands_over:
                self.queues.fork(seq, {f.choice: f.tokens[0] for f in forks if not f.finish})
            seq.forks = ()
        seq.tokens += own.tokens
        seq.num_computed_tokens = len(seq.tokens) - 1
        ends = own.finish is not None or seq.hands_over
        if len(span.choices) > 1 and self._cache.writes_in_place and not ends:
            self.queues.requeue(seq)  # to get its own copy of the state, as its forks do
        return ends

    def _plan_run(self) -> list[ScheduledStep]:
        """Plans the next steps, and returns them in reverse order."""
        if not self._make_way() or not self._grow():
            return []
        running, budget = self.queues.running, self._budget
        owed = sum(seq.prompt_left or seq.max_samples_left > 0 for seq in running)
        admitted, copies = self.queues.admit(budget.tokens - owed + self._reserve_media())
        if admitted:
            self._reserve_media()
        if self._deferred:
            admitted, copies = self._with_deferred(admitted, copies)
        decodes = [seq for seq in running if not seq.prompt_left and seq.max_samples_left > 0]
        if self._cache.writes_in_place:  # forks need the state as it is after the prompt
            decodes = [seq for seq in decodes if not seq.forks]
        prompts = self._prompt_spans(decodes)
        if budget.stages > 1:  # a batch for each stage, of those whose newest token has been read
            size = -(-len(decodes) // budget.stages)
            decodes = [seq for seq in decodes if not seq.num_in_flight_samples][:size]
        if not decodes and not prompts:
            self._deferred = (admitted, copies) if admitted else None
            return []

        tokens = len(decodes) + sum(span.count for span in prompts.values())
        samples = len(decodes) + sum(span.samples for span in prompts.values())
        room = min(budget.tokens - tokens, budget.samples - samples)
        offers = self.speculator.choose(decodes, room, tokens, budget.decode_steps or 1)
        steps = 1 if prompts else self._run_length(decodes, offers)
        steps, offers = self._reserve_ahead(decodes, steps, offers)

        shared = self._prefixes.arrange(decodes)
        seqs = [*shared, *prompts]
        spans = [self._decode_span(seq, offers.get(seq), steps, shared[seq]) for seq in shared]
        spans += prompts.values()
        plan = StepPlan(spans=spans, copies=copies, rows=[_new_row(seq) for seq in admitted])
        plan.installs = self.queues.slots.take_installs()
        for seq, span in zip(seqs, spans, strict=True):
            span.adapter = seq.adapter_slot
            if seq.block_table.num_mapped < seq.block_table.length:
                plan.blocks += self._cache.take_patches(seq.block_table, span.row)
            if budget.stages > 1 and not span.is_prompt:
                plan.newest.append(Patch(span.row, len(seq.tokens) - 1, seq.tokens[-1:]))
            if seq in offers and offers[seq].tokens:
                plan.drafts.append(Patch(span.row, len(seq.tokens), offers[seq].tokens))
        plans = [*(StepPlan() for _ in range(steps - 1)), plan]
        return [ScheduledStep(each, spans, seqs, offers) for each in plans]

    def _reserve_media(self) -> int:
        """Holds the items that running prompts need, in order, as far as their pool has room.

        Returns the number of tokens that only wait for such items to arrive.
        """
        waiting = 0
        for seq in self.queues.running if self._media else ():
            if self._media and seq.media and (left := seq.prompt_left):
                if not self._media.reserve(seq.media, len(seq.tokens) - left):
                    break
                waiting += left - seq.prompt_ready
        return waiting

    def _with_deferred(
        self, admitted: list[Sequence], copies: list[BlockCopy]
    ) -> tuple[list[Sequence], list[BlockCopy]]:
        assert self._deferred is not None
        (earlier, owed), self._deferred = self._deferred, None
        if not (running := [seq for seq in earlier if seq.row is not None]):
            self._cache.release_copies(owed)
            return admitted, copies
        return list(dict.fromkeys(running + admitted)), owed + copies

    def _make_way(self) -> bool:
        """Preempts for a sequence that outranks a running one. False if a commit comes first."""
        if (victim := self.queues.in_the_way()) and not self._in_flight:
            self.queues.give_way(victim)
        return not (victim and self._in_flight)

    def _grow(self) -> bool:
        """Finds a slot for each running sequence's next token. False if that has to wait."""
        cache, running = self._cache, self.queues.running
        if cache.grow((seq.block_table, seq.reach(1)) for seq in running):
            return True
        for seq in list(running):
            while seq.row is not None and not cache.grow([(seq.block_table, seq.reach(1))]):
                if self._in_flight or not self.queues.make_room():
                    return False
        return True

    def _gap_limit(self, decodes: list[Sequence]) -> GapLimit | None:
        if (gap := min(map(_max_gap, decodes), default=math.inf)) == math.inf:
            return None
        keys = sum(len(seq.tokens) for seq in decodes)
        stages = self._budget.stages  # a token takes a step at each, in a share of the batch
        return GapLimit(gap / stages, self.rates, len(decodes) / stages, keys / stages)

    def _prompt_spans(self, decodes: list[Sequence]) -> dict[Sequence, Span]:
        spans: dict[Sequence, Span] = {}
        has_prompts = len(decodes) < len(self.queues.running)
        limit = self._gap_limit(decodes) if has_prompts else None
        for seq, count in self.chunker.cut(len(decodes), limit):
            start = len(seq.tokens) - (left := seq.prompt_left)
            choices = (seq.choice, *seq.forks) if count == left else ()
            assert seq.row is not None
            span = spans[seq] = Span(seq.row, -left, count, start + count, choices, is_prompt=True)
            span.logprobs, span.steered = seq.params.logprobs, bool(choices) and seq.is_steered(1)
            span.logprobs_mode = seq.params.logprobs_mode
            span.routed_tokens = seq.routed_tokens() if choices else 0
            span.embeds = seq.params.embed and bool(choices) and not seq.started
            span.pools = seq.pools and not seq.started
            span.media = span_media(seq.media, start, count) if seq.media else None
            span.draft_lag, span.draft_reads = seq.draft_lag, self.speculator.reads_with(seq, span)
            if seq.scores_prompt:
                span.scored = seq.tokens[start + 1 : min(start + count + 1, seq.prompt_length)]
                span.scored_top = seq.params.prompt_logprobs or 0
        return spans

    def _decode_span(self, seq: Sequence, offer: Offer | None, steps: int, shared: int) -> Span:
        assert seq.row is not None
        drafts = offer.drafts if offer else 0
        context = seq.num_computed_tokens + seq.num_in_flight_tokens + 1 + drafts
        span = Span(seq.row, -1, 1 + drafts, context, (seq.choice,), False, drafts)
        span.logprobs, span.steered = seq.params.logprobs, seq.is_steered(steps * span.count)
        span.logprobs_mode, span.shared = seq.params.logprobs_mode, shared
        if seq.params.routed_experts_from is not None:
            span.routed_tokens = span.count
        span.may_repeat = span.steered and self._may_repeat and seq.guide is not None
        if offer:  # enough for the later steps of a run too
            proposer = self.speculator.proposer
            lag = seq.draft_lag if proposer.keeps_kv else 1
            span.draft_lag = max(lag, proposer.lag_after(0, drafts))
            span.draft_reads = offer.reads
        return span

    def _run_length(self, decodes: list[Sequence], offers: dict[Sequence, Offer]) -> int:
        if any(seq.draft_lag > offer.drafts + 1 for seq, offer in offers.items()):
            return 1  # a draft model catches up once
        if self.queues.in_the_way():
            return 1  # the next plan preempts it
        # Scheduling costs in proportion to the batch, and drafts are best chosen afresh.
        adaptive = 1 if offers else min(1 + len(decodes) // 4, MOST_ADAPTIVE_STEPS)
        return min(
            self._budget.decode_steps or adaptive, *(seq.max_samples_left for seq in decodes)
        )

    def _reserve_ahead(
        self, decodes: list[Sequence], steps: int, offers: dict[Sequence, Offer]
    ) -> tuple[int, dict[Sequence, Offer]]:
        """Allocates the blocks of a run. If memory is short, returns fewer steps, or no drafts."""
        while steps > 1 or offers:
            needs = ((s, steps * (1 + offers[s].drafts if s in offers else 1)) for s in decodes)
            if self._cache.grow((seq.block_table, seq.reach(count)) for seq, count in needs):
                break
            steps, offers = (steps // 2, offers) if steps > 1 else (1, {})
        return steps, offers


def _new_row(seq: Sequence) -> NewRow:
    assert seq.row is not None
    params, tokens = seq.params, seq.tokens
    # Penalties read every token. Otherwise the device needs only those that a draft may read.
    penalized = (
        params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    )
    first = 0 if penalized else max(seq.num_draft_computed_tokens - MAX_DRAFT_TOKENS - 1, 0)
    read = tokens[first:]
    return NewRow(
        seq.row, len(tokens), read, seq.prompt_length, seq.limit, seq.stop_ids, params, seq.items
    )
