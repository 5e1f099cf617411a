"""Tiny random checkpoints, saved by transformers, that need no download."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS, VOCAB_SIZE, CONTEXT = 256, 257, 258, 512
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m['role'] }}] {{ m['content'] }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)


def save_byte_tokenizer(folder):
    """One token a byte, so every emoji is split. Both it and its template add a BOS."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def save_tiny_llama(folder, *, seed=0, max_shard_size="1GB", **overrides):
    config = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        # With the usual 0.02 the output would hardly depend on the input.
        "initializer_range": 0.15,
    }
    torch.manual_seed(seed)
    model = LlamaForCausalLM(LlamaConfig(**config | overrides))
    for name, parameter in model.named_parameters():
        if name.endswith(("norm.weight", "bias")):  # these start as all ones or all zeros
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    save_byte_tokenizer(folder)
    return folder
