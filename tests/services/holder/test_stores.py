"""A worker that borrows its weights, in one process with their holder."""

import subprocess
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.engine.config import EngineConfig
from baton.engine.execution import loading, pool_size, startup
from baton.kernels.backend import torch_kernels
from baton.kernels.linear import packed
from baton.kernels.linear.mxfp4 import Mxfp4
from baton.models.layers.loader import Loader
from baton.models.loading.hub import fetch_checkpoint
from baton.models.loading.store import WeightStore
from baton.models.parallel import Shard
from baton.proto.errors import SetupError
from baton.services.common.shared_weights import stores
from baton.services.common.shared_weights.setup import CANNOT_SHARE
from baton.services.common.shared_weights.stores import HolderStore, MappedStore
from tests.engine import support
from tests.engine.support import generate, make_engine, random_prompt, request
from tests.models.quantization.formats import FORMATS, write
from tests.models.support import CONFIGS, config_of, edit_json, save_random
from tests.services.holder import stand_in
from tests.services.holder.support import assert_same_weights, weights_on
from tests.support.checkpoints import save_tiny_llama

GB = 10**9
REQUEST = request(random_prompt(40, 0), 4, logprobs=0)


@pytest.fixture
def lend(monkeypatch, tmp_path):
    """Loads as a holder does, and gives the store of one of its workers."""
    monkeypatch.setenv(stand_in.FOLDER_VARIABLE, str(tmp_path))
    stand_in.replace_driver(monkeypatch.setattr)

    def lend(model, **settings):
        store, config = HolderStore(), EngineConfig(device="cpu", **{"dtype": "float32"} | settings)
        loading.load_weights(fetch_checkpoint(str(model), weights=True), config, store)
        store.publish(tmp_path / "offer", 7)
        return MappedStore(tmp_path / "offer")

    return lend


@pytest.fixture
def engines(lend, monkeypatch):
    """One with weights of its own, and one that borrows them and cannot read a matrix."""

    def engines(model, **settings):
        own, store = make_engine(model, **settings), lend(model, **settings)
        monkeypatch.setattr(support, "load_model", partial(startup.load_model, store=store))
        monkeypatch.delattr(Loader, "matrix")
        borrower = make_engine(model, **settings)
        assert borrower.model.fingerprint == own.model.fingerprint
        return own, borrower

    return engines


def assert_alike(own, borrower):
    (first,), (second,) = generate(own, REQUEST), generate(borrower, REQUEST)
    assert (first.tokens, first.logprobs) == (second.tokens, second.logprobs)


@pytest.mark.slow
@pytest.mark.parametrize("case", CONFIGS)
def test_every_family(engines, tmp_path, case):
    assert_alike(*engines(save_random(tmp_path / "model", config_of(case))))


@pytest.mark.parametrize(
    "settings", [{"load_format": "dummy"}, {"quantization": "fp8"}, {"dtype": "bfloat16"}], ids=str
)
def test_flags_that_change_the_weights(engines, tiny_model, settings):
    assert_alike(*engines(tiny_model, **settings))


def test_a_model_that_runs_through_transformers(engines, tmp_path):
    model = save_random(tmp_path / "model", config_of("qwen3_moe", tie_word_embeddings=True))
    assert_alike(*engines(model, model_impl="transformers"))


def test_the_scales_of_fp8_kv(engines, tmp_path):
    file = save_tiny_llama(tmp_path / "model", attention_bias=True) / "model.safetensors"
    scales = {f"model.layers.{n}.self_attn.kv_scale": torch.tensor(0.1) for n in range(2)}
    save_file(load_file(file) | scales, file, {"format": "pt"})
    assert_alike(*engines(file.parent, kv_cache_dtype="fp8"))


@pytest.mark.slow
def test_an_adapter_is_a_workers_own(engines, tiny_model, tmp_path):
    from tests.models.lora.adapters import generate_adapted, save_adapter

    adapted = request(random_prompt(40, 0), 4, adapter=save_adapter(tiny_model, tmp_path / "lora"))
    own, borrower = engines(tiny_model, enable_lora=True)
    (first,), (second,) = generate_adapted(own, adapted), generate_adapted(borrower, adapted)
    assert first.tokens == second.tokens != generate(own, REQUEST)[0].tokens


def test_tied_embeddings_are_held_once(lend, tmp_path):
    model = save_tiny_llama(tmp_path / "model", tie_word_embeddings=True)
    taken = weights_on(lend(model), model, EngineConfig(device="cpu", dtype="float32"))
    assert taken["head"][0].data_ptr() == taken["model.embed_tokens.table"][0].data_ptr()


@pytest.mark.parametrize("name", [*FORMATS, "experts"])
def test_packed_matrices_arrive_whole_with_counters_of_their_own(
    lend, monkeypatch, tiny_model, tmp_path, name
):
    as_on_a_gpu = {"pack_weight": packed.pack_weight, "pack_experts": packed.pack_experts}
    monkeypatch.setattr(
        loading, "choose_kernels", lambda *_: replace(torch_kernels(), **as_on_a_gpu)
    )
    settings = {"dtype": "bfloat16"}
    if name == "experts":
        model = save_random(tmp_path / "model", config_of("mixtral"))
        settings["quantization"] = "fp8"
    else:
        model = write(tiny_model, tmp_path, *FORMATS[name])[0]
    config, store = EngineConfig(device="cpu", **settings), lend(model, **settings)
    other = weights_on(store, model, config)["model.layers.0.self_attn.q_proj"][0]
    other.arrivals.numpy().fill(1)
    assert_same_weights(weights_on(WeightStore(), model, config), weights_on(store, model, config))


def test_mxfp4_experts_arrive_whole(lend, monkeypatch, tmp_path):
    kernels = replace(torch_kernels(), pack_experts=packed.pack_experts)
    monkeypatch.setattr(loading, "choose_kernels", lambda *_: kernels)
    model, settings = save_random(tmp_path / "model", config_of("gpt_oss")), {"dtype": "bfloat16"}
    edit_json(model / "config.json", quantization_config={"quant_method": "mxfp4"})
    settings["load_format"] = "dummy"
    config, store = EngineConfig(device="cpu", **settings), lend(model, **settings)
    taken = weights_on(store, model, config)
    assert isinstance(taken["model.layers.0.mlp.experts."][0], Mxfp4)
    assert_same_weights(weights_on(WeightStore(), model, config), taken)


def test_a_checkpoint_that_changed_under_its_holder_is_refused(lend, tmp_path):
    store = lend(save_tiny_llama(tmp_path / "model"))
    model = save_tiny_llama(tmp_path / "model", seed=1)
    with pytest.raises(SetupError, match="has changed since it was loaded"):
        weights_on(store, model, EngineConfig(device="cpu", dtype="float32"))


def test_a_dead_holders_offer_is_not_taken(lend, monkeypatch, tiny_model):
    with subprocess.Popen(["true"]) as ended:
        pass
    with monkeypatch.context() as patch:
        patch.setattr(stores.os, "getpid", lambda: ended.pid)
        store = lend(tiny_model)
    monkeypatch.setattr(stores, "LOAD_SECONDS", 0.1)
    with pytest.raises(SetupError, match="were not loaded after"):
        store.open("")


def test_a_holder_whose_torch_has_no_gpu_says_so(tiny_model, caplog, monkeypatch):
    monkeypatch.setattr(loading, "choose_kernels", lambda *_: torch_kernels())
    with pytest.raises(SystemExit) as ended:
        weights_on(HolderStore(), tiny_model, EngineConfig(device="cpu"))
    assert ended.value.code == CANNOT_SHARE
    assert caplog.messages == ["the weights cannot be shared: the memory is not on a GPU"]


def test_borrowed_weights_count_against_a_share_but_are_no_scratch(monkeypatch, tiny_model):
    rank = make_engine(tiny_model).model.runner.rank
    rank.device = torch.device("cuda")
    monkeypatch.setattr(Shard, "all_gather", lambda self, own, device: [own])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (60 * GB, 80 * GB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 3 * GB)
    config = EngineConfig(gpu_memory_utilization=0.5)
    blocks = pool_size.pool_slabs(rank, config, 0, 2 * GB, 8 * GB, 0)
    # Of 40 GB: 10 for weights, 1 of scratch for eager steps and 1 for graphs, and 1 uncounted.
    assert blocks == 27 * GB // rank.cache.layout.slab_bytes
