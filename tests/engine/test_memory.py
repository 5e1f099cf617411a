"""A model that cannot fit is refused from its config alone."""

import re
import subprocess
import sys

import pytest

from baton.engine import memory
from baton.engine.config import EngineConfig
from baton.models.registry import load_spec
from baton.proto.errors import SetupError
from tests.engine.support import make_engine
from tests.models.support import edit_json
from tests.support.checkpoints import save_tiny_llama
from tests.support.cluster import clean_environment
from tests.support.files import write_files

# 100 layers of 16 * 2**32 weights are 13,744 GB in 16 bits.
HUGE = {"hidden_size": 2**16, "intermediate_size": 2**18, "num_hidden_layers": 100}
HUGE |= {"num_attention_heads": 512, "num_key_value_heads": 512, "head_dim": 128}


@pytest.fixture
def huge(tmp_path):
    model = save_tiny_llama(tmp_path / "model")
    edit_json(model / "config.json", **HUGE, dtype="bfloat16")
    return model


def needed_gb(message):
    return float(re.search(r"does not fit: it needs about ([\d.]+) GB of memory", message)[1])


@pytest.mark.parametrize(
    ("stored", "flags", "bits"),
    [
        (None, {}, 16),
        (None, {"quantization": "fp8"}, 8.25),
        ({"quant_method": "awq"}, {}, 4.25),
        ({"quant_method": "gptq", "bits": 8}, {"load_format": "dummy"}, 8.25),
    ],
    ids=["bfloat16", "rounded", "awq", "random gptq"],
)
def test_a_worker_says_what_it_would_need(huge, stored, flags, bits):
    edit_json(huge / "config.json", quantization_config=stored)
    with pytest.raises(SetupError) as refusal:
        make_engine(huge, **flags)
    assert needed_gb(str(refusal.value)) == pytest.approx(1.1 * 13744 * bits / 16, rel=0.01)


def test_the_launcher_counts_each_copy(huge):
    command = [sys.executable, "-m", "baton", "up", huge, "--device", "cpu", "--port", "0"]
    flags = ("--prefill", "2", "--decode-tp", "2")  # the prefill workers share theirs
    ended = subprocess.run(
        [*command, *flags], env=clean_environment(), capture_output=True, text=True, timeout=60
    )
    assert ended.returncode == 1
    assert needed_gb(" ".join(ended.stderr.split())) == pytest.approx(2.2 * 13744, rel=0.01)


def test_a_card_is_asked_for_its_ranks_share(huge):
    size = memory.replica_bytes(load_spec(huge), EngineConfig(), huge, gpu=True)
    memory.check_card_fits("it", size, 256, 80 * 10**9)
    with pytest.raises(SetupError, match=r"about 107\.4 GB on each card, and a card has 80\.0"):
        memory.check_card_fits("it", size, 128, 80 * 10**9)


def test_a_config_that_names_no_type_is_judged_by_its_files(huge):
    edit_json(huge / "config.json", without=("dtype",))
    size = memory.replica_bytes(load_spec(huge), EngineConfig(), huge, gpu=False)
    assert size == (huge / "model.safetensors").stat().st_size


def test_weights_that_another_worker_has_loaded_count_as_room(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda swap: 3 * 10**9)
    memory.check_host_fits("it", 5 * 10**9, loaded=3 * 10**9)
    with pytest.raises(SetupError, match=r"5\.5 GB of memory, and 4\.0 GB are available"):
        memory.check_host_fits("it", 5 * 10**9, loaded=10**9)


def test_cgroup_limits_of_both_versions(tmp_path):
    files = {
        "pod/memory.max": "1000\n",
        "pod/memory.current": "700\n",
        "pod/memory.stat": "anon 500\nactive_file 50\ninactive_file 100\n",
        "pod/container/memory.max": "max\n",
        "pod/container/memory.current": "600\n",
        "memory/memory.limit_in_bytes": "500\n",
        "memory/memory.usage_in_bytes": "400\n",
        "memory/memory.stat": "active_file 1\ntotal_active_file 10\ntotal_inactive_file 20\n",
    }
    write_files(tmp_path, files)
    assert memory.cgroup_rooms(tmp_path, "0::/pod/container\n") == [450]
    assert memory.cgroup_rooms(tmp_path, "4:memory:/docker/a\n3:cpu:/\n") == [130]


@pytest.mark.parametrize(
    ("allowance", "room"), [("max", 300 + 40 + 900), ("250", 300 + 40 + 200), ("0", 300 + 40)]
)
def test_a_cgroup_has_the_swap_that_it_may_use(tmp_path, allowance, room):
    files = {"max": 1000, "current": 700, "swap.max": allowance, "swap.current": 50}
    files["stat"] = "active_file 0\ninactive_file 0\nslab_reclaimable 40"
    for name, text in files.items():
        (tmp_path / f"memory.{name}").write_text(f"{text}\n")
    assert memory.cgroup_rooms(tmp_path, "0::/\n", free_swap=900) == [room]
