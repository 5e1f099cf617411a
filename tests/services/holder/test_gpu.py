"""Weights shared through the real driver. It counts the card's memory, so run it alone."""

from pathlib import Path

import msgspec
import pytest
import torch

from baton.engine.config import EngineConfig
from baton.models.loading.store import WeightStore
from baton.models.registry import load_spec
from baton.services.common.processes import python_module
from baton.services.common.shared_weights.setup import HolderSetup
from baton.services.common.shared_weights.stores import MappedStore
from tests.engine.support import random_prompt
from tests.models.quantization.formats import FORMATS, write
from tests.models.support import config_of, edit_json, save_random
from tests.services.holder.support import Up, assert_same_weights, tokens_in, weights_on
from tests.services.worker.support import pair, tokens_of
from tests.support.checkpoints import save_tiny_llama
from tests.support.cluster import START_SECONDS, Processes, wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
GB = 10**9
LAYERS, KV_HEADS, HEAD_DIM = 16, 8, 128
BLOCK_BYTES = LAYERS * 2 * KV_HEADS * HEAD_DIM * 16 * 2
CLUSTER_BYTES = 22 * GB
PROMPT, COUNT = random_prompt(100, 0), 300


@pytest.fixture(scope="module", autouse=True)
def holders(tiny_model, tmp_path_factory):
    """Of quantised models. They start first, and load while the clusters are tested."""
    folder, started = tmp_path_factory.mktemp("holders"), {}
    models = {
        "gptq": (write(tiny_model, folder, *FORMATS["gptq"])[0], None),
        "experts": (save_random(folder / "mixtral", config_of("mixtral")), "fp8"),
    }
    with Processes() as processes:
        for name, (model, quantization) in models.items():
            config = EngineConfig(device="cuda", quantization=quantization)
            setup = HolderSetup(str(model), None, config, 2, str(folder / name), "info")
            words = python_module("baton.services.holder.main")
            holder = processes.start(name, [*words, msgspec.json.encode(setup).decode()])
            started[name] = setup, holder
        yield started


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Half of Llama-3-8B's layers, for random weights."""
    folder = save_tiny_llama(tmp_path_factory.mktemp("model"))
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": LAYERS}
    heads = {"num_attention_heads": 32, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM}
    edit_json(folder / "config.json", **shape, **heads)
    return folder


@pytest.fixture(scope="module")
def up(model, tmp_path_factory):
    """Still starting. `free` is what the card had before."""
    free = torch.cuda.mem_get_info()[0]
    if free < 2.2 * CLUSTER_BYTES:
        pytest.skip("needs 50 GB on the card")
    with Up(tmp_path_factory.mktemp("up"), model, *flags(CLUSTER_BYTES)) as up:
        up.free = free
        yield up


def flags(size):
    """With no drafts and no cached prefixes, every answer takes the very same steps."""
    words = ("--device", "cuda", "--load-format", "dummy", "--speculate", "off")
    words += ("--no-enable-prefix-caching", "--max-num-seqs", 2, "--max-num-batched-tokens", 128)
    return (*words, "--gpu-memory-utilization", size / torch.cuda.mem_get_info()[1])


def pool_bytes(cluster):
    return sum(row["blocks_total"] for row in cluster.workers()) * BLOCK_BYTES


def test_the_same_tokens_as_unshared_workers_and_more_room_for_kv(up, model):
    weights = load_spec(model).weight_bytes()
    with pair(model, both_get=flags(CLUSTER_BYTES / 2)) as apart:
        assert up.tokens(PROMPT, COUNT) == tokens_of(apart, PROMPT, COUNT)
        assert "cannot be shared" not in up.log()
        assert len({row["fingerprint"] for row in up.workers() + apart.workers()}) == 1
        pools = pool_bytes(up), pool_bytes(apart)
        rest = up.free - torch.cuda.mem_get_info()[0] - sum(pools)
    print(f"weights {weights}, pools with and without sharing {pools}, all else {rest}")
    assert pools[0] - pools[1] == pytest.approx(weights, abs=1.5 * GB)
    # Seven contexts take 4 GB or more, so a fourth copy, of 7 GB, would show.
    assert rest < 3 * weights + 10 * GB


@pytest.mark.parametrize(
    ("victim", "more_lives"),
    # In this order: the last finds the holder dead.
    [("decode-0", [0, 0, 1]), ("weights-0", [0, 0, 0]), ("prefill-0", [1, 1, 1])],
)
def test_after_a_death(up, victim, more_lives):
    expected, pools = up.tokens(PROMPT, COUNT), pool_bytes(up)
    names = ("weights-0", "prefill-0", "decode-0")
    lives = [len(up.pids(name)) + more for name, more in zip(names, more_lives, strict=True)]
    with up.stream(PROMPT, COUNT) as lines:
        up.kill(victim)
        assert len(tokens_in(lines)) == COUNT
    up.wait_for_lives(*lives[1:])
    assert len(up.pids("weights-0")) == lives[0]
    assert up.tokens(PROMPT, COUNT) == expected
    assert pool_bytes(up) == pytest.approx(pools, rel=0.02)


@pytest.mark.parametrize("name", ["gptq", "experts"])
def test_quantised_weights_arrive_whole_and_outlive_their_holder(holders, name):
    setup, holder = holders[name]
    wait_for(Path(setup.offer_path).exists, START_SECONDS, holder.log)
    own = weights_on(WeightStore(), setup.model, setup.engine)
    borrowed = weights_on(MappedStore(Path(setup.offer_path)), setup.model, setup.engine)
    assert_same_weights(own, borrowed)
    holder.kill()
    assert_same_weights(own, borrowed)
