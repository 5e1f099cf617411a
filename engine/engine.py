"""The step loop: the host schedules and enqueues one step while the device runs the one before."""

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Protocol

from baton.engine.adapters.cache import AdapterCache
from baton.engine.cache.block_table import BlockTable
from baton.engine.cache.conversations import Conversations, Turn
from baton.engine.cache.manager import CacheManager
from baton.engine.config import EngineConfig
from baton.engine.execution.startup import LoadedModel
from baton.engine.guidance.factory import GuideFactory, steered_positions
from baton.engine.guidance.processors import installed
from baton.engine.guidance.steering import failed_sequences, steer
from baton.engine.media.cache import MediaCache, MediaUse
from baton.engine.media.cross import check_encoder_input
from baton.engine.media.spans import check_items
from baton.engine.preparation import Preparation, Wake
from baton.engine.scheduling.queues import RequestQueues
from baton.engine.scheduling.scheduler import ScheduledStep, Scheduler
from baton.engine.scheduling.sequence import Sequence
from baton.engine.scheduling.step_meter import StepMeter, StepSize
from baton.engine.speculation.ngram import NgramProposer
from baton.engine.speculation.policy import Speculator
from baton.engine.speculation.proposer import Proposer
from baton.kernels.state.rows import STOP_IDS_WIDTH
from baton.models.families.encoder_decoder import CrossDecoderSpec
from baton.proto.control import Generate, Load, Output, Rates
from baton.proto.hashing import chain_hashes, chain_root
from baton.proto.media import MediaItem, RunTower
from baton.proto.sampling import missing_feature
from baton.proto.steps import Moves, Span, Steering, StepPlan, StepResult

# A step of priority is worth this much waiting, so that no request waits for ever.
SECONDS_A_PRIORITY = 5.0


class Pending(Protocol):
    """A launched step whose result has not been read."""

    def drafts(self) -> list[int]: ...

    def ready(self) -> bool: ...

    def result(self) -> StepResult: ...


class Executor(Protocol):
    """Runs steps on all ranks. Everything reaches them in the order of the calls."""

    def launch(self, plan: StepPlan) -> Pending: ...

    def steer(self, steering: Steering) -> None: ...

    def move(self, moves: Moves) -> None: ...

    def run_tower(self, command: RunTower) -> None: ...


class Engine:
    """Schedules sequences and runs their steps on one model.

    Make a sequence with `sequence_for`, `submit` it, and call `step` until it returns None. Use it
    from one thread. Without `guides`, a request that needs a guide must bring its own. Without
    `trials`, from `time_trials`, it keeps no gap until it has served a prompt.
    """

    def __init__(
        self,
        model: LoadedModel,
        config: EngineConfig,
        executor: Executor,
        guides: GuideFactory | None = None,
        trials: Iterable[tuple[StepSize, float]] = (),
    ) -> None:
        self.model, self.config, self._executor = model, config, executor
        self.cache = CacheManager(
            model.runner.rank.plan.cache,
            model.runner.rank.cache.layout.num_slabs,
            model.runner.host_cache.num_slabs,
            caching=config.enable_prefix_caching,
            has_draft=model.runner.drafter.keeps_kv,
        )
        self.queues = RequestQueues(self.cache, model.rows, config.max_loras)
        self.conversations, self._finished = Conversations(self.cache), list[Sequence]()
        self.queues.on_finished = self._finished.append
        # It is told of each sequence that has ended, at the start of the next `step`.
        self.on_turn: Callable[[Sequence, Turn], None] = lambda seq, turn: None
        store = model.runner.rank.adapters
        self.adapters = AdapterCache(store.read, store.slots) if store else None
        self._preparation = Preparation(self.adapters, guides)
        proposer: Proposer = model.runner.drafter
        if model.speculates and not model.runner.drafter.state_specs:
            proposer = NgramProposer(config.draft_tokens)
        towers = model.runner.towers
        self.media = MediaCache(towers.num_blocks, executor.run_tower) if towers else None
        self.modalities = towers.spec.modalities if towers else ()
        speculator = Speculator(proposer, model.costs)
        self.scheduler = Scheduler(self.queues, model.budget, speculator, self.media)
        self._in_flight: deque[tuple[ScheduledStep, Pending]] = deque()
        limits = Rates(
            step_tokens=model.budget.tokens,
            tokens_beside_decodes=model.budget.tokens_beside_decodes,
            rows=model.rows,
            pool_tokens=self.cache.num_whole_blocks() * self.cache.block_size,
            full_prompt_step=model.budget.full_prompt_step,
            attention_parity=model.budget.attention_parity,
        )
        self._meter = StepMeter(limits, trials)
        self.last_read: tuple[list[Span], float] | None = None  # a step and its seconds
        self._unsteered = False  # True while the last step in flight waits to be steered
        # Why jobs have failed, by job, for the caller to take. They have no more output.
        self.failures: dict[int, str] = {}

    def sequence_for(
        self, request: Generate, inputs: Mapping[bytes, bytes] | None = None
    ) -> Sequence:
        """Checks a request, and makes its sequence. Raises ValueError if it cannot be served.

        Without the `inputs` of its media, the caller must answer `media.take_wanted`.
        """
        params, spec, context = request.params, self.model.spec, self.model.context
        tokens = [*request.prompt, *request.output]
        stop_ids = tuple({*params.stop_token_ids, *(() if params.ignore_eos else spec.eos_ids)})
        named = (
            *params.logit_bias,
            *(params.allowed_token_ids or ()),
            *(max(ban.tokens) for ban in params.bans),
            *(params.thinking_budget.closing if params.thinking_budget else ()),
        )
        if (largest := max(max(tokens), *stop_ids, *named, 0)) >= spec.vocab_size:
            raise ValueError(f"token id {largest} is outside the vocabulary of {spec.vocab_size}")
        (heads := self.model.runner.heads).check(params.task)
        if params.pooling.lengths or params.pooling.skipped >= len(request.prompt):
            raise ValueError("a decoder pools one input, of which some token is not skipped")
        if len(stop_ids) > STOP_IDS_WIDTH:
            raise ValueError(f"there are more than {STOP_IDS_WIDTH} stop tokens")
        if len(request.output) >= params.max_tokens:
            raise ValueError("the output is already max_tokens long")
        if len(set(request.choices)) < len(request.choices):
            raise ValueError("a choice is named twice")
        if params.adapter and not self.adapters:
            raise ValueError("this worker was started without --enable-lora")
        for feature in params.features.difference(self.model.runner.features):
            raise ValueError(missing_feature(feature))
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
            pools=params.embed and heads.pooling[params.task].reads_all_tokens,
            steered_positions=steered_positions(params),
            queue_order=time.monotonic() + params.priority * SECONDS_A_PRIORITY,
            request_id=params.request_id or (request.job + 1 if request.choices[1:] else 0),
            hands_over=request.hands_over,
            max_gap=request.max_gap_seconds or math.inf,
        )
        if items := request.media:
            capacity = self.media.capacity if self.media else 0
            check_items(items, len(request.prompt), self.modalities, capacity)
            if isinstance(spec, CrossDecoderSpec):
                check_encoder_input(request)
            supply = request.suppliers, request.has_encoders, inputs or {}
            seq.media = MediaUse(request.job, items, *supply)
        if seq.limit > context:
            raise ValueError(f"the maximum context length is {context} tokens, not {seq.limit}")
        return seq

    def submit(self, seq: Sequence, wake: Wake = lambda: None) -> None:
        """Queues a sequence, once other threads have read its adapter and compiled its grammar.

        One of those threads calls `wake` when `step` has something new to do.
        """
        if not self._preparation.start(seq, wake):
            self.queues.add(seq)

    def cancel(self, job: int, keep: Collection[int] = ()) -> None:
        """Ends a job's sequences, except those that serve one of the choices in `keep`."""
        pending = self._preparation.pending
        for seq in [seq for seq in (*pending, *self.queues) if seq.job == job]:
            is_wanted = any(choice in keep for choice in (seq.choice, *seq.forks))
            if not is_wanted and pending.pop(seq, None) is None:
                self.queues.finish(seq)

    def reset_caches(self) -> None:
        self.cache.reset()
        if self.media:
            self.media.clear()

    def adopt_weights(self) -> None:
        """Takes on the identity of new weights, and clears the caches.

        Call it once the ranks' reloaders have written them, with no sequence here.
        """
        new = self.model.reloader
        self.model = replace(self.model, fingerprint=new.fingerprint, weights=new.weights)
        self.reset_caches()
        self.queues.slots.clear()  # an adapter's bias is kept as its difference from the model's

    @property
    def num_queued(self) -> int:
        """Number of submitted sequences that have not started to run."""
        return self.queues.queued + len(self._preparation.pending)

    def find_kv(
        self, tokens: list[int], scope: str, media: tuple[MediaItem, ...] = ()
    ) -> tuple[BlockTable, int]:
        """The blocks that hold the longest prefix of `tokens` that is here, and its length.

        They are not held, and `move_blocks` may have yet to fill them.
        """
        root, size = chain_root(self.model.fingerprint, scope), self.cache.block_size
        hashes, most = chain_hashes(root, tokens, media=media), len(tokens) // size
        table = self.cache.find_to_lend(hashes, most, self.queues.headroom())
        best = table, table.length * size
        for seq in self.queues:  # these have the tokens of a last, partial block too
            count = min(seq.num_computed_tokens, len(tokens))
            if count <= best[1] or not self.cache.can_lend(seq.block_table, count):
                continue
            is_alike = seq.hash_root == root and seq.items == media
            if is_alike and seq.tokens[:count] == tokens[:count]:
                best = seq.block_table, count
        return best

    def step(self) -> list[Output] | None:
        """Launches one step, or reads one and returns its outputs. None if there is no work."""
        if self._finished:
            self._note_turns()
        for seq, error in self._preparation.take_done():
            if error:
                self.failures[seq.job] = str(error)
            else:
                self.queues.add(seq)
        if self.media and self.media.has_work:
            self._run_tower(self.media)
        flying, stages = self._in_flight, self.model.budget.stages
        # Steering needs all earlier tokens. In a pipeline, they were known at the launch.
        if self._unsteered and (len(flying) == 1 or stages > 1):
            step, pending = flying[-1]
            self._executor.steer(steer(step, pending.drafts()))
            self._unsteered = False
        # Knowing a step's tokens makes for a better next one, so one that has ended is read first.
        may_launch = not flying or (len(flying) < max(stages, 2) and not flying[0][1].ready())
        if may_launch and (new := self.scheduler.schedule()):
            self.move_blocks()
            flying.append((new, self._executor.launch(new.plan)))
            self._unsteered = any(span.steered for span in new.spans)
            self.scheduler.note_launched(new)
            return []
        if not flying:
            return [] if self.media and self.media.has_work else None
        step, pending = flying.popleft()
        result = pending.result()
        for seq, why in failed_sequences(step, result).items() if result.failures else ():
            self.failures[seq.job] = why
            self.queues.finish(seq)
        self.last_read = step.spans, result.seconds
        return self.scheduler.commit(step, result)

    def _note_turns(self) -> None:
        """Records finished sequences as turns, after their last outputs so as to delay none."""
        for seq in self._finished:
            turn = Turn(seq.hashes, seq.prompt_length, seq.cached_tokens or 0)
            self.conversations.note(turn, seq.params.owner, seq.request_id or seq.job + 1)
            self.on_turn(seq, turn)
        self._finished.clear()

    def _run_tower(self, media: MediaCache) -> None:
        for job, why in media.run_next().items():
            self.failures[job] = why
            self.cancel(job)
        self.queues.changed = True

    def move_blocks(self) -> None:
        """Starts the copies to and from host memory. Call it before any other use of blocks."""
        if moves := self.cache.take_moves():
            self._executor.move(moves)

    def _measure_rates(self) -> Rates:
        """Samples the latest step. That is done here, so that `step` spends nothing on it."""
        now, read, self.last_read = time.monotonic(), self.last_read, None
        if read and now >= self._meter.next_sample:
            self._meter.add(StepSize.of(read[0]), read[1], now)
        self.scheduler.rates = self._meter.rates(now)
        return self.scheduler.rates

    def load(self) -> Load:
        scheduler, queues, speculator = self.scheduler, self.queues, self.scheduler.speculator
        queued = sum(map(queues.tokens_to_compute, queues.waiting))
        queued += sum(max(seq.prefill_end - seq.num_computed_tokens, 0) for seq in queues.running)
        exchange = self.model.runner.rank.exchange
        return Load(
            running=len(queues.running),
            waiting=queues.queued,
            queued_tokens=queued,
            blocks_total=self.cache.num_whole_blocks(),
            blocks_held=self.cache.num_whole_blocks(self.cache.num_held),
            prefill_rate=scheduler.prefill_rate.value,
            rates=self._measure_rates(),
            prefill_tokens=scheduler.prefill_tokens,
            generated_tokens=scheduler.generated_tokens,
            device_hit_tokens=queues.device_hit_tokens,
            host_hit_tokens=queues.host_hit_tokens,
            preemptions=queues.preemptions,
            tower_runs=self.media.tower_runs if self.media else 0,
            draft_tokens=sum(speculator.drafted_by_position),
            accepted_tokens=sum(speculator.accepted_by_position),
            drafted_by_position=speculator.drafted_by_position.copy(),
            accepted_by_position=speculator.accepted_by_position.copy(),
            expert_tokens=exchange.expert_tokens() if exchange else [],
        )
