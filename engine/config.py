"""The engine's settings. Each field is a flag, and its annotation holds the help text."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from baton.proto.errors import SetupError
from baton.proto.hashing import HASH_TOKENS

MAX_DRAFT_TOKENS = 15


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    device: Annotated[str, "auto, cpu, cuda or cuda:N. auto takes a GPU if there is one."] = "auto"
    gpus: Annotated[
        str | None, "The card of each rank, such as 2,3. Default: from that of --device on."
    ] = None
    dtype: Annotated[
        Literal["auto", "float32", "float16", "bfloat16"],
        "Of weights and KV. auto is float32 on a CPU, else the checkpoint's 16-bit type.",
    ] = "auto"
    load_format: Annotated[
        Literal["auto", "dummy"], "dummy makes random weights, for measuring speed."
    ] = "auto"
    model_impl: Annotated[
        Literal["auto", "baton", "transformers"],
        "Whose code runs the model. auto prefers Baton's.",
    ] = "auto"
    trust_remote_code: Annotated[bool, "Run the Python files that come with a checkpoint."] = False
    quantization: Annotated[
        Literal["fp8", "bitsandbytes"] | None,
        "Quantise the weights as they load. bitsandbytes is its 4-bit NF4.",
    ] = None
    activation_quantization: Annotated[
        Literal["auto", "on", "off"],
        "Whether FP8 and INT8 weights get 8-bit activations where their scheme asks for them. auto"
        " does that on Hopper. On a CPU, on is slow for those, but on x86-64 it speeds up"
        " 4-bit integer weights, by giving them 8-bit activations too.",
    ] = "auto"
    max_model_len: Annotated[
        int | None, "Most tokens of a prompt and its output. Default: the model's, up to 1048576."
    ] = None
    block_size: Annotated[int, "Tokens in a KV block: 16, 32, 64, 128 or 256."] = 16
    num_blocks: Annotated[int | None, "Blocks in the KV pool. Default: from free memory."] = None
    gpu_memory_utilization: Annotated[float, "The share of the card's memory to use."] = 0.92
    max_num_seqs: Annotated[
        int | None, "Most sequences that run at once. Default: 256 on a GPU, 32 on a CPU."
    ] = None
    max_num_batched_tokens: Annotated[
        int | None, "Most tokens in one step. Default: 8192 on a GPU, 512 on a CPU."
    ] = None
    tensor_parallel_size: Annotated[int, "Ranks that divide each layer."] = 1
    pipeline_parallel_size: Annotated[int, "Stages that share the layers."] = 1
    data_parallel_size: Annotated[
        int, "Replicas of those ranks, each with its own requests and KV pool."
    ] = 1
    enable_expert_parallel: Annotated[
        bool, "Give each rank whole experts, not slices. Replicas then share one set."
    ] = False
    enable_torch_symm_mem: Annotated[
        bool, "Add up small steps through symmetric memory, where that proves right and faster."
    ] = False
    deterministic: Annotated[
        bool, "Give a request the same tokens and log-probabilities in any batch, bit for bit."
    ] = False
    enforce_eager: Annotated[bool, "Use no CUDA graphs."] = False
    enable_sleep_mode: Annotated[
        bool, "Let /sleep free the weights and the KV pool. KV then travels only over zmq."
    ] = False
    enable_prefix_caching: Annotated[bool, "Reuse the KV of prefixes seen before."] = True
    host_cache_gb: Annotated[float, "Host memory for the blocks that the pool evicts."] = 0
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"], "auto is --dtype. fp8 is smaller and less exact."
    ] = "auto"
    enable_lora: Annotated[bool, "Serve LoRA adapters."] = False
    enable_expert_lora: Annotated[
        bool, "Let adapters change routed experts too. Their slots take much more memory."
    ] = False
    max_loras: Annotated[int, "Most adapters in one batch."] = 8
    max_lora_rank: Annotated[int, "The largest rank of an adapter."] = 16
    enable_return_routed_experts: Annotated[
        bool, "Keep the experts that each token was routed to, and put them in answers."
    ] = False
    language_model_only: Annotated[bool, "Load no tower, and take only text."] = False
    lazy_tower: Annotated[
        bool, "Load the tower only once it must run here, as decode workers always do."
    ] = False
    mm_cache_tokens: Annotated[int, "Tokens of media whose tower outputs a worker keeps."] = 32768
    threads: Annotated[int | None, "CPU threads for the model. Default: one a core."] = None
    speculate: Annotated[
        Literal["off", "auto", "ngram", "mtp", "draft", "eagle", "mlp"],
        "What drafts tokens. auto takes --draft-model, the checkpoint's MTP head or ngram, and"
        " drafts only where that pays.",
    ] = "auto"
    draft_model: Annotated[
        str | None, "Hub id or folder of a draft model, an EAGLE head or an MLP speculator."
    ] = None
    draft_tokens: Annotated[
        int | None, f"Most tokens drafted for a request in one step, up to {MAX_DRAFT_TOKENS}."
    ] = None
    decode_steps: Annotated[
        int | None, "Most decode steps for one scheduling pass. Default: adapts."
    ] = None

    @property
    def drafts_with_weights(self) -> bool:
        return bool(self.draft_model) and self.speculate != "off"

    @property
    def drafts_with_own_head(self) -> bool:
        """True if the checkpoint's MTP head is to be loaded, where it has one."""
        return self.speculate in ("auto", "mtp") and not self.draft_model

    @property
    def weights_form(self) -> str:
        """The flags that decide what a single rank makes of a checkpoint's matrices."""
        # The scales of fp8 KV are folded into them.
        quantization = f"{self.quantization} {self.activation_quantization}"
        loading = f"{self.load_format} {self.model_impl}"
        return f"{self.dtype} {loading} {quantization} {self.kv_cache_dtype}"

    @property
    def ranks(self) -> int:
        """Number of ranks in one replica."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def world_size(self) -> int:
        """Number of ranks in all replicas."""
        return self.ranks * self.data_parallel_size

    @property
    def shares_experts(self) -> bool:
        """True if the replicas divide the model's experts, if it has any, among all their ranks."""
        return self.enable_expert_parallel and self.data_parallel_size > 1

    @property
    def cards(self) -> list[int]:
        """The cards that --gpus names, by rank."""
        return [int(card) for card in self.gpus.split(",")] if self.gpus else []

    def __post_init__(self) -> None:
        if self.gpus is not None:
            if not re.fullmatch(r" *[0-9]{1,4}( *, *[0-9]{1,4})* *", self.gpus):
                raise SetupError(f"--gpus takes card numbers such as 2,3, not {self.gpus!r}")
            if len(self.cards) != (ranks := self.world_size):
                raise SetupError(f"--gpus must name one card for each of the {ranks} ranks")
            if self.device not in ("auto", "cuda"):
                raise SetupError(f"--gpus and --device {self.device} exclude each other")
        counts = ("max_model_len", "num_blocks", "max_num_seqs", "max_num_batched_tokens")
        sizes = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
        limits = ("max_loras", "max_lora_rank", "mm_cache_tokens")
        for name in (*counts, *sizes, *limits, "threads", "draft_tokens", "decode_steps"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise SetupError(f"--{name.replace('_', '-')} must be at least 1, not {value}")
        if self.block_size not in [HASH_TOKENS << shift for shift in range(5)]:
            raise SetupError(f"--block-size must be 16, 32, 64, 128 or 256, not {self.block_size}")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise SetupError("--gpu-memory-utilization must be above 0 and at most 1")
        if not 0 <= self.host_cache_gb < 1e6:
            raise SetupError(f"--host-cache-gb must be 0 or more, not {self.host_cache_gb}")
        if self.deterministic and self.enable_torch_symm_mem:
            raise SetupError("--deterministic does not cover --enable-torch-symm-mem")
        if self.host_cache_gb and not self.enable_prefix_caching:
            raise SetupError("--host-cache-gb needs prefix caching")
        if (self.draft_tokens or 0) > MAX_DRAFT_TOKENS:
            raise SetupError(f"--draft-tokens must be at most {MAX_DRAFT_TOKENS}")
        if self.speculate in ("draft", "eagle", "mlp") and self.draft_model is None:
            raise SetupError(f"--speculate {self.speculate} needs --draft-model")
        if self.shares_experts and (self.pipeline_parallel_size > 1 or self.enable_expert_lora):
            flag = "enable-expert-lora" if self.enable_expert_lora else "pipeline-parallel-size"
            raise SetupError(
                f"--{flag} does not work with --data-parallel-size and --enable-expert-parallel "
                "together"
            )
        if self.pipeline_parallel_size > 1 and self.drafts_with_weights:
            raise SetupError("--draft-model does not work with --pipeline-parallel-size")
        if self.pipeline_parallel_size > 1 and (self.decode_steps or 1) > 1:
            raise SetupError("--decode-steps above 1 does not work with --pipeline-parallel-size")
        if self.pipeline_parallel_size > 1 and self.speculate == "mtp":
            raise SetupError("--speculate mtp does not work with --pipeline-parallel-size")
        if self.speculate in ("ngram", "mtp") and self.draft_model is not None:
            raise SetupError(f"--speculate {self.speculate} uses no --draft-model; leave one out")
