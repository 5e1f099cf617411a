"""Runs steps on one device. Nothing here waits for the device; `PendingStep` does."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from baton.engine.execution.batch import Batch, Batcher
from baton.engine.execution.host_cache import HostCache
from baton.engine.execution.layer_states import make_step, save_snapshots
from baton.engine.execution.logprobs import Scores
from baton.engine.execution.pending import PendingStep
from baton.engine.execution.pooler import Pooler
from baton.engine.execution.rank import Rank
from baton.engine.execution.relay import Relay
from baton.engine.execution.routed_experts import ExpertsRecorder
from baton.engine.execution.state_plan import TARGET
from baton.engine.guidance.masks import Masks
from baton.engine.guidance.processors import process
from baton.engine.media.cross import CrossSteps
from baton.engine.media.steps import MediaSteps
from baton.engine.media.tower_runner import TowerRunner
from baton.engine.speculation.drafter import Drafter
from baton.kernels.state.cache import upload
from baton.kernels.state.rows import Samples
from baton.models.encoder_decoder import CrossDecoder
from baton.models.heads.tasks import TaskHeads
from baton.models.model import Model
from baton.proto.media import RunTower
from baton.proto.sampling import LogprobsMode
from baton.proto.steps import BlockCopy, GraphSizes, Moves, Span, Steering, StepPlan

_SCORED_AT_ONCE = 256  # prompt tokens; their logits are as large as the vocabulary


class Runner:
    """The model runner: it turns a `StepPlan` into a forward pass and sampling."""

    def __init__(
        self,
        rank: Rank,
        model: Model,
        heads: TaskHeads,
        drafter: Drafter,
        samples: int,
        towers: TowerRunner | None = None,
        experts: ExpertsRecorder | None = None,
    ) -> None:
        self.towers, self._experts = towers, experts
        self.features = ("logprobs-mode", "routed-experts") if experts else ("logprobs-mode",)
        self._media: CrossSteps | MediaSteps | None = None
        if isinstance(model, CrossDecoder):
            self._media = CrossSteps(rank, model, towers)
        elif towers:
            self._media = MediaSteps(rank, model, towers)
        self.rank, self.drafter, self._model = rank, drafter, model
        self.heads, self._pooler = heads, Pooler(heads)
        self.state_specs, self.supports_graphs = model.state_specs, model.supports_graphs
        self.host_cache = HostCache(rank, 0)
        self._batcher = Batcher(rank, model.state_specs, pads_prompts=True)
        self._relay = Relay(rank, model.spec.hidden_size)
        self._masks = Masks(rank, samples, model.spec.vocab_size)
        self._forward_stage = rank.graphs.stage(self._forward)
        self._sample_stage = rank.graphs.stage(self._sample)

    def run_tower(self, command: RunTower) -> None:
        assert self.towers is not None
        self.towers.run(command)

    def move(self, moves: Moves) -> None:
        self.rank.cache.progress.clear()
        self.host_cache.move(moves)

    def graph_sizes(self, spans: list[Span]) -> GraphSizes:
        """The graphs that could run these spans in lockstep with other replicas.

        NCCL needs all ranks to replay the same recording, and adapters have their own.
        """
        has_adapters = any(span.adapter for span in spans)
        return GraphSizes() if has_adapters else self._batcher.graph_sizes(spans)

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> PendingStep:
        """Enqueues a step. With a steered span it stops before sampling: call `steer` next."""
        pending = self._pending = PendingStep(self.rank.device)
        self.rank.cache.progress.clear()
        if plan.spans:
            self.rank.table.apply(plan)
            if self.rank.adapters:
                self.rank.adapters.install(plan.installs)
            if self._media and plan.rows:
                self._media.start_rows(plan.rows)
            self._pooler.start_rows(plan.rows)
            self._copy_blocks(plan.copies)
            self._spans = self._media.to_feed(plan.spans) if self._media else plan.spans
            self._batch = self._load_batch(plan.graphs)
        spans, batch = self._spans, self._batch
        if batch.has_records:
            self.rank.records.turn()
        self._received = self._relay.receive(batch)
        if not self.rank.shard.is_last_stage:
            self._relay.send(self._forward_stage(batch))
            return pending

        self.drafter.propose(spans)
        if any(span.steered and span.drafts for span in spans):
            rows, samples = self.rank.table.rows, batch.samples
            pending.take_drafts(
                rows.tokens[samples.rows, rows.length[samples.rows] + samples.offsets]
            )
        if any(span.needs_all_states for span in spans):
            self._hidden = self._read_all_states(spans, batch, pending)
        else:
            self._hidden = self._forward_stage(batch)
        self.drafter.follow(spans)
        if self._experts:
            pending.experts = self._experts.fetch(spans)
        if spans[-1].is_prompt:
            pending.embeddings = self._pooler.finish(spans, self._hidden)

        if not any(span.steered for span in spans):
            self.steer(Steering())
        return pending

    @torch.inference_mode()
    def steer(self, steering: Steering) -> None:
        """Enqueues the sampling of the last step, under the host's masks and processors."""
        if not self.rank.shard.is_last_stage:
            return
        pending, batch, hidden = self._pending, self._batch, self._hidden
        pending.failures |= steering.failures
        scores = any(span.logprobs is not None and span.choices for span in self._spans)
        with self._masks.holding(steering, batch.samples):
            if scores or steering.processing:
                drawn: Tensor | None = self._sample_eagerly(steering)
            else:
                drawn = self._sample_stage(batch, hidden) if len(hidden) else None
        pending.take(drawn)

    def _load_batch(self, graphs: GraphSizes | None) -> Batch:
        batch = self._batcher.load(self._spans, graphs)
        # Without lockstep, as at start-up, replicas that share experts must run equal steps.
        self._is_even = graphs is None or batch.bucket is not None
        if graphs and batch.bucket and self.towers and self.towers.spec.mrope_axes:
            return replace(batch, has_mrope=True)  # another replica may need that graph
        return batch

    def _sample_eagerly(self, steering: Steering) -> Tensor:
        """Samples outside any CUDA graph, so that logits can be read and changed."""
        pending, device = self._pending, self.rank.device
        logits = self._model.unembed(self._hidden)
        tops: dict[LogprobsMode, dict[int, int]] = {}  # by mode and by sample
        for sample, span in enumerate(each for each in self._spans for _ in range(each.samples)):
            if span.logprobs is not None:
                tops.setdefault(span.logprobs_mode, {})[sample] = span.logprobs
        scored = {mode: upload(np.array(list(tops[mode]), np.int64), device) for mode in tops}
        shown = {mode: logits[scored[mode]] for mode in tops if mode.startswith("raw_")}

        self._masks.apply(logits)
        for task in steering.processing:
            try:
                logits[task.sample] = process(logits[task.sample].float(), task)
            except Exception as error:  # the operator's code, with a client's arguments
                pending.failures[task.sample] = f"a logits processor failed: {error!r}"

        kernels, rows = self.rank.kernels, self.rank.table.rows
        for mode in tops.keys() - shown.keys():
            samples = Samples(*(vector[scored[mode]] for vector in self._batch.samples))
            shown[mode] = kernels.processed_logits(logits[scored[mode]], rows, samples)

        drawn = self._draw(self._batch, logits)
        pending.scores = [
            (Scores(kernels, shown[mode], drawn[0, scored[mode]], mode), tops[mode])
            for mode in tops
        ]
        return drawn

    def _forward(self, batch: Batch) -> Tensor:
        """Runs the model, and returns the final hidden state for each sample."""
        if batch.bucket and not batch.bucket.chunks:
            return self._states(batch, None)
        # With `keep`, a last layer may skip its experts, which other replicas would wait for.
        is_read = self.drafter.reads_final_states and self.rank.shard.is_last_stage
        if is_read or self.rank.exchange or self._experts:
            return self._states(batch, None).index_select(0, batch.keep)
        return self._states(batch, batch.keep)

    def _states(self, batch: Batch, keep: Tensor | None) -> Tensor:
        step, slots = make_step(rank := self.rank, TARGET, batch)
        step.input_embeddings, step.keep, step.taps = self._received, keep, self.drafter.taps
        if self._media:
            self._media.add_to(step, batch, self._spans)
        if rank.exchange:
            rank.exchange.begin_pass(batch.token_rows == rank.table.idle_row, self._is_even)
        # A graph cannot report its progress, but the steps that fit one are short.
        step.on_stored = None if batch.bucket else rank.cache.progress.note_written
        final, tapped = self._model.forward(step)
        save_snapshots(rank, step)
        if self._experts:
            self._experts.store(slots)
        if rank.shard.is_last_stage:
            self.drafter.observe(slots, final, tapped)
        return final

    def _sample(self, batch: Batch, hidden: Tensor) -> Tensor:
        logits = self._model.unembed(hidden)
        self._masks.apply(logits)
        return self._draw(batch, logits)

    def _draw(self, batch: Batch, logits: Tensor) -> Tensor:
        kernels, rows = self.rank.kernels, self.rank.table.rows
        tokens = kernels.sample(logits, rows, batch.samples)
        return torch.stack((tokens, kernels.accept(tokens, rows, batch.samples)))

    def _read_all_states(self, spans: list[Span], batch: Batch, pending: PendingStep) -> Tensor:
        """Like `_forward`, and also pools and scores the prompts that ask for it."""
        states = self._states(batch, None)
        self._pooler.add(spans, firsts := batch.spans.starts.tolist(), states)
        for index, (span, first) in enumerate(zip(spans, firsts, strict=True)):
            for start in range(0, len(span.scored), _SCORED_AT_ONCE):
                tokens = np.array(span.scored[start : start + _SCORED_AT_ONCE])
                logits = self._model.unembed(states.narrow(0, first + start, len(tokens)))
                scores = Scores(
                    self.rank.kernels, logits, upload(tokens, self.rank.device), span.logprobs_mode
                )
                pending.prompt_scores.append((index, scores, span.scored_top))
        return states.index_select(0, batch.keep)

    def _copy_blocks(self, copies: list[BlockCopy]) -> None:
        rank, tensors = self.rank, self.rank.cache.tensors
        for group in sorted({copy.group for copy in copies}):
            pairs = (copy[1:] for copy in copies if copy.group == group)
            sources, targets = (rank.slots(group, blocks) for blocks in zip(*pairs, strict=True))
            rank.copy_slots(group, sources, targets, tensors, tensors)
