"""The `Model` that runs the code of transformers, with Baton's attention, linears and experts."""

import logging
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baton.kernels.attention.plan import Scoring
from baton.models.fallback.check import check_model
from baton.models.fallback.skeleton import ATTENTION, Skeleton
from baton.models.fallback.spec import FallbackSpec, refusal
from baton.models.fallback.weights import load_weights
from baton.models.layers.loader import Loader
from baton.models.model import Model
from baton.models.step import Step

_log = logging.getLogger(__name__)


class FallbackModel(Model):
    spec: FallbackSpec
    generates = True

    def __init__(self, load: Loader, spec: FallbackSpec, context: int) -> None:
        self.spec, self._kernels, self._shard = spec, load.kernels, load.shard
        if load.shard.stages > 1:
            raise refusal(spec.whole_config, "--pipeline-parallel-size must be 1")
        plan = check_model(spec, context, load.shard.size)
        self.state_specs = self._kv = plan.attention
        self._heads = [load.shard.heads(kv.num_heads, kv.num_kv_heads) for kv in self._kv]
        # A window that holds the whole context hides nothing, and attention is faster with none.
        self._windows = [kv.window if kv.window < context else 0 for kv in self._kv]

        device, self._dtype = load.weights.device, load.weights.dtype
        self._skeleton = Skeleton(spec, self._dtype, context)
        _log.info(
            "%s runs through the %s of %s, which is slower than a family of Baton's own",
            spec.whole_config.model_type,
            type(self._skeleton.root).__name__,
            "the checkpoint" if spec.code_digest else "transformers",
        )
        self._skeleton.use_attention(ATTENTION)
        load_weights(self._skeleton.root, load, plan, spec.hidden_size)
        if device.type == "cuda" and self._waits_for_device(device):
            _log.warning("the model's code waits for the GPU, so it runs without CUDA graphs")
            self.supports_graphs = False

    def embed(self, token_ids: Tensor) -> Tensor:
        return F.embedding(token_ids, self._skeleton.root.get_input_embeddings().weight)

    def forward(self, step: Step) -> tuple[Tensor, list[Tensor]]:
        if step.taps:
            raise refusal(self.spec.whole_config, "it cannot feed an EAGLE-3 head")
        inputs = step.token_ids if step.input_embeddings is None else step.input_embeddings
        attend = partial(self._attend, step, iter(range(len(self._kv))))
        states = self._skeleton.states(inputs, step.positions, attend).to(self._dtype)
        return states if step.keep is None else states.index_select(0, step.keep), []

    def unembed(self, states: Tensor) -> Tensor:
        return self._skeleton.logits(states).to(self._dtype).contiguous()

    def _attend(
        self,
        step: Step,
        layers: Iterator[int],
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: None,
        options: dict[str, Any],
    ) -> Tensor:
        layer, (_, heads, tokens, dim), value_dim = next(layers), q.shape, v.shape[3]
        own, (cache, slots, batch) = self._heads[layer], step.kv(layer)
        # Where the projections are not split by heads, a rank still caches and attends to its own.
        has_all_heads = heads > len(own.query)
        if has_all_heads:
            q = q[:, own.query.start : own.query.stop]
            k, v = (each[:, own.kv.start : own.kv.stop] for each in (k, v))
        if value_dim < dim:
            v = F.pad(v, (0, dim - value_dim))
        qkv = torch.cat([each[0].transpose(0, 1).to(self._dtype) for each in (q, k, v)], dim=1)
        qkv = qkv.reshape(tokens, -1).contiguous()
        # The model has rotated its queries and keys already.
        queries = self._kernels.rope_and_store(qkv, None, step.positions, slots, cache, None, None)
        if step.on_stored:
            step.on_stored(layer)
        softcap, window = options.get("softcap") or 0, self._windows[layer]
        scoring = Scoring(options.get("scaling"), softcap, window=window)
        out = self._kernels.paged_attention(queries, cache, batch, scoring)
        out = out.view(1, tokens, -1, dim)[..., :value_dim].contiguous()
        if has_all_heads:
            out = self._shard.all_reduce(
                F.pad(out, (0, 0, own.query.start, heads - own.query.stop))
            )
        return out

    def _waits_for_device(self, device: torch.device) -> bool:
        """True if the model's code reads from the GPU or copies to it, which no graph can hold."""

        def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
            return q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3], dtype=self._dtype)

        def run() -> None:
            self.unembed(self._skeleton.states(zeros, zeros, attend).to(self._dtype))

        zeros, mode = (
            torch.zeros(2, dtype=torch.int32, device=device),
            torch.cuda.get_sync_debug_mode(),
        )
        run()  # compiling and loading kernels waits too, but only once
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                run()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        return any("called a synchronizing" in str(each.message) for each in caught)
