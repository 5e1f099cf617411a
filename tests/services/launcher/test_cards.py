"""What Baton makes of a host's cards. A few lines of C stand in for the driver."""

import ctypes
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch

from baton.engine.config import EngineConfig
from baton.proto.errors import SetupError
from tests.commands.test_cli import up
from tests.services.launcher.launcher import BATON
from tests.support.cluster import clean_environment

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
DRIVER = """
int cuInit(unsigned flags) { return STATUS; }
int cuDeviceGetCount(int *count) { *count = CARDS; return 0; }
int cuDeviceGet(int *device, int card) { *device = card + 1; return 0; }
int cuDeviceTotalMem_v2(__SIZE_TYPE__ *size, int device) { *size = device * 40e9; return 0; }
"""
PAIR = ["prefill", "decode"]


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Installs a driver in this process, and returns the environment that does so in another."""

    def install(cards, status=0):
        library, load = str(tmp_path / "libcuda.so.1"), ctypes.CDLL
        command = ["cc", "-shared", "-fPIC", f"-DSTATUS={status}", f"-DCARDS={cards}", "-xc", "-"]
        subprocess.run([*command, "-o", library], input=DRIVER, text=True, check=True)

        def redirected(name, *rest, **named):
            return load(library if name == "libcuda.so.1" else name, *rest, **named)

        monkeypatch.setattr(ctypes, "CDLL", redirected)
        return clean_environment(LD_LIBRARY_PATH=str(tmp_path))

    return install


@pytest.mark.parametrize(("status", "sizes"), [(0, [40e9, 80e9]), (100, []), (34, [])])
def test_card_sizes_come_from_the_driver(driver, status, sizes):
    from baton.engine.cards import card_bytes

    driver(2, status)
    assert card_bytes() == sizes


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
        (2, "", PAIR),
        (4, "--tensor-parallel-size 2", PAIR),
        (1, "--decode 1", PAIR),
        (1, "--both 0", PAIR),
        (1, "--prefill-tp 2", PAIR),
        (1, "--decode-pp 2", PAIR),
        (1, "--decode-args --enforce-eager", PAIR),
    ],
)
def test_the_default_layout(driver, monkeypatch, cards, flags, roles):
    driver(cards)
    assert [worker.role for worker in up(monkeypatch, *flags.split())[3]] == roles


def test_a_broken_driver_ends_the_start_unless_the_cpu_is_asked_for(driver, monkeypatch):
    driver(1, status=803)
    with pytest.raises(SetupError, match=r"cuInit fails with error 803.*--device cpu"):
        up(monkeypatch)
    assert [worker.role for worker in up(monkeypatch, "--device", "cpu")[3]] == PAIR


@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a torch built for the CPU")
def test_a_card_that_torch_cannot_use_ends_the_start(driver, tiny_model, tmp_path):
    (tmp_path / "in").write_text(
        '{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 1}}'
    )
    command = [*BATON, "run-batch", tiny_model, "-i", tmp_path / "in", "-o", tmp_path / "out"]
    ended = subprocess.run(command, env=driver(1), capture_output=True, text=True, timeout=180)
    assert ended.returncode == 1
    assert "cannot use it: Torch not compiled with CUDA enabled" in ended.stderr.splitlines()[-1]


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
    spec = SimpleNamespace(dtype="bfloat16", fits_float16=fits_float16)
    if isinstance(outcome, str):
        with pytest.raises(SetupError, match=outcome):
            choose_dtype(EngineConfig(**flags), spec, torch.device("cuda"))
    else:
        assert choose_dtype(EngineConfig(**flags), spec, torch.device("cuda")) == outcome
