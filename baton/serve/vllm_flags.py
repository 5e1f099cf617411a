"""vLLM's flags that Baton lacks: those that cannot matter here, and those that it refuses.

Each entry is a reason, and the flags that it holds for, separated by spaces. `*` is a wildcard. A
flag is only ignored if that changes no answer and opens no door.
"""

from fnmatch import fnmatchcase

IGNORED = {
    "Baton always does that": """
        async-scheduling enable-auto-tool-choice enable-prompt-tokens-details
        enable-request-id-headers enable-tokenizer-info-endpoint enable-offline-docs
        enable-server-load-tracking exclude-tools-when-tool-choice-none
        enable-mm-embeds interleave-mm-strings""",
    "Baton chooses its own kernels and CUDA graphs": """
        attention-backend attention-config compilation-config optimization-level kernel-config
        moe-backend linear-backend gdn-prefill-backend all2all-backend *cudagraph* ir-op-priority
        enable-flashinfer-autotune disable-cascade-attn disable-custom-all-reduce performance-mode
        mamba-backend mamba-ssu-algorithm guided-decoding-backend max-seq-len-to-capture
        enable-dbo dbo-* fully-sharded-loras specialize-active-lora""",
    "Baton schedules in its own way": """
        enable-chunked-prefill scheduling-policy stream-interval long-prefill-token-threshold
        max-num-partial-prefills max-long-partial-prefills max-num-scheduled-tokens watermark
        num-scheduler-steps scheduler-reserve-full-isl""",
    "Baton lays out its cache in its own way": """
        swap-space disable-hybrid-kv-cache-manager mamba-cache-mode mamba-block-size
        mamba-cache-dtype mamba-ssm-cache-dtype *mamba-cache-stochastic-rounding
        mamba-cache-philox-rounds prefix-caching-hash-algo kv-offloading-backend max-cpu-loras
        kv-sharing-fast-prefill""",
    "Baton divides work among ranks in its own way": """
        distributed-executor-backend decode-context-parallel-size dcp-* enable-eplb eplb-config
        expert-placement-strategy enable-ep-weight-filter max-parallel-loading-workers""",
    "Baton tells that from the checkpoint": """
        config-format chat-template-content-format safetensors-* use-tqdm-on-load
        model-loader-extra-config allow-deprecated-quantization""",
    "Baton has its own log and metrics": """
        disable-log-requests enable-log-requests disable-log-stats max-log-len uvicorn-log-level
        disable-uvicorn-access-log disable-access-log-for-endpoints enable-log-outputs
        enable-log-deltas log-error-stack aggregate-engine-logging enable-mfu-metrics
        kv-cache-metrics* collect-detailed-traces""",
    "Baton caches and schedules media in its own way": """
        mm-* skip-mm-profiling disable-chunked-mm-input disable-mm-preprocessor-cache""",
    "Baton uses its own parser of the name that you give, and stops if it has none": """
        tool-parser-plugin reasoning-parser-plugin""",
    "each request has its own seed": "seed",
}

REFUSED = {
    "`baton serve` starts one host: give --nnodes and its like to `baton both` on each": """
        nnodes node-rank master-addr master-port headless data-parallel-*""",
    "Baton divides no prompt's tokens among ranks": "prefill-context-parallel-size",
    "Baton moves KV by itself: use --prefill N --decode N": """
        kv-transfer-config kv-events-config ec-transfer-config""",
    "weights stay on the card: use more cards, or --quantization fp8": "cpu-offload-* offload-*",
    "use --gpu-memory-utilization or --num-blocks": "kv-cache-memory-bytes",
    "Baton cannot run vLLM's Python classes, and has its own plug-ins": """
        *-plugin logits-processors worker-cls worker-extension-cls scheduler-cls""",
    "put a proxy in front for that": """
        middleware uds ssl-ca-certs ssl-cert-reqs ssl-ciphers allow-credentials allowed-methods
        allowed-headers""",
    "Baton reads up to 32 frames of a video, each as a picture": "media-io-kwargs video-pruning-*",
    "the client must run its tools": "tool-server",
    "use --revision, or give --tokenizer a folder": "tokenizer-revision code-revision",
    "use --hf-overrides": "hf-config-path rope-scaling rope-theta disable-sliding-window",
    "the checkpoint's modules.json decides the pooling": "pooler-config override-pooler-config",
}


def reason(table: dict[str, str], name: str) -> str | None:
    """The reason that `table` gives for a flag."""
    for text, patterns in table.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return text
    return None


def literal_names() -> list[str]:
    patterns = " ".join([*IGNORED.values(), *REFUSED.values()]).split()
    return [pattern for pattern in patterns if "*" not in pattern]
