"""Runs steps for a decoder whose sequences begin with an encoder's input. See `CrossSpec`."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from baton.engine.config import EngineConfig
from baton.engine.execution.batch import Batch
from baton.engine.execution.rank import Rank
from baton.engine.execution.state_plan import TARGET
from baton.engine.media.tower_runner import TowerRunner
from baton.kernels.attention.ranged import KeyRanges
from baton.kernels.state.cache import slots_of, upload
from baton.models.encoder_decoder import CrossDecoder
from baton.models.families.encoder_decoder import CrossDecoderSpec, EncoderDecoderSpec
from baton.models.step import Reach, Step
from baton.proto.control import Generate
from baton.proto.errors import SetupError
from baton.proto.media import MAX_VIEWS, MEDIA_BLOCK_ROWS, MediaItem
from baton.proto.steps import NewRow, Span

_UNUSED_VIEW = (2**30, 0, 0)  # no token gets that far


def refuse_unsupported_flags(config: EngineConfig, spec: CrossDecoderSpec) -> None:
    asked = {
        "--enable-lora": config.enable_lora,
        "--draft-model": config.drafts_with_weights,
        "--pipeline-parallel-size": config.pipeline_parallel_size > 1,
        "--language-model-only": config.language_model_only
        and isinstance(spec, EncoderDecoderSpec),
    }
    for flag in filter(asked.get, asked):
        raise SetupError(f"{flag} is not supported for a model with cross-attention")
    is_whisper = spec.tower is not None and "audio" in spec.tower.modalities
    if is_whisper and (config.max_model_len or spec.context) < spec.context:
        raise SetupError(f"leave out --max-model-len: sound and text need {spec.context} positions")


def check_encoder_input(request: Generate) -> None:
    """Raises ValueError unless the prompt's only item, if any, is a whole encoder's input."""
    for item in request.media:
        is_first = item.runs == ((0, item.num_rows),) and item.num_rows < len(request.prompt)
        if len(request.media) > 1 or not is_first:
            raise ValueError("this model takes one media item, before the decoder's tokens")
        if not item.views or any(end > item.num_rows for _, _, end in item.views):
            raise ValueError("a media item's views must lie within its rows")
        if request.params.prompt_logprobs is not None or request.params.embed:
            raise ValueError("a prompt with an encoder's input has no logprobs and no embedding")


class CrossSteps:
    """Adds an encoder's output to the steps of a decoder, in place of `MediaSteps`.

    The encoder's positions never pass through the decoder. Their keys and values are stored before
    the step, which then feeds only the decoder's tokens, and so can use a CUDA graph.
    """

    def __init__(self, rank: Rank, model: CrossDecoder, towers: TowerRunner | None) -> None:
        self._rank, self._towers, self._layers = rank, towers, list(model.cross_layers())
        # For each row, at a fixed address: (its encoder's positions, 0, 0), and then its views.
        self._views = upload(np.array([_views_of(())] * (rank.num_rows + 1), np.int32), rank.device)

    def start_rows(self, rows: list[NewRow]) -> None:
        device = self._rank.device
        views = upload(np.array([_views_of(new.media) for new in rows], np.int32), device)
        self._views.index_copy_(0, upload(np.array([new.row for new in rows]), device), views)

    def to_feed(self, spans: list[Span]) -> list[Span]:
        """Stores the keys and values of the spans' encoder positions, and returns what is left."""
        left, parts = list(spans), []
        for index, span in enumerate(spans):
            for part in span.media.slices if span.media else ():
                rows = range(part.first_row, part.first_row + part.count)
                offsets = span.offset + np.arange(part.count)
                sources = slots_of(part.blocks, MEDIA_BLOCK_ROWS, rows)
                parts.append(np.stack((np.full(part.count, span.row), offsets, sources)))
                rest = {"offset": span.offset + part.count, "count": span.count - part.count}
                padding = Span(self._rank.table.idle_row, 0, 1, 1, is_prompt=True)
                left[index] = replace(span, media=None, **rest) if rest["count"] else padding
        if parts:
            columns = np.concatenate(parts, axis=1, dtype=np.int32)
            self._store(*(upload(each, self._rank.device) for each in columns))
        return left

    def add_to(self, step: Step, batch: Batch, spans: list[Span]) -> None:
        views = self._views.index_select(0, batch.token_rows)
        first = views[:, 0, 0].contiguous()
        own = KeyRanges(first, step.positions + 1)
        # The position of a row that has just ended is 0.
        step.positions = (step.positions - first).clamp_(min=0)
        reached = (views[:, 1:, 0] <= step.positions[:, None]).sum(1)
        view = views.gather(1, reached[:, None, None].expand(-1, 1, 3))[:, 0]
        encoded = KeyRanges(view[:, 1].contiguous(), view[:, 2].contiguous())
        step.reach = Reach(own, encoded, reached)

    def _store(self, token_rows: Tensor, offsets: Tensor, sources: Tensor) -> None:
        assert self._towers is not None
        rank, encoded = self._rank, self._towers.rows.index_select(0, sources)
        slots = rank.kernels.prepare_inputs(rank.table.rows, token_rows, offsets, rank.block_size)[
            2
        ]
        ((_, layers, _, (tensor,)),) = rank.plan.layer_sets[TARGET]
        for layer in self._layers:
            layer.store(encoded, slots, rank.cache.tensors[tensor][layers.index(layer.kv_layer)])


def _views_of(items: Sequence[MediaItem]) -> list[tuple[int, int, int]]:
    length, views = (items[0].num_rows, items[0].views) if items else (0, ())
    return [(length, 0, 0), *views, *[_UNUSED_VIEW] * (MAX_VIEWS - len(views))]
