"""A prefix that has left one worker's pool for its host memory is still fetched by another."""

import pytest

from tests.engine.support import DEVICES, random_prompt, request
from tests.support.oracle import greedy_tokens
from tests.worker.support import address_of, growth, pair, run_job


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_prefix_is_lent_from_host_memory(deep_model, device):
    flags = ("--device", device, "--dtype", "float32", "--num-blocks", 8, "--max-num-seqs", 4)
    first = random_prompt(70, 0)
    second = first + random_prompt(20, 1)
    with pair(deep_model, decode=("--host-cache-gb", 0.01), both_get=flags) as cluster:
        for prompt in (first, random_prompt(126, 2)):  # the second one takes the whole pool
            assert run_job(cluster.decode, request(prompt, 2))[0].error is None
        with growth(cluster, cluster.prefill) as grown:
            lender = {"prefix_from": address_of(cluster.decode)}
            _, tokens = run_job(cluster.prefill, request(second, 8) | lender)
    assert tokens == greedy_tokens(deep_model, second, 8)
    assert (grown["borrowed_tokens"], grown["prefill_tokens"]) == (64, len(second) - 64)
