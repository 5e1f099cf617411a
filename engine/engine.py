"""The step loop: the host schedules and enqueues one step while the device runs the one before."""

import time
from collections import deque
from typing import Protocol

from baton.engine.adapters.cache import AdapterCache
from baton.engine.cache.block_table import BlockTable
from baton.engine.cache.manager import CacheManager
from baton.engine.config import EngineConfig
from baton.engine.execution.startup import LoadedModel
from baton.engine.guidance.guides import needs_guide
from baton.engine.guidance.processors import installed, needs_processing
from baton.engine.guidance.steering import failed_sequences, steer
from baton.engine.scheduling.queues import RequestQueues
from baton.engine.scheduling.scheduler import ScheduledStep, Scheduler
from baton.engine.scheduling.sequence import Sequence
from baton.engine.speculation.ngram import NgramProposer
from baton.engine.speculation.policy import Speculator
from baton.engine.speculation.proposer import Proposer
from baton.kernels.state.rows import STOP_IDS_WIDTH
from baton.proto.control import Generate, Load, Output
from baton.proto.hashing import chain_hashes, chain_root
from baton.proto.steps import Moves, Steering, StepPlan, StepResult

# A step of priority is worth this much waiting, so that no request waits for ever.
SECONDS_A_PRIORITY = 5.0


class Pending(Protocol):
    def drafts(self) -> list[int]: ...

    def ready(self) -> bool: ...

    def result(self) -> StepResult: ...


class Executor(Protocol):
    """The ranks. Everything reaches them in the order of the calls."""

    def launch(self, plan: StepPlan) -> Pending: ...

    def steer(self, steering: Steering) -> None: ...

    def move(self, moves: Moves) -> None: ...


class Engine:
    """Use it from one thread."""

    def __init__(self, model: LoadedModel, config: EngineConfig, executor: Executor) -> None:
        self.model, self._executor = model, executor
        self.cache = CacheManager(
            model.runner.rank.plan.cache,
            model.runner.rank.cache.layout.num_slabs,
            model.runner.host_cache.num_slabs,
            caching=config.enable_prefix_caching,
            has_draft=model.runner.drafter.keeps_kv,
        )
        self.queues = RequestQueues(self.cache, model.rows, config.max_loras)
        store = model.runner.rank.adapters
        self.adapters = AdapterCache(store.read, store.slots) if store else None
        proposer: Proposer = model.runner.drafter
        if model.speculates and not config.draft_model:
            proposer = NgramProposer(config.draft_tokens)
        self.scheduler = Scheduler(self.queues, model.budget, Speculator(proposer, model.costs))
        self._in_flight: deque[tuple[ScheduledStep, Pending]] = deque()
        self._unsteered = False  # whether the last step in flight still waits to be steered
        # By job, for the caller to take. These have no more output.
        self.failures: dict[int, str] = {}

    def sequence_for(self, request: Generate) -> Sequence:
        """Raises ValueError if this model cannot serve it. The caller adds guide and adapter."""
        params, spec, context = request.params, self.model.spec, self.model.context
        tokens = [*request.prompt, *request.output]
        stop_ids = tuple({*params.stop_token_ids, *(() if params.ignore_eos else spec.eos_ids)})
        named = (
            *params.logit_bias,
            *(params.allowed_token_ids or ()),
            *(max(ban.tokens) for ban in params.bans),
        )
        if (largest := max(max(tokens), *stop_ids, *named, 0)) >= spec.vocab_size:
            raise ValueError(f"token id {largest} is outside the vocabulary of {spec.vocab_size}")
        if refusal := self.model.runner.task_refusals.get(params.task):
            raise ValueError(refusal)
        if len(stop_ids) > STOP_IDS_WIDTH:
            raise ValueError(f"there are more than {STOP_IDS_WIDTH} stop tokens")
        if len(request.output) >= params.max_tokens:
            raise ValueError("the output is already max_tokens long")
        if len(set(request.choices)) < len(request.choices):
            raise ValueError("a choice is named twice")
        if params.adapter and not self.adapters:
            raise ValueError("this worker was started without --enable-lora")
        for processor in params.processors:
            if processor.name not in installed():
                raise ValueError(f"no logits processor {processor.name!r} is installed")
        seq = Sequence(
            job=request.job,
            choice=request.choices[0],
            forks=request.choices[1:],
            params=params,
            tokens=tokens,
            prompt_length=len(request.prompt),
            stop_ids=stop_ids,
            hash_root=chain_root(self.model.fingerprint, params.scope),
            pools=params.embed and self.model.runner.embedding_head.reads_all_tokens,
            steered=needs_guide(params) or needs_processing(params),
            queue_order=time.monotonic() + params.priority * SECONDS_A_PRIORITY,
            request_id=params.request_id or (request.job + 1 if request.choices[1:] else 0),
            hands_over=request.hands_over,
        )
        if seq.limit > context:
            raise ValueError(f"the maximum context length is {context} tokens, not {seq.limit}")
        return seq

    def find_kv(self, tokens: list[int], scope: str) -> tuple[BlockTable, int]:
        """The blocks that hold the longest prefix of `tokens` that is here, and its length.

        They are not held, and `move_blocks` may have yet to fill them.
        """
        root, size = chain_root(self.model.fingerprint, scope), self.cache.block_size
        hashes, most = chain_hashes(root, tokens), len(tokens) // size
        table = self.cache.find_to_lend(hashes, most, self.queues.headroom())
        best = table, table.length * size
        for seq in self.queues:  # these have the tokens of a last, partial block too
            count = min(seq.num_computed_tokens, len(tokens))
            if count <= best[1] or not self.cache.can_lend(seq.block_table, count):
                continue
            if seq.hash_root == root and seq.tokens[:count] == tokens[:count]:
                best = seq.block_table, count
        return best

    def advance(self, launch: bool = True) -> list[Output] | None:
        """Launches one step, or reads one. None: there is nothing to do until something changes."""
        flying, stages = self._in_flight, self.model.budget.stages
        # Its forward pass is running meanwhile. In a pipeline, its tokens were all known at launch.
        if self._unsteered and (len(flying) == 1 or stages > 1):
            step, pending = flying[-1]
            self._executor.steer(steer(step, pending.drafts(), not self.cache.writes_in_place))
            self._unsteered = False
        # Knowing a step's tokens makes for a better next one, so one that has ended is read first.
        may_launch = not flying or (len(flying) < max(stages, 2) and not flying[0][1].ready())
        if launch and may_launch and (new := self.scheduler.schedule()):
            self.move_blocks()
            flying.append((new, self._executor.launch(new.plan)))
            self._unsteered = any(span.steered for span in new.spans)
            self.scheduler.note_launched(new)
            return []
        if not flying:
            return None
        step, pending = flying.popleft()
        result = pending.result()
        for seq, why in failed_sequences(step, result).items() if result.failures else ():
            self.failures[seq.job] = why
            self.queues.finish(seq)
        return self.scheduler.commit(step, result)

    def move_blocks(self) -> None:
        """Call this before the ranks are told anything else about blocks."""
        if moves := self.cache.take_moves():
            self._executor.move(moves)

    def load(self) -> Load:
        scheduler, queues, speculator = self.scheduler, self.queues, self.scheduler.speculator
        queued = sum(len(seq.tokens) - seq.num_computed_tokens for seq in queues.waiting)
        queued += sum(max(seq.prefill_end - seq.num_computed_tokens, 0) for seq in queues.running)
        return Load(
            running=len(queues.running),
            waiting=queues.queued,
            queued_tokens=queued,
            blocks_total=self.cache.num_whole_blocks(),
            blocks_held=self.cache.num_whole_blocks(self.cache.num_held),
            prefill_rate=scheduler.prefill_rate.value,
            prefill_tokens=scheduler.prefill_tokens,
            generated_tokens=scheduler.generated_tokens,
            device_hit_tokens=queues.device_hit_tokens,
            host_hit_tokens=queues.host_hit_tokens,
            preemptions=queues.preemptions,
            draft_tokens=sum(speculator.drafted_by_position),
            accepted_tokens=sum(speculator.accepted_by_position),
            drafted_by_position=speculator.drafted_by_position.copy(),
            accepted_by_position=speculator.accepted_by_position.copy(),
        )
