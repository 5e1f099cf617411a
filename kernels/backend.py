"""The two sets of kernels. The PyTorch twin of each one states what it does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.kernels import (
    accept,
    activation,
    attention,
    blocks,
    experts,
    inputs,
    linear,
    lora,
    masks,
    norm,
    packed,
    rope,
    sampling,
    ssm,
)
from baton.kernels.attention_plan import AttentionBatch, Scoring
from baton.kernels.experts import Experts
from baton.kernels.lora import Stack
from baton.kernels.packed import Weight
from baton.kernels.quantized import Matrix
from baton.kernels.recurrent_plan import RecurrentBatch
from baton.kernels.rope import HeadNorm
from baton.kernels.rows import Rows, Samples
from baton.kernels.w8a8 import Input, QuantizedInput
from baton.proto.errors import SetupError


@dataclass(frozen=True)
class Kernels:
    prepare_inputs: Callable[[Rows, Tensor, Tensor, int], tuple[Tensor, Tensor, Tensor]]
    pack_weight: Callable[[Matrix], Weight]
    pack_experts: Callable[[Sequence[Matrix]], Weight]
    linear: Callable[[Input, Weight, Tensor | None], Tensor]
    gated_linear: Callable[[Input, Weight], Tensor]
    add_adapters: Callable[[Tensor, Tensor, Stack, Tensor, bool], Tensor]
    add_norm: Callable[[Tensor, Tensor | None, Tensor, Tensor | None, float], tuple[Tensor, Tensor]]
    add_norm_quantize: Callable[
        [Tensor, Tensor | None, Tensor, Tensor | None, float, torch.dtype],
        tuple[QuantizedInput, Tensor],
    ]
    activate: Callable[[Tensor, str, bool], Tensor]
    mix_experts: Callable[[Tensor, Tensor, Experts], Tensor]
    rope_and_store: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, HeadNorm | None], Tensor]
    paged_attention: Callable[[Tensor, Tensor, AttentionBatch, Scoring], Tensor]
    causal_conv: Callable[[Tensor, Tensor, Tensor | None, Tensor, RecurrentBatch], Tensor]
    ssd_scan: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, RecurrentBatch], Tensor]
    mask_logits: Callable[[Tensor, Tensor, Tensor], None]
    sample: Callable[[Tensor, Rows, Samples], Tensor]
    accept: Callable[[Tensor, Rows, Samples], Tensor]
    gather: Callable[[Tensor, Tensor], Tensor]
    scatter: Callable[[Tensor, Tensor, Tensor], None]
    copy_slots: Callable[[Tensor, Tensor, Tensor, Tensor], None]


def torch_kernels() -> Kernels:
    return Kernels(
        prepare_inputs=inputs.prepare_inputs,
        pack_weight=linear.pack_weight,
        pack_experts=experts.pack_experts,
        linear=linear.linear,
        gated_linear=linear.gated_linear,
        add_adapters=lora.add_adapters,
        add_norm=norm.add_norm,
        add_norm_quantize=norm.add_norm_quantize,
        activate=activation.activate,
        mix_experts=experts.mix_experts,
        rope_and_store=rope.rope_and_store,
        paged_attention=attention.paged_attention,
        causal_conv=ssm.causal_conv,
        ssd_scan=ssm.ssd_scan,
        mask_logits=masks.mask_logits,
        sample=sampling.sample,
        accept=accept.accept,
        gather=blocks.gather,
        scatter=blocks.scatter,
        copy_slots=blocks.copy_slots,
    )


def triton_kernels() -> Kernels:
    try:
        import triton  # noqa: F401
    except ImportError as error:
        raise SetupError("a GPU needs Triton: `pip install triton`, or use --device cpu") from error
    from baton.kernels import (
        accept_triton,
        activation_triton,
        attention_cudnn,
        blocks_triton,
        experts_triton,
        inputs_triton,
        linear_triton,
        lora_triton,
        masks_triton,
        norm_triton,
        rope_triton,
        sampling_triton,
    )

    return Kernels(
        prepare_inputs=inputs_triton.prepare_inputs,
        pack_weight=packed.pack_weight,
        pack_experts=packed.pack_experts,
        linear=linear_triton.linear,
        gated_linear=linear_triton.gated_linear,
        add_adapters=lora_triton.add_adapters,
        add_norm=norm_triton.add_norm,
        add_norm_quantize=norm_triton.add_norm_quantize,
        activate=activation_triton.activate,
        mix_experts=experts_triton.mix_experts,
        rope_and_store=rope_triton.rope_and_store,
        paged_attention=attention_cudnn.paged_attention,
        causal_conv=ssm.causal_conv,
        ssd_scan=ssm.ssd_scan,
        mask_logits=masks_triton.mask_logits,
        sample=sampling_triton.sample,
        accept=accept_triton.accept,
        gather=blocks_triton.gather,
        scatter=blocks_triton.scatter,
        copy_slots=blocks_triton.copy_slots,
    )


def kernels_for(device: torch.device) -> Kernels:
    return triton_kernels() if device.type == "cuda" else torch_kernels()
