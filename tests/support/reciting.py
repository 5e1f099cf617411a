"""A tiny checkpoint that recites given replies, to test a real server on any model's format.

It is a GPT-2 whose layer is all zeros, so the position alone decides the next token. Each reply has
its own start: after a prompt of exactly that many tokens, the model writes the reply and then EOS.
After a prompt that ends outside every reply, it writes EOS at once.

    scripts = save_reciter(folder, template, {"hi": "<think>Hm.</think>Hi!"}, special=["<think>"])
    with reciting_cluster(folder) as cluster:
        post(cluster, CHAT, **padded_chat(cluster, scripts["hi"], messages=HELLO))
"""

import contextlib
from typing import NamedTuple

from tests.support.checkpoints import SMOL_135M
from tests.support.cluster import Cluster

_WIDTH = 64


class Script(NamedTuple):
    start: int
    tokens: list[int]  # without the closing EOS


def padding(start, prompt_tokens):
    """Text that, after a user's last word, makes a prompt of `prompt_tokens` reach `start`."""
    assert prompt_tokens <= start, f"{prompt_tokens} tokens, but the reply starts at {start}"
    return " the" * (start - prompt_tokens)


def padded_chat(cluster, script, **body):
    """The body of a greedy chat request, with its last message padded to reach `script`."""
    count = cluster.http.post("/tokenize", json=body).raise_for_status().json()["count"]
    *earlier, last = body["messages"]
    last = last | {"content": last["content"] + padding(script.start, count)}
    return {"temperature": 0} | body | {"messages": [*earlier, last]}


@contextlib.contextmanager
def reciting_cluster(folder, *gateway_flags):
    with Cluster(folder, gateway_flags, local_prefill=True) as cluster:
        cluster.add_worker("both")
        cluster.wait_ready()
        yield cluster


def save_reciter(
    folder,
    template,
    replies,
    *,
    special=(),
    plain=(),
    bos=None,
    eos=None,
    stops=(),
    first=1280,
    context=4096,
):
    """Saves the checkpoint, and returns a `Script` for each key of `replies`.

    `special` and `plain` become single tokens, of which decoding skips the first kind by default.
    `bos` and `eos` replace the tokenizer's. `stops`, if given, are the model's `eos_token_id`.
    """
    import torch
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    from baton.models.loading.hub import fetch_checkpoint

    words = AutoTokenizer.from_pretrained(fetch_checkpoint(SMOL_135M, weights=False).folder)
    words.add_special_tokens({k: v for k, v in (("bos_token", bos), ("eos_token", eos)) if v})
    words.add_tokens([*special, *stops], special_tokens=True)
    words.add_tokens(list(plain))
    words.chat_template, words.model_max_length = template, context

    following = [words.eos_token_id] * context
    scripts, start = {}, first
    for name, reply in replies.items():
        tokens = words.encode(reply, add_special_tokens=False)
        assert start + len(tokens) < context, f"the reply {name!r} does not fit in the context"
        following[start - 1 : start - 1 + len(tokens)] = tokens
        scripts[name] = Script(start, tokens)
        start += len(tokens) + 1

    config = GPT2Config(
        vocab_size=len(words),
        n_positions=context,
        n_embd=_WIDTH,
        n_layer=1,
        n_head=2,
        bos_token_id=words.bos_token_id,
        eos_token_id=words.convert_tokens_to_ids(list(stops)) or words.eos_token_id,
    )
    model = GPT2LMHeadModel(config).requires_grad_(False)
    for weight in model.transformer.h.parameters():
        weight.zero_()
    # Random directions are nearly orthogonal. A position holds the next token's, so large that it
    # drowns the current token's, and the tied output head reads it back.
    codes = torch.randn(len(words), _WIDTH, generator=torch.Generator().manual_seed(0))
    codes = torch.nn.functional.layer_norm(codes, [_WIDTH])
    model.transformer.wte.weight.copy_(codes)
    model.transformer.wpe.weight.copy_(100 * codes[following])
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return scripts
