"""Tiny random encoders, and what transformers makes of them."""

import functools

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, PreTrainedTokenizerFast

from tests.models.support import save_random

CONTEXT, CLS, SEP = 200, 256, 257
_SIZES = {"vocab_size": 258, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3}
_BERT = _SIZES | {"intermediate_size": 80, "max_position_embeddings": CONTEXT}
_ROBERTA = _BERT | {"max_position_embeddings": CONTEXT + 2}
_MODERN = {"local_attention": 16, "global_attn_every_n_layers": 2, "num_hidden_layers": 3}
_MODERN |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id"), 0)
_MODERN |= {"sep_token_id": 0}
_BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
CASES = {
    "bert": _BERT,
    "distilbert": _SIZES | {"hidden_dim": 80, "max_position_embeddings": CONTEXT},
    "modernbert": _BERT | _MODERN | {"classifier_pooling": "mean"},
    "modernbert with biases": _BERT | _MODERN | _BIASES,
    "mpnet": _ROBERTA,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA | {"type_vocab_size": 1},
}


def save_encoder(folder, case="bert", head="", **overrides):
    """`head` is the end of a class's name, such as "ForSequenceClassification"."""
    config = AutoConfig.for_model(case.split()[0], **CASES[case] | overrides)
    save_random(folder, config, getattr(transformers, f"AutoModel{head}"))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["[CLS]", "[SEP]"])
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    names = ["input_ids", "token_type_ids", "attention_mask"]
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_input_names=names).save_pretrained(
        folder
    )
    return folder


@functools.cache
def _reference(folder, head):
    return getattr(transformers, f"AutoModel{head}").from_pretrained(folder, dtype=torch.float32)


@torch.inference_mode()
def reference(folder, ids, head="", types=None):
    """One input's final states, or with a `head` its logits."""
    extra = {} if types is None else {"token_type_ids": torch.tensor([types])}
    output = _reference(str(folder), head)(torch.tensor([ids]), **extra)
    return (output.logits if head else output.last_hidden_state)[0]
