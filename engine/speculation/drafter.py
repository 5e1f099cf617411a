"""Proposers that have weights. They draft on the device, straight into the rows' tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from torch import Tensor

from baton.engine.batch import Batch, Batcher
from baton.engine.rank import Rank
from baton.engine.sequence import Sequence
from baton.engine.speculation.proposer import Offer, Proposer
from baton.kernels.cache import Group
from baton.kernels.rows import MAX_RUN
from baton.models.spec import ModelSpec
from baton.proto.steps import Span

DEFAULT_DRAFTS = 4
_READ_AT_ONCE = 512  # tokens, when catching up


class Drafter(Proposer):
    """The calls that the runner makes in every step. This base does nothing in them."""

    groups: tuple[Group, ...] = ()  # what it keeps in the cache, which travels with the target's KV
    taps: tuple[int, ...] = ()  # the target's layers whose inputs it observes
    reads_final_states = False  # of every token, and not only of those that are sampled

    def propose(self, spans: list[Span]) -> None:
        """Before the target runs: write each span's drafts after its row's last token."""

    def observe(self, slots: Tensor, final: Tensor, tapped: list[Tensor]) -> None:
        """As part of the target's forward pass, and so of its graph."""

    def follow(self, spans: list[Span]) -> None:
        """After the target has run: read the spans that are prompts."""

    def rehearse(self, sequences: int) -> int:
        """Runs each kind of pass once on padding, and returns how many there are."""
        return 0


class StepwiseDrafter(Drafter, ABC):
    """Drafts one token a pass, with the sampler and the noise that the target will use."""

    keeps_kv = True

    def __init__(self, rank: Rank, spec: ModelSpec, most_drafts: int | None, kinds: int) -> None:
        """Passes at depth `kinds - 1` and beyond are alike, and so share their graphs."""
        self.most_drafts = most_drafts or DEFAULT_DRAFTS
        self._rank, self._batcher = rank, Batcher(rank, spec)
        self._passes: list[Callable[[Batch], Tensor]] = [
            rank.graphs.stage(partial(self._draft, depth=depth)) for depth in range(kinds)
        ]

    @abstractmethod
    def states(self, batch: Batch, depth: int) -> Tensor:
        """Reads the batch's tokens, and returns a state for each of its samples."""

    @abstractmethod
    def logits(self, states: Tensor, depth: int) -> Tensor: ...

    def offer(self, seq: Sequence, count: int, steps: int) -> Offer:
        return Offer(count)

    def propose(self, spans: list[Span]) -> None:
        spans = [span for span in spans if span.drafts]
        for depth in range(max((span.drafts for span in spans), default=0)):
            fed = [
                Span(s.row, depth - 1, 1, s.context, s.choices) if depth else self._catch_up(s)
                for s in spans
                if s.drafts > depth
            ]
            self._passes[min(depth, len(self._passes) - 1)](self._batcher.load(fed))

    def follow(self, spans: list[Span]) -> None:
        if self.keeps_kv and spans[-1].is_prompt:
            prompts = (span for span in spans if span.is_prompt)
            self._read([Span(s.row, s.offset, s.count, s.context, is_prompt=True) for s in prompts])

    def rehearse(self, sequences: int) -> int:
        for run in self._passes:
            run(self._batcher.load(self._rank.idle_decodes(sequences)))
        return len(self._passes)

    def _catch_up(self, span: Span) -> Span:
        """The span of the first pass. After a pause, most of what was missed is read before it."""
        lag = span.draft_lag
        if lag > MAX_RUN:
            for left in range(lag, 1, -_READ_AT_ONCE):
                count = min(left - 1, _READ_AT_ONCE)
                self._read([Span(span.row, -left, count, span.context, is_prompt=True)])
            lag = 1
        return Span(span.row, -lag, lag, span.context, span.choices)

    def _read(self, spans: list[Span]) -> None:
        self.states(self._batcher.load(spans), 0)

    def _draft(self, batch: Batch, depth: int) -> Tensor:
        rows, samples = self._rank.table.rows, batch.samples
        tokens = self._rank.kernels.sample(
            self.logits(self.states(batch, depth), depth), rows, samples
        )
        rows.tokens[samples.rows, rows.length[samples.rows] + samples.offsets] = tokens
        return tokens
