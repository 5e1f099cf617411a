"""Proposers that have weights. They draft on the device, straight into the rows' tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor

from baton.engine.execution.batch import Batch, Batcher
from baton.engine.execution.rank import Rank
from baton.engine.execution.state_plan import StateSpecs
from baton.engine.scheduling.sequence import Sequence
from baton.engine.speculation.proposer import Offer, Proposer
from baton.models.state import KVSpec, LatentSpec
from baton.proto.steps import Span

DRAFT = "draft"  # the name of its own layers in the cache
DEFAULT_DRAFTS = 4
_READ_AT_ONCE = 512  # tokens, unless the target's step has more


class Drafter(Proposer):
    """A proposer that the runner calls in every step. This base class does nothing."""

    # What it keeps in the cache, by name. That is shared and handed over with the target's KV.
    state_specs: Mapping[str, StateSpecs] = {}
    taps: tuple[int, ...] = ()  # the target's layers whose inputs it observes
    reads_final_states = False  # True if it observes every token, not only the sampled ones

    def propose(self, spans: list[Span]) -> None:
        """Before the target runs: write each span's drafts after its row's last token."""

    def observe(self, slots: Tensor, final: Tensor, tapped: list[Tensor]) -> None:
        """Stores the target's hidden states. It runs inside the target's CUDA graph."""

    def follow(self, spans: list[Span]) -> None:
        """After the target has run: read each span's `draft_reads` tokens."""

    def rehearse(self, sequences: int) -> int:
        """Runs each kind of pass once on padding, and returns how many there are."""
        return 0

    def kv_share(self, target: StateSpecs) -> float:
        """The size of its KV, as a fraction of the target's."""
        own, theirs = (
            sum(2 * each.num_kv_heads * each.head_dim for each in specs if isinstance(each, KVSpec))
            + sum(each.width for each in specs if isinstance(each, LatentSpec))
            for specs in (self.state_specs.get(DRAFT, ()), target)
        )
        return own / max(theirs, 1)


class StepwiseDrafter(Drafter, ABC):
    """Drafts one token a pass, with the sampler and the noise that the target will use."""

    keeps_kv = True
    prior_chance = 0.75

    def __init__(self, rank: Rank, specs: StateSpecs, most_drafts: int | None, kinds: int) -> None:
        """Passes at depth `kinds - 1` and beyond are alike, and so share their graphs."""
        # In a pipeline it only reads prompts, for the workers that it hands them over to.
        self.most_drafts = (most_drafts or DEFAULT_DRAFTS) if rank.shard.stages == 1 else 0
        self._rank, self._batcher = rank, Batcher(rank, specs)
        # A draft may catch up from far behind, so none of its KV can be freed with a window.
        whole = [replace(each, window=0) if isinstance(each, KVSpec) else each for each in specs]
        self.state_specs = {DRAFT: whole} if whole else {}
        self._passes: list[Callable[[Batch], Tensor]] = [
            rank.graphs.stage(partial(self._draft, depth=depth)) for depth in range(kinds)
        ]

    @abstractmethod
    def states(self, batch: Batch, depth: int) -> Tensor:
        """Runs the draft on the batch, and returns a hidden state for each of its samples."""

    @abstractmethod
    def logits(self, states: Tensor, depth: int) -> Tensor: ...

    def offer(self, seq: Sequence, count: int, steps: int) -> Offer:
        return Offer(count)

    def propose(self, spans: list[Span]) -> None:
        spans = [span for span in spans if span.drafts]
        for depth in range(max((span.drafts for span in spans), default=0)):
            fed = [
                Span(s.row, depth - 1, 1, s.context, s.choices)
                if depth
                else Span(s.row, -s.draft_lag, s.draft_lag, s.context, s.choices)
                for s in spans
                if s.drafts > depth
            ]
            self._passes[min(depth, len(self._passes) - 1)](self._batcher.load(fed))

    def follow(self, spans: list[Span]) -> None:
        if self.keeps_kv and (reading := [span for span in spans if span.draft_reads]):
            for batch in _batches(reading, max(sum(s.count for s in spans), _READ_AT_ONCE)):
                self.states(self._batcher.load(batch), 0)

    def rehearse(self, sequences: int) -> int:
        for run in self._passes if self.most_drafts else ():
            run(self._batcher.load(self._rank.idle_decodes(sequences)))
        return len(self._passes)

    def _draft(self, batch: Batch, depth: int) -> Tensor:
        rows, samples = self._rank.table.rows, batch.samples
        tokens = self._rank.kernels.sample(
            self.logits(self.states(batch, depth), depth), rows, samples
        )
        rows.tokens[samples.rows, rows.length[samples.rows] + samples.offsets] = tokens
        return tokens


def _batches(spans: list[Span], size: int) -> Iterator[list[Span]]:
    """Cuts the tokens that the draft must catch up on into batches of up to `size` tokens."""
    batch, room = [], size
    for span in spans:
        offset, end = -span.draft_lag, span.draft_reads - span.draft_lag
        length = span.context - span.count - span.offset  # of the row
        while count := min(end - offset, room):
            batch.append(Span(span.row, offset, count, length + offset + count, is_prompt=True))
            offset, room = offset + count, room - count
            if not room:
                yield batch
                batch, room = [], size
    if batch:
        yield batch
