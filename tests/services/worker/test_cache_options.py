"""The host tier and KV in fp8, between workers."""

import pytest

from tests.engine.support import DEVICES, random_prompt, request
from tests.services.worker.support import growth, pair, run_job, tokens_of
from tests.services.worker.transfer.test_handover import TOKEN_BYTES
from tests.support.oracle import greedy_tokens

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("device", DEVICES)
def test_the_router_has_a_prefix_lent_from_host_memory(deep_model, device):
    flags = ("--device", device, "--dtype", "float32", "--num-blocks", 8, "--max-num-seqs", 4)
    first = random_prompt(70, 0)
    second = first + random_prompt(20, 1)
    with pair(deep_model, decode=("--host-cache-gb", 0.01), both_get=flags) as cluster:
        for prompt in (first, random_prompt(126, 2)):  # the second one takes the whole pool
            assert run_job(cluster.decode, request(prompt, 2))[0].error is None
        with growth(cluster, cluster.prefill) as grown:
            tokens = tokens_of(cluster, second, 8)
    assert tokens == greedy_tokens(deep_model, second, 8)
    assert (grown["borrowed_tokens"], grown["prefill_tokens"]) == (64, len(second) - 64)


def test_fp8_travels_as_one_byte_a_value(deep_model):
    prompt, flags = random_prompt(70, 0), ("--kv-cache-dtype", "fp8", "--dtype", "float32")
    with pair(deep_model, decode=("--tensor-parallel-size", 2), both_get=flags) as cluster:
        with growth(cluster, cluster.decode) as grown:
            tokens = tokens_of(cluster, prompt, 12)
        assert tokens == run_job(cluster.prefill, request(prompt, 12))[1]
    assert (grown["kv_bytes_received"], grown["prefill_tokens"]) == (70 * TOKEN_BYTES // 4, 0)
