"""The sets of kernels: for GPUs and for CPUs. The PyTorch twin of each one states what it does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from baton.kernels.attention import paged, ranged, rope
from baton.kernels.attention.packed import Bounds, packed_attention
from baton.kernels.attention.plan import AttentionBatch, Scoring, Spans, Tiling, Work, plan_work
from baton.kernels.attention.ranged import KeyRanges
from baton.kernels.attention.rope import HeadNorm, Temperature
from baton.kernels.attention.shared_prefix import plan_shared_work
from baton.kernels.elementwise import activation, norm, section_norm
from baton.kernels.experts import moe, routing
from baton.kernels.experts.moe import Experts
from baton.kernels.experts.routing import Choices, Router
from baton.kernels.invariant.by_token import by_token
from baton.kernels.latent import attention as latent
from baton.kernels.latent import indexer, store
from baton.kernels.latent.attention import LatentWeights
from baton.kernels.latent.plan import LatentBatch
from baton.kernels.linear import lora, matmul, packed
from baton.kernels.linear.lora import Stack
from baton.kernels.linear.packed import ExpertsWeight, Weight
from baton.kernels.linear.panels import Table, to_panels
from baton.kernels.linear.quantized import Matrix, dense
from baton.kernels.linear.w8a8 import Input, QuantizedInput
from baton.kernels.recurrent import conv, delta, snapshot, spans, ssm
from baton.kernels.recurrent.delta import DeltaMemory, DeltaWeights
from baton.kernels.recurrent.plan import RecurrentBatch
from baton.kernels.recurrent.ssm import SsmInputs, SsmWeights
from baton.kernels.sampling import accept, masks, sample, scores
from baton.kernels.state import blocks, inputs
from baton.kernels.state.rows import Rows, Samples
from baton.proto.errors import SetupError


@dataclass(frozen=True)
class Kernels:
    prepare_inputs: Callable[[Rows, Tensor, Tensor, int], tuple[Tensor, Tensor, Tensor]]
    pack_weight: Callable[[Matrix], Weight]
    pack_experts: Callable[[Sequence[Matrix]], ExpertsWeight]
    pack_table: Callable[[Matrix], Table]
    look_up: Callable[[Tensor, Table], Tensor]
    linear: Callable[[Input, Weight, Tensor | None], Tensor]
    gated_linear: Callable[[Input, Weight], Tensor]
    float32_linear: Callable[[Tensor, Tensor], Tensor]
    add_adapters: Callable[[Tensor, Tensor, Stack, Tensor, bool], Tensor]
    add_norm: Callable[[Tensor, Tensor | None, Tensor, Tensor | None, float], tuple[Tensor, Tensor]]
    add_norm_quantize: Callable[
        [Tensor, Tensor | None, Tensor, Tensor | None, float, torch.dtype],
        tuple[QuantizedInput, Tensor],
    ]
    section_norm: Callable[[Tensor, Sequence[int], Tensor, float], Tensor]
    activate: Callable[[Tensor, str, bool], Tensor]
    add_gated: Callable[[Tensor, Tensor, Tensor], Tensor]
    choose_experts: Callable[[Tensor, Router], Choices]
    mix_experts: Callable[[Tensor, Tensor | Choices, Experts, Tensor | None], Tensor]
    rope_and_store: Callable[
        [Tensor, Tensor | None, Tensor, Tensor, Tensor, HeadNorm | None, Temperature | None], Tensor
    ]
    plan_attention: Callable[[Spans, Tiling], Work]
    paged_attention: Callable[[Tensor, Tensor, AttentionBatch, Scoring], Tensor]
    packed_attention: Callable[[Tensor, Tensor, Tensor, Bounds, float, int, Tensor | None], Tensor]
    ranged_attention: Callable[
        [Tensor, Tensor, AttentionBatch, KeyRanges, float, Tensor | None], Tensor
    ]
    store_latents: Callable[[Tensor, float | None, Tensor, Tensor, Tensor, Tensor], None]
    latent_attention: Callable[[Tensor, Tensor, LatentWeights, LatentBatch], Tensor]
    select_keys: Callable[[Tensor, Tensor, Tensor, Tensor, LatentBatch], Tensor]
    locate_spans: Callable[[Tensor, Rows, Tensor, Tensor, int], Tensor]
    causal_conv: Callable[
        [Tensor, Tensor, Tensor | None, Sequence[Tensor], Tensor, RecurrentBatch], Tensor
    ]
    selective_scan: Callable[[SsmInputs, SsmWeights, Tensor, Tensor, RecurrentBatch], Tensor]
    gated_delta: Callable[[Tensor, Tensor, DeltaWeights, DeltaMemory, RecurrentBatch], Tensor]
    save_snapshots: Callable[[Tensor, Tensor], None]
    mask_logits: Callable[[Tensor, Tensor, Tensor], None]
    sample: Callable[[Tensor, Rows, Samples], Tensor]
    processed_logits: Callable[[Tensor, Rows, Samples], Tensor]
    log_softmax: Callable[[Tensor], Tensor]
    top_tokens: Callable[[Tensor, int], tuple[Tensor, Tensor]]
    accept: Callable[[Tensor, Rows, Samples], Tensor]
    gather: Callable[[Tensor, Tensor], Tensor]
    scatter: Callable[[Tensor, Tensor, Tensor], None]
    copy_slots: Callable[[Tensor, Tensor, Tensor, Tensor], None]


def torch_kernels() -> Kernels:
    return Kernels(
        prepare_inputs=inputs.prepare_inputs,
        pack_weight=matmul.pack_weight,
        pack_experts=moe.pack_experts,
        pack_table=dense,
        look_up=matmul.look_up,
        linear=matmul.linear,
        gated_linear=matmul.gated_linear,
        float32_linear=matmul.float32_linear,
        add_adapters=lora.add_adapters,
        add_norm=norm.add_norm,
        add_norm_quantize=norm.add_norm_quantize,
        section_norm=section_norm.section_norm,
        activate=activation.activate,
        add_gated=activation.add_gated,
        choose_experts=routing.choose_experts,
        mix_experts=moe.mix_experts,
        rope_and_store=rope.rope_and_store,
        plan_attention=plan_work,
        paged_attention=paged.paged_attention,
        ranged_attention=ranged.ranged_attention,
        packed_attention=packed_attention,
        store_latents=store.store_latents,
        latent_attention=latent.latent_attention,
        select_keys=indexer.select_keys,
        causal_conv=conv.causal_conv,
        selective_scan=ssm.selective_scan,
        gated_delta=delta.gated_delta,
        locate_spans=spans.locate_spans,
        save_snapshots=snapshot.save_snapshots,
        mask_logits=masks.mask_logits,
        sample=sample.sample,
        processed_logits=sample.processed_logits,
        log_softmax=scores.log_softmax,
        top_tokens=scores.top_tokens,
        accept=accept.accept,
        gather=blocks.gather,
        scatter=blocks.scatter,
        copy_slots=blocks.copy_slots,
    )


def cpu_kernels() -> Kernels:
    """A CPU's kernels: compiled ones where it spends its time, and the PyTorch twins elsewhere."""
    from baton.kernels.cpu import attention, compiler, elementwise, products, rows, sampling

    if not compiler.is_supported():
        return torch_kernels()
    return replace(
        torch_kernels(),
        prepare_inputs=rows.prepare_inputs,
        pack_weight=products.pack_weight,
        pack_experts=products.pack_experts,
        pack_table=to_panels,
        look_up=products.look_up,
        linear=products.linear,
        gated_linear=products.gated_linear,
        add_norm=elementwise.add_norm,
        activate=elementwise.activate,
        mix_experts=partial(moe.mix_experts, product=products.linear),
        rope_and_store=elementwise.rope_and_store,
        plan_attention=attention.no_tiles,
        paged_attention=attention.paged_attention,
        sample=sampling.sample,
        accept=rows.accept,
    )


def with_8_bit_activations(kernels: Kernels) -> Kernels:
    """A CPU's kernels, whose products in integers keep one byte of an activation."""
    from baton.kernels.cpu import products

    if kernels.linear is not products.linear:
        return kernels
    gated = partial(products.gated_linear, digits=1)
    return replace(kernels, linear=partial(products.linear, digits=1), gated_linear=gated)


def triton_kernels() -> Kernels:
    try:
        import triton  # noqa: F401
    except ImportError as error:
        raise SetupError("a GPU needs Triton: `pip install triton`, or use --device cpu") from error
    from baton.kernels.attention import cudnn, packed_triton, ranged_triton, rope_triton
    from baton.kernels.elementwise import activation_triton, norm_triton, section_norm_triton
    from baton.kernels.experts import moe_triton, routing_triton
    from baton.kernels.latent import attention_triton, indexer_triton, store_triton
    from baton.kernels.linear import lora_triton, matmul_triton
    from baton.kernels.recurrent import (
        conv_triton,
        delta_triton,
        snapshot_triton,
        spans_triton,
        ssm_triton,
    )
    from baton.kernels.sampling import accept_triton, masks_triton, processed_triton, sample_triton
    from baton.kernels.state import blocks_triton, inputs_triton

    return Kernels(
        prepare_inputs=inputs_triton.prepare_inputs,
        pack_weight=packed.pack_weight,
        pack_experts=packed.pack_experts,
        pack_table=dense,
        look_up=matmul.look_up,
        linear=matmul_triton.linear,
        gated_linear=matmul_triton.gated_linear,
        float32_linear=matmul.float32_linear,
        add_adapters=lora_triton.add_adapters,
        add_norm=norm_triton.add_norm,
        add_norm_quantize=norm_triton.add_norm_quantize,
        section_norm=section_norm_triton.section_norm,
        activate=activation_triton.activate,
        add_gated=activation.add_gated,
        choose_experts=routing_triton.choose_experts,
        mix_experts=moe_triton.mix_experts,
        rope_and_store=rope_triton.rope_and_store,
        plan_attention=plan_shared_work,
        paged_attention=cudnn.paged_attention,
        ranged_attention=ranged_triton.ranged_attention,
        packed_attention=packed_triton.packed_attention,
        store_latents=store_triton.store_latents,
        latent_attention=attention_triton.latent_attention,
        select_keys=indexer_triton.select_keys,
        causal_conv=conv_triton.causal_conv,
        selective_scan=ssm_triton.selective_scan,
        gated_delta=delta_triton.gated_delta,
        locate_spans=spans_triton.locate_spans,
        save_snapshots=snapshot_triton.save_snapshots,
        mask_logits=masks_triton.mask_logits,
        sample=sample_triton.sample,
        processed_logits=processed_triton.processed_logits,
        log_softmax=scores.log_softmax,
        top_tokens=scores.top_tokens,
        accept=accept_triton.accept,
        gather=blocks_triton.gather,
        scatter=blocks_triton.scatter,
        copy_slots=blocks_triton.copy_slots,
    )


def deterministic_kernels(device: torch.device) -> Kernels:
    """The device's kernels, with batch-invariant ones wherever a token's result could vary.

    That holds only for what `engine.execution.determinism` accepts.
    """
    usual = replace(kernels_for(device), top_tokens=scores.top_tokens_by_id)
    if device.type == "cuda":
        from baton.kernels.invariant import attention_triton, matmul_triton, scores_triton

        return replace(
            usual,
            linear=matmul_triton.linear,
            gated_linear=matmul_triton.gated_linear,
            float32_linear=matmul_triton.float32_linear,
            plan_attention=plan_work,
            paged_attention=attention_triton.paged_attention,
            log_softmax=scores_triton.log_softmax,
        )
    if usual.linear is matmul.linear:  # the compiled products and attention have a fixed order
        raise SetupError("--deterministic does not cover this kind of processor")
    return replace(
        usual,
        float32_linear=by_token(usual.float32_linear, 0),
        add_norm=by_token(usual.add_norm, 0, 1),
        activate=by_token(usual.activate, 0),
        add_gated=by_token(usual.add_gated, 0, 1, 2),
        choose_experts=by_token(usual.choose_experts, 0),
        mix_experts=by_token(usual.mix_experts, 0, 1),
        rope_and_store=by_token(usual.rope_and_store, 0, 2, 3),
    )


def kernels_for(device: torch.device) -> Kernels:
    return triton_kernels() if device.type == "cuda" else cpu_kernels()
