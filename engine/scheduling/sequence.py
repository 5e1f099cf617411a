"""One choice of one request, as the scheduler knows it."""

import time
from dataclasses import dataclass, field
from typing import Any, Protocol

from baton.engine.adapters.cache import HeldAdapter
from baton.engine.cache.block_table import BlockTable
from baton.engine.guidance.guide import Guide
from baton.proto.control import FinishReason, Output, Stage
from baton.proto.hashing import HASH_TOKENS, chain_hashes
from baton.proto.sampling import Logprob, SamplingParams


class Source(Protocol):
    """Another worker, from which a sequence gets KV."""

    # If so, it draws the next token too, and may take long. If not, it has a prefix at hand.
    computes: bool

    def begin(self) -> None:
        """The sequence's blocks are reserved. `RequestQueues.stop_receiving` ends the wait."""

    def give_up(self) -> None:
        """The blocks are needed elsewhere. It calls `RequestQueues.stop_receiving` at once."""


@dataclass(eq=False, slots=True, kw_only=True)
class Sequence:
    job: int
    choice: int
    params: SamplingParams
    tokens: list[int]  # the prompt, then the output that the host has read
    prompt_length: int
    stop_ids: tuple[int, ...]
    hash_root: bytes
    # Other choices that draw their next token from the same logits, and then go their own way.
    forks: tuple[int, ...] = ()
    source: Source | None = None
    hands_over: bool = False  # it ends here after one token, and goes on elsewhere
    pools: bool = False  # its embedding is pooled from the states of all prompt tokens
    steered: bool = False
    guide: Guide | None = None
    adapter: HeldAdapter | None = None
    # Sequences start in the order of their turns: the time of arrival, shifted by the priority.
    queue_order: float = 0
    request_id: int = 0  # equal for the sequences of one request; 0 if it has only this one

    block_table: BlockTable = field(default_factory=BlockTable)
    hashes: list[bytes] = field(default_factory=list)
    num_computed_tokens: int = 0  # tokens whose KV is known to be in `blocks`
    num_draft_computed_tokens: int = 0  # those of them that a draft model has read too
    done: bool = False

    # While it runs. The host is ahead of the results, so it has only bounds on the device's state.
    row: int | None = None
    adapter_slot: int = 0
    prefill_end: int = 0  # tokens before this are fed as a prompt
    num_in_flight_tokens: int = 0  # tokens in steps that have not been read, drafts included
    num_in_flight_samples: int = 0  # such steps that add at least one token
    draft_lag: int = 1  # its last tokens that a proposer has not read, at most
    draft_record: tuple[float, float] = (0, 0)  # drafts accepted lately, and those expected to be
    # The proposer's own: for this choice, and for all that have this prompt.
    draft_notes: Any = None
    shared_notes: dict[str, Any] = field(default_factory=dict)

    # For the first output.
    started: bool = False
    cached_tokens: int | None = None
    prompt_logprobs: list[Logprob] = field(default_factory=list)

    # For the next output.
    stages: dict[Stage, float] = field(default_factory=dict)
    stage_start: float = field(default_factory=time.monotonic)

    @property
    def limit(self) -> int:
        """The length at which it ends on this worker."""
        if self.hands_over:
            return len(self.tokens) + 1
        return self.prompt_length + self.params.max_tokens

    @property
    def prompt_left(self) -> int:
        return max(self.prefill_end - self.num_computed_tokens - self.num_in_flight_tokens, 0)

    @property
    def max_samples_left(self) -> int:
        """The most steps that could still add a token, beyond those in flight."""
        return self.limit - len(self.tokens) - self.num_in_flight_samples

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
        """The tokens that need blocks if that many more are fed."""
        return min(
            self.num_computed_tokens + self.num_in_flight_tokens + more_tokens, self.limit - 1
        )

    def end_stage(self, stage: Stage) -> None:
        now = time.monotonic()
        self.stages[stage] = self.stages.get(stage, 0) + now - self.stage_start
        self.stage_start = now

    def update_hashes(self, end: int | None = None) -> list[bytes]:
        tokens = self.tokens if end is None else self.tokens[:end]
        if len(tokens) // HASH_TOKENS > len(self.hashes):
            self.hashes += chain_hashes(self.hash_root, tokens, self.hashes)
        return self.hashes

    def output(self, choice: int, tokens: list[int], logprobs: list[Logprob] | None) -> Output:
        """What to tell the client about `tokens`, which have not been appended yet."""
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
        """The same tokens and one more. The caller gives it its share of the blocks.

        An heir takes this one's list instead of a copy, which its first step would wait for.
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
            steered=self.steered,
            guide=self.guide and self.guide.copy(),
            adapter=self.adapter,
            queue_order=self.queue_order,
            request_id=self.request_id,
            shared_notes=self.shared_notes,
            hashes=self.hashes.copy(),
            num_computed_tokens=self.num_computed_tokens,
            num_draft_computed_tokens=self.num_draft_computed_tokens,
            started=True,
        )
