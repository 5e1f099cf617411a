"""Turns a step's spans into one upload. For a CUDA graph, it goes to fixed addresses."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.engine.adapters.tiles import AdapterTiles
from baton.engine.execution.graphs import Bucket
from baton.engine.execution.rank import Rank
from baton.engine.execution.state_plan import StateSpecs
from baton.kernels.attention.plan import Ints, Spans, Tiling, expand
from baton.kernels.attention.shared_prefix import most_tiles
from baton.kernels.latent.plan import LatentTiling, LatentWork, Pass, plan_latent
from baton.kernels.recurrent.plan import most_items, plan_recurrent
from baton.kernels.state.cache import staged, upload
from baton.kernels.state.rows import MAX_RUN, Samples
from baton.models.state import KVSpec, LatentSpec, RecurrentSpec
from baton.proto.steps import GraphSizes, Span

_ALIGNMENT = 4  # in entries: Triton compiles a kernel again for a pointer that is aligned less

Table = list[tuple[int, ...]]


class AttentionWork(NamedTuple):
    """The work items of `plan_work`, on the device."""

    tiling: Tiling
    short: Tensor
    tall: Tensor
    merges: Tensor


@dataclass(frozen=True)
class Batch:
    bucket: Bucket | None  # None for an eager step
    spans: Spans
    token_rows: Tensor
    offsets: Tensor
    keep: Tensor  # for each sample, the token whose logits it draws from
    samples: Samples
    work: dict[tuple[int, int], AttentionWork]  # by a layer's numbers of heads and KV heads
    recurrent_work: list[Tensor]  # the lists of `plan_recurrent`, if the model has such layers
    has_records: bool  # True if those have tentative tokens to record
    latent_work: tuple[LatentTiling, LatentWork, list[Pass]] | None
    adapters: Tensor | None
    has_mrope: bool = False  # True if it has one of `Rank.mrope_rows`


class Batcher:
    """Makes one model's batches. A batch for a graph lasts until its bucket is loaded again."""

    def __init__(self, rank: Rank, specs: StateSpecs, pads_prompts: bool = False) -> None:
        self._rank, self._pads_prompts = rank, pads_prompts
        # Only the target pads prompts. A draft's positions ignore pictures.
        self._mrope_rows = rank.mrope_rows if pads_prompts else set()
        self._tilings: dict[tuple[int, int], Tiling] = {}
        for heads in dict.fromkeys(
            (s.num_heads, s.num_kv_heads) for s in specs if isinstance(s, KVSpec)
        ):
            own = rank.shard.heads(*heads)
            self._tilings[heads] = rank.attention_tiling(len(own.query), len(own.kv))
        self._is_recurrent = any(isinstance(spec, RecurrentSpec) for spec in specs)
        self._latent = next((s for s in specs if isinstance(s, LatentSpec) and s.num_heads), None)
        self._buffers: dict[Bucket, Tensor] = {}
        self._loaded: dict[Bucket, tuple[object, Batch]] = {}  # what each buffer holds
        self._adapters = rank.adapters and AdapterTiles(rank.adapters.slots, rank.device)

    def _latent_tiling(self, heads: int) -> LatentTiling:
        assert self._latent is not None
        rank = self._rank
        context = rank.table.rows.block_table.shape[1] * rank.block_size
        return LatentTiling.fit(heads, self._latent.top_k, context, rank.attention_tiling(1, 1))

    def load(self, spans: list[Span], graphs: GraphSizes | None = None) -> Batch:
        """Uploads the spans as a batch. `graphs`, if given, picks the graph and must hold them."""
        batch, rows = self._load(spans, graphs), self._mrope_rows
        has_mrope = rows and not rows.isdisjoint(span.row for span in spans)
        return replace(batch, has_mrope=True) if has_mrope else batch

    def graph_sizes(self, spans: list[Span]) -> GraphSizes:
        return GraphSizes(self._size_without_prompts(spans) or 0, self._size_with_prompts(spans))

    def _load(self, spans: list[Span], graphs: GraphSizes | None) -> Batch:
        slots = [span.adapter for span in spans] if self._adapters else []
        tentative = [span.tentative for span in spans] if self._is_recurrent else []
        if (bucket := self._bucket_for(spans) if graphs is None else _bucket(*graphs)) is None:
            return self._build(_layout(spans, 1), _samples(spans), slots, tentative, None)
        # Contexts are only bounds. Rounded up, they keep the upload the same for many steps.
        content = _layout(spans, Tiling.min_split_tokens), _samples(spans), slots, tentative
        if bucket not in self._loaded or self._loaded[bucket][0] != content:
            self._loaded[bucket] = content, self._build(*content, bucket)
        return self._loaded[bucket][1]

    def _bucket_for(self, spans: list[Span]) -> Bucket | None:
        size = self._size_without_prompts(spans)
        return _bucket(0, self._size_with_prompts(spans)) if size is None else _bucket(size, 0)

    def _size_without_prompts(self, spans: list[Span]) -> int | None:
        """The size of the smallest decode graph that holds the spans, or 0 if none is so large.

        None if the step needs a graph with prompts.
        """
        if not all(span.count <= MAX_RUN and not span.is_prompt for span in spans):
            return None
        return _least_that_holds(self._rank.graphs.buckets, sum(span.count for span in spans))

    def _size_with_prompts(self, spans: list[Span]) -> int:
        tokens = sum(span.count for span in spans)
        size = _least_that_holds(self._rank.graphs.prompt_buckets, tokens)
        is_unusual = any(span.needs_all_states or span.media for span in spans)
        if not (size and self._pads_prompts) or is_unusual:
            return 0
        bucket = Bucket.with_prompts(size)
        short = [span.count for span in spans if span.count <= MAX_RUN]
        samples = max(sum(short), sum(span.samples for span in spans))
        fits = samples <= bucket.samples and len(spans) - len(short) <= bucket.chunks
        if fits and self._latent:
            # All ranks must pad alike, so the one with the most heads decides.
            latent = self._latent_tiling(-(-self._latent.num_heads // self._rank.shard.size))
            fits = latent.fits_graph(_as_arrays(_layout(spans, Tiling.min_split_tokens)))
        return size if fits else 0

    def _build(
        self,
        spans: Table,
        drawn: Table,
        slots: list[int],
        tentative: list[int],
        bucket: Bucket | None,
    ) -> Batch:
        layout = _as_arrays(spans)
        span, index = expand(layout.counts)
        samples = np.array(drawn, np.int32).reshape(-1, 5).T
        arrays = [layout.rows[span], layout.offsets[span] + index, *samples]
        for tiling in self._tilings.values():
            arrays += self._rank.kernels.plan_attention(layout, tiling)
        latent = None
        if spec := self._latent:
            own = self._rank.shard.heads(spec.num_heads, spec.num_heads).query
            latent = self._latent_tiling(len(own))
            lists, passes = plan_latent(layout, latent)
            arrays += lists
        if self._is_recurrent:
            arrays += plan_recurrent(layout, tentative)

        sizes, idle = [len(array) for array in arrays], 0
        if bucket is not None:
            tokens, draws, chunks = bucket
            sizes, idle = [tokens, tokens, *[draws] * 5], self._rank.table.idle_row
            for tiling in self._tilings.values():
                tall_items = tiling.most_tall_items(tokens, chunks)
                sizes += [tiling.most_short_items(most_tiles(draws)), tall_items, draws]
            if latent:
                sizes += latent.most_items(tokens, chunks)
            if self._is_recurrent:
                sizes += most_items(tokens, draws, chunks)
        fills = [idle, 0, 0, idle, *[0] * (len(arrays) - 4)]
        uploaded = iter(self._upload(arrays, sizes, fills, bucket))
        token_rows, offsets, keep, *drawing = islice(uploaded, 7)
        work = {
            key: AttentionWork(each, *islice(uploaded, 3)) for key, each in self._tilings.items()
        }
        latent_work = (
            (latent, LatentWork(*islice(uploaded, len(lists))), passes) if latent else None
        )
        adapters = self._adapters.load(slots, layout.counts, bucket) if self._adapters else None
        inputs = token_rows, offsets, keep, Samples(*drawing)
        recurrent = list(uploaded), any(tentative)
        return Batch(bucket, layout, *inputs, work, *recurrent, latent_work, adapters)

    def _upload(
        self, arrays: list[Ints], sizes: list[int], fills: list[int], bucket: Bucket | None
    ) -> list[Tensor]:
        """Uploads the arrays, each padded to its size with its fill, as views of one buffer."""
        sections, end = [], 0
        for array, size in zip(arrays, sizes, strict=True):
            shape = (size, *array.shape[1:])
            sections.append((slice(end, end + size * (shape[1] if array.ndim > 1 else 1)), shape))
            end = -(-sections[-1][0].stop // _ALIGNMENT) * _ALIGNMENT
        flat = np.zeros(end, np.int32)
        for array, fill, (section, _) in zip(arrays, fills, sections, strict=True):
            flat[section] = fill
            flat[section.start : section.start + array.size] = array.flatten()

        device = self._rank.device
        if bucket is None:
            buffer = upload(flat, device)
        else:
            if bucket not in self._buffers:
                self._buffers[bucket] = torch.empty(end, dtype=torch.int32, device=device)
            buffer = self._buffers[bucket].copy_(staged(flat, device), non_blocking=True)
        return [buffer[section].view(shape) for section, shape in sections]


def _bucket(without_prompts: int, with_prompts: int) -> Bucket | None:
    if without_prompts:
        return Bucket(without_prompts, without_prompts)
    return Bucket.with_prompts(with_prompts) if with_prompts else None


def _least_that_holds(sizes: list[int], tokens: int) -> int:
    return sizes[bisect_left(sizes, tokens)] if sizes and tokens <= sizes[-1] else 0


def _as_arrays(spans: Table) -> Spans:
    return Spans(*np.array(spans, np.int32).T)


def _layout(spans: list[Span], unit: int) -> Table:
    return [(s.row, s.offset, s.count, -(-s.context // unit) * unit, s.shared) for s in spans]


def _samples(spans: list[Span]) -> Table:
    """For each sample: the token it follows, then the fields of `Samples`."""
    samples, end = Table(), 0
    for span in spans:
        end += span.count
        run = 1 + span.drafts
        for choice in span.choices:
            for back in range(span.drafts, -1, -1):
                samples.append(
                    (end - 1 - back, span.row, span.offset + span.count - back, choice, run)
                )
                run = 0
    return samples
