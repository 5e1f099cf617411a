"""One choice of one request, as the scheduler knows it."""

import math
import time
from dataclasses import dataclass, field
from typing import Any, Protocol

from baton.engine.adapters.cache import HeldAdapter
from baton.engine.cache.block_table import BlockTable
from baton.engine.guidance.guide import Guide
from baton.engine.media.cache import MediaUse
from baton.proto.control import FinishReason, Output, Stage
from baton.proto.hashing import HASH_TOKENS, chain_hashes
from baton.proto.media import MediaItem
from baton.proto.sampling import Logprob, SamplingParams


class Source(Protocol):
    """Another worker or the disk tier, from which a sequence gets KV."""

    # True if it computes the prompt and samples the next token. False if it lends a prefix.
    computes: bool

    def begin(self) -> None:
        """The sequence's blocks are reserved. `stop_receiving` or `stop_reading` ends the wait."""

    def give_up(self) -> None:
        """The blocks are needed elsewhere. It ends the wait at once."""


@dataclass(eq=False, slots=True, kw_only=True)
class Sequence:
    """The tokens of one choice, with its blocks, its row and its progress."""

    job: int
    choice: int
    params: SamplingParams
    tokens: list[int]  # the prompt, then the output that the host has read
    prompt_length: int
    stop_ids: tuple[int, ...]
    hash_root: bytes
    # Other choices that sample their next token from the same logits, and then become sequences.
    forks: tuple[int, ...] = ()
    source: Source | None = None
    hands_over: bool = False  # it ends here after one token, and goes on elsewhere
    pools: bool = False  # its embedding is pooled from the states of all prompt tokens
    # The output positions at which the host must see all earlier tokens before one is sampled.
    steered_positions: range = range(0)
    guide: Guide | None = None
    adapter: HeldAdapter | None = None
    media: MediaUse | None = None
    # Lower starts first: the time of arrival, shifted by the priority.
    queue_order: float = 0
    max_gap: float = math.inf  # seconds. Others' prompts are cut so that its tokens come that often
    request_id: int = 0  # equal for the sequences of one request; 0 if it has only this one

    block_table: BlockTable = field(default_factory=BlockTable)
    hashes: list[bytes] = field(default_factory=list)
    num_computed_tokens: int = 0  # tokens whose state is known to be in the cache
    num_draft_computed_tokens: int = 0  # those of them that a draft model has read too
    num_recorded_tokens: int = 0  # the last of them, if a recurrent state has yet to take them in
    done: bool = False

    # Set while it runs. The host is ahead of the results, so these only bound the device's state.
    row: int | None = None
    adapter_slot: int = 0
    prefill_end: int = 0  # tokens before this are fed as a prompt
    num_in_flight_tokens: int = 0  # tokens in steps that have not been read, drafts included
    num_in_flight_samples: int = 0  # such steps that add at least one token
    draft_lag: int = 1  # its last tokens that a proposer has not read, at most
    draft_record: tuple[float, float] = (0, 0)  # drafts accepted lately, and those expected to be
    # The proposer's data: about this sequence, and about the prompt that its forks share.
    draft_notes: Any = None
    shared_notes: dict[str, Any] = field(default_factory=dict)

    # Reported with the first output.
    started: bool = False
    cached_tokens: int | None = None
    prompt_logprobs: list[Logprob] = field(default_factory=list)

    # Reported with the next output.
    stages: dict[Stage, float] = field(default_factory=dict)
    stage_start: float = field(default_factory=time.monotonic)

    @property
    def limit(self) -> int:
        """The number of tokens at which the sequence ends on this worker."""
        if self.hands_over:
            return len(self.tokens) + 1
        return self.prompt_length + self.params.max_tokens

    @property
    def prompt_left(self) -> int:
        """Number of prompt tokens that no step has been scheduled for."""
        return max(self.prefill_end - self.num_computed_tokens - self.num_in_flight_tokens, 0)

    @property
    def items(self) -> tuple[MediaItem, ...]:
        return self.media.items if self.media else ()

    @property
    def prompt_ready(self) -> int:
        """Number of `prompt_left` that come before any media item whose rows are not here yet."""
        left = self.prompt_left
        return self.media.computable(len(self.tokens) - left, left) if self.media and left else left

    @property
    def max_samples_left(self) -> int:
        """The most steps that could still add a token, beyond those in flight."""
        return self.limit - len(self.tokens) - self.num_in_flight_samples

    def is_steered(self, more_tokens: int) -> bool:
        """True if steps that add up to `more_tokens` tokens could reach a steered position."""
        known, positions = len(self.tokens) - self.prompt_length, self.steered_positions
        return positions.stop > known > positions.start - self.num_in_flight_tokens - more_tokens

    @property
    def scores_prompt(self) -> bool:
        return self.params.prompt_logprobs is not None and not self.started

    @property
    def needs_all_states(self) -> bool:
        """True if all of the prompt must be computed here, whatever KV is cached."""
        return self.scores_prompt or (self.pools and not self.started)

    @property
    def only_decodes(self) -> bool:
        """True if the sequence is past its prompt and needs one decode step."""
        is_caught_up = self.prompt_length <= self.num_computed_tokens == len(self.tokens) - 1
        return is_caught_up and not (self.forks or self.hands_over)

    def reach(self, more_tokens: int) -> int:
        """Number of tokens that need blocks, if `more_tokens` more are scheduled."""
        return min(
            self.num_computed_tokens + self.num_in_flight_tokens + more_tokens, self.limit - 1
        )

    def routed_tokens(self) -> int:
        """Number of tokens that report their experts when its prompt's last chunk has run."""
        if (start := self.params.routed_experts_from) is None:
            return 0
        # After a failover or a preemption, the client has those of all tokens but the last.
        return max(self.prompt_length - start, 1) if len(self.tokens) == self.prompt_length else 1

    def end_stage(self, stage: Stage) -> None:
        now = time.monotonic()
        self.stages[stage] = self.stages.get(stage, 0) + now - self.stage_start
        self.stage_start = now

    def update_hashes(self, end: int | None = None) -> list[bytes]:
        """Extends `hashes` over the tokens before `end` (None: all), and returns them."""
        tokens = self.tokens if end is None else self.tokens[:end]
        if len(tokens) // HASH_TOKENS > len(self.hashes):
            self.hashes += chain_hashes(self.hash_root, tokens, self.hashes, self.items)
        return self.hashes

    def output(self, choice: int, tokens: list[int], logprobs: list[Logprob] | None) -> Output:
        """The output that reports `tokens`, which have not been appended yet."""
        position = len(self.tokens) - self.prompt_length
        finish: FinishReason | None = None
        if tokens[-1] in self.stop_ids:
            finish = "stop"
        elif position + len(tokens) >= self.params.max_tokens:
            finish = "length"
        output = Output(self.job, choice, position, tokens, finish, logprobs)
        if not self.started:
            output.cached_tokens = self.cached_tokens
            output.prompt_logprobs = self.prompt_logprobs if self.scores_prompt else None
            self.started = True
            self.end_stage("compute")
        if self.stages:
            output.stages, self.stages = self.stages, {}
        return output

    def fork(self, choice: int, token: int, is_heir: bool = False) -> "Sequence":
        """A sequence for `choice`, with these tokens and one more. The caller gives it blocks.

        An heir replaces this sequence, so it takes the list of tokens and saves a copy.
        """
        tokens = self.tokens if is_heir else self.tokens.copy()
        tokens.append(token)
        return Sequence(
            job=self.job,
            choice=choice,
            params=self.params,
            tokens=tokens,
            prompt_length=self.prompt_length,
            stop_ids=self.stop_ids,
            hash_root=self.hash_root,
            steered_positions=self.steered_positions,
            guide=self.guide and self.guide.copy(),
            adapter=self.adapter,
            media=self.media and self.media.fork(),
            queue_order=self.queue_order,
            max_gap=self.max_gap,
            request_id=self.request_id,
            shared_notes=self.shared_notes,
            hashes=self.hashes.copy(),
            num_computed_tokens=self.num_computed_tokens,
            num_draft_computed_tokens=self.num_draft_computed_tokens,
            started=True,
        )
