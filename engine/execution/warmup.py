"""Runs every kind of step on padding, so that no request waits for a compiler or a recording."""

import logging
from collections.abc import Iterator
from itertools import product

import torch

from baton.engine.execution.graphs import bucket_sizes, prompt_bucket_sizes
from baton.engine.execution.rank import Rank
from baton.engine.execution.runner import Runner
from baton.engine.guidance.guide import mask_of
from baton.proto.media import MediaSlice, SpanMedia
from baton.proto.sampling import MAX_CHOICES, LogprobsMode, SamplingParams
from baton.proto.steps import BlockCopy, GraphSizes, NewRow, Patch, Span, Steering, StepPlan

_log = logging.getLogger(__name__)


def compile_kernels(runner: Runner, vocab_size: int) -> None:
    """Compiles and loads the kernels of eager steps."""
    rank, idle = runner.rank, runner.rank.table.idle_row
    mode: LogprobsMode = "processed_logprobs"
    everything = StepPlan(
        spans=[
            Span(idle, 0, 1, 4096, (0,), logprobs=0, steered=True, routed_tokens=1),
            Span(idle, 0, 32, 32, (0,), is_prompt=True, scored=[0], logprobs=0, logprobs_mode=mode),
        ],
        rows=[NewRow(idle, 0, [], 0, 0, (), SamplingParams(max_tokens=1, temperature=0))],
        drafts=[Patch(idle, 0, [0])],
        copies=[BlockCopy(group, 0, 0) for group in range(len(rank.table.groups))],
    )
    pending = runner.launch(everything)
    runner.steer(Steering([0], mask_of(None, vocab_size).tobytes()))
    pending.result()
    if runner.towers and runner.towers.spec.is_bidirectional:
        media = SpanMedia([MediaSlice(0, 0, 1, [0])], [])
        runner.launch(StepPlan([Span(idle, 0, 32, 32, (0,), is_prompt=True, media=media)])).result()
    if rank.exchange:  # as when replicas' steps differ, which is another way to the experts
        span = Span(idle, 0, 32, 32, (0,), is_prompt=True)
        runner.launch(StepPlan([span], graphs=GraphSizes())).result()
    if rank.device.type == "cuda":
        # Eager steps have products of other shapes, whose kernels are loaded on first use.
        for count, slot in product((1, 8, 17, 48, 100, 200, 400, 800, 1600), _adapter_slots(rank)):
            choices = (0,) * min(count, MAX_CHOICES)
            span = Span(idle, 0, count, 4096, choices, is_prompt=True, adapter=slot)
            runner.launch(StepPlan([span])).result()


def record_graphs(runner: Runner, tokens: int, samples: int) -> None:
    """Records all CUDA graphs, the largest first, so that the rest reuse their memory."""
    rank, graphs = runner.rank, runner.rank.graphs
    graphs.buckets = bucket_sizes(min(samples, tokens))
    graphs.prompt_buckets = prompt_bucket_sizes(tokens)
    rank.table.scatter.record(graphs)
    for size, slot in _kinds_of_graph(runner, graphs.buckets):
        runner.launch(StepPlan(rank.idle_decodes(size, slot)))
    for size, slot in _kinds_of_graph(runner, graphs.prompt_buckets):
        span = Span(rank.table.idle_row, 0, size, size, (0,), is_prompt=True, adapter=slot)
        runner.launch(StepPlan([span]))
    for size in reversed(graphs.buckets):
        runner.drafter.rehearse(size)
    torch.cuda.synchronize()
    _log.debug("recorded graphs for up to %d decodes", graphs.buckets[-1])


def _kinds_of_graph(runner: Runner, sizes: list[int]) -> Iterator[tuple[int, int]]:
    """Each size and adapter slot. With M-RoPE each comes twice: first padding has a picture."""
    rank = runner.rank
    for kind in product(reversed(sizes), _adapter_slots(rank)):
        if runner.towers and runner.towers.spec.mrope_axes:
            rank.mrope_rows.add(rank.table.idle_row)
            yield kind
            rank.mrope_rows.clear()
        yield kind


def _adapter_slots(rank: Rank) -> tuple[int, ...]:
    """The adapter slots to warm up: steps with and without an adapter have different kernels."""
    return (1, 0) if rank.adapters else (0,)
