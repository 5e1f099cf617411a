"""Writes Llama-3.1-8B's shape as a GGUF file of random weights, with the types of Q4_K_M.

    python -m benchmarks.random_gguf FILE

It is for measuring speed and memory. Its layers are copies, and its tokens are single bytes.
"""

import argparse
import functools

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.ggml import random_blocks

LAYERS, HIDDEN, INNER, HEADS, KV_HEADS, VOCAB = 32, 4096, 14336, 32, 8, 128256


def matrices() -> dict[str, tuple[str, int, int]]:
    """By name: the type, outputs and inputs."""
    found = {"token_embd": ("Q4_K", VOCAB, HIDDEN), "output": ("Q6_K", VOCAB, HIDDEN)}
    keys, eighth = HIDDEN // HEADS * KV_HEADS, LAYERS // 8
    for layer in range(LAYERS):
        # Two matrices get more bits in the first and last layers, and in every third between.
        is_wider = not eighth <= layer < LAYERS - eighth or (layer - eighth) % 3 == 2
        wider = "Q6_K" if is_wider else "Q4_K"
        own = {"attn_k": ("Q4_K", keys, HIDDEN), "attn_v": (wider, keys, HIDDEN)}
        own |= dict.fromkeys(("attn_q", "attn_output"), ("Q4_K", HIDDEN, HIDDEN))
        own |= dict.fromkeys(("ffn_gate", "ffn_up"), ("Q4_K", INNER, HIDDEN))
        own["ffn_down"] = wider, HIDDEN, INNER
        found |= {f"blk.{layer}.{name}": each for name, each in own.items()}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    writer = gguf.GGUFWriter(parser.parse_args().file, "llama")
    writer.add_block_count(LAYERS)
    writer.add_context_length(8192)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    tokens = sorted(ByteLevel.alphabet())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + [f"<{token}>" for token in range(len(tokens), VOCAB)])
    writer.add_token_merges(["no merge"])
    blocks = functools.cache(functools.partial(random_blocks, deviation=0.02))
    for name, (kind, *shape) in matrices().items():
        stored = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(f"{name}.weight", blocks(kind, *shape), raw_dtype=stored)
    norms = [f"blk.{layer}.{each}_norm" for layer in range(LAYERS) for each in ("attn", "ffn")]
    for name in (*norms, "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(HIDDEN, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
