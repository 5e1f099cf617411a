"""Ranks that share one card, with KV written straight into the other side's pool."""

import pytest
import torch

from tests.engine.support import random_prompt
from tests.services.worker.support import complete, growth, pair
from tests.support.oracle import greedy_tokens, reference_logits

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(2, 1), (1, 2)])
def test_logits_are_right_between_unequal_degrees(deep_model, prefill_tp, decode_tp):
    flags = ("--device", "cuda", "--dtype", "float32", "--num-blocks", 64, "--max-num-seqs", 4)
    flags += ("--kv-connector", "cuda-ipc", "--max-num-batched-tokens", 64)
    degrees = [("--tensor-parallel-size", size) for size in (prefill_tp, decode_tp)]
    prompt = random_prompt(150, 0)
    with pair(deep_model, *degrees, flags) as cluster, growth(cluster, cluster.decode) as grown:
        choice = complete(cluster, prompt, 24, logprobs=0)["choices"][0]
    tokens = choice["token_ids"]
    assert tokens == greedy_tokens(deep_model, prompt, 24)
    exact = reference_logits(deep_model, prompt + tokens).log_softmax(-1)[149:-1][range(24), tokens]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(exact.tolist(), abs=1e-3)
    assert grown["prefill_tokens"] == 0
