"""What Baton makes of a host's cards."""

import sys
from types import SimpleNamespace

import pytest
import torch

from baton.engine import cards as host_cards
from baton.engine.config import EngineConfig
from baton.proto.errors import SetupError
from baton.services.launcher import main
from tests.commands.test_cli import up
from tests.support.fake_cuda import needs_bindings, run_with_driver
from tests.support.shapes import write_config

PAIR = ["prefill", "decode"]


@pytest.fixture
def unusable_card(tmp_path, monkeypatch):
    """A host with an NVIDIA card, and a torch that did not bring `cuda-bindings`."""
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(host_cards, "_NVIDIA_FILES", [str(tmp_path)])


@needs_bindings
@pytest.mark.parametrize(
    ("status", "outcome"),
    [
        (0, "[40000000000, 80000000000]"),
        (100, "[]"),
        (34, "[]"),
        (803, "cuInit fails with CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: repair the driver"),
    ],
)
def test_card_sizes_come_from_the_driver(tmp_path, status, outcome):
    script = "from baton.engine.cards import card_bytes; print(card_bytes())"
    assert outcome in run_with_driver(tmp_path, script, status)


def test_without_the_bindings_card_sizes_come_from_torch(unusable_card, monkeypatch):
    monkeypatch.setattr(host_cards, "_TORCH_SCRIPT", "print(40, 80)")
    assert host_cards.card_bytes() == [40, 80]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert host_cards.card_bytes() == []


@pytest.mark.parametrize(
    ("cards", "flags", "roles"),
    [
        (1, "", ["both"]),
        (1, "--min-prefill 1 --min-decode 1", ["both"]),
        (1, "--tensor-parallel-size 2", ["both"]),
        (1, "--both-args --enforce-eager", ["both"]),
        (2, "--tensor-parallel-size 2", ["both"]),
        (4, "--device cuda:1", ["both"]),
        (0, "", PAIR),
        (1, "--device cpu", PAIR),
        (2, "", ["both"] * 2),
        (5, "--tensor-parallel-size 2", ["both"] * 2),
        (8, "--both-args --tensor-parallel-size=4", ["both"] * 2),
        (4, "--encode 1", ["both"] * 3 + ["encode"]),
        (8, "--data-parallel-size 2", ["both"]),
        (8, "--prefill 1", PAIR),
        (1, "--decode 1", PAIR),
        (1, "--both 0", PAIR),
        (1, "--prefill-tp 2", PAIR),
        (1, "--decode-pp 2", PAIR),
        (1, "--decode-args --enforce-eager", PAIR),
    ],
)
def test_the_default_layout(monkeypatch, cards, flags, roles):
    monkeypatch.setattr(host_cards, "card_bytes", lambda: [80 * 10**9] * cards)
    assert [worker.role for worker in up(monkeypatch, *flags.split())[3]] == roles


@pytest.mark.parametrize(
    ("cards", "flags", "balances"),
    [
        (8, "", True),
        (8, "--no-balance-roles", False),
        (8, "--both 8", False),
        (8, "--decode-tp 2", False),
        (8, "--prefill 2 --decode 6 --balance-roles", True),
        (1, "", False),
        (0, "", False),
    ],
)
def test_roles_are_balanced_on_several_cards_without_counts(monkeypatch, cards, flags, balances):
    monkeypatch.setattr(host_cards, "card_bytes", lambda: [80 * 10**9] * cards)
    assert bool(up(monkeypatch, *flags.split())[2].balance_roles) == balances


@pytest.mark.parametrize(
    ("name", "cards", "cores", "flags", "gateways"),
    [
        ("Llama-3.1-8B", 1, 64, "", 1),
        ("Llama-3.1-8B", 8, 64, "", 4),
        ("Llama-3.1-8B", 8, 8, "", 2),
        ("Llama-3.1-8B", 8, 64, "--gateways 1", 1),
        ("Qwen3-30B-A3B", 8, 64, "", 10),
        ("Qwen3-0.6B", 1, 64, "", 4),
        ("Qwen3-0.6B", 1, 2, "", 1),
        ("Qwen3-0.6B", 0, 64, "", 1),
    ],
)
def test_there_are_enough_gateways_for_the_cards(
    monkeypatch, tmp_path, name, cards, cores, flags, gateways
):
    for module in (host_cards, main):
        monkeypatch.setattr(module, "card_bytes", lambda: [80 * 10**9] * cards)
    monkeypatch.setattr(main.host, "usable_cores", lambda: cores)
    monkeypatch.setattr(main, "keep_torch_out", lambda: None)
    _, cluster, _, workers, launch = up(monkeypatch, "--load-format", "dummy", *flags.split())
    layout = main._prepare(write_config(tmp_path, name), cluster, workers, launch)[2]
    assert layout.gateways == gateways


@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a torch built for the CPU")
def test_a_card_that_torch_cannot_use_ends_the_start_unless_the_cpu_is_asked_for(
    unusable_card, monkeypatch
):
    from baton.engine.execution.device import choose_device

    cause = r"cannot use it: Torch not compiled with CUDA enabled.*--device cpu"
    with pytest.raises(SetupError, match=cause):
        up(monkeypatch)
    with pytest.raises(SetupError, match=cause):
        choose_device(EngineConfig(), 0)
    assert [worker.role for worker in up(monkeypatch, "--device", "cpu")[3]] == PAIR


@pytest.mark.parametrize(
    ("capability", "hip", "fits_float16", "flags", "outcome"),
    [
        ((7, 5), None, True, {}, torch.float16),
        ((7, 5), None, False, {}, torch.float32),
        ((8, 0), None, True, {}, torch.bfloat16),
        ((9, 4), "6.4", True, {}, torch.bfloat16),
        ((7, 5), None, True, {"dtype": "bfloat16"}, "needs an Ampere"),
        ((8, 0), None, True, {"kv_cache_dtype": "fp8"}, "needs an Ada"),
        ((9, 4), "6.4", True, {"kv_cache_dtype": "fp8"}, "needs an Ada"),
    ],
)
def test_a_bfloat16_checkpoint_runs_in_a_type_that_the_card_has(
    monkeypatch, capability, hip, fits_float16, flags, outcome
):
    from baton.engine.execution.device import choose_dtype

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    spec = SimpleNamespace(prefers_float16=False, fits_float16=fits_float16)
    if isinstance(outcome, str):
        with pytest.raises(SetupError, match=outcome):
            choose_dtype(EngineConfig(**flags), spec, torch.device("cuda"))
    else:
        assert choose_dtype(EngineConfig(**flags), spec, torch.device("cuda")) == outcome
