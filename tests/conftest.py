"""Shared fixtures. Each imports what it needs, so that a host with few packages can load this."""

import contextlib
import functools
import gc
import os
import shutil
import signal
import sys
import tempfile

import pytest

from tests.support import kernel_cache

# Tests run side by side, and threads that spin while they wait would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's, which have no such policy
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this when first imported
# A script's background job ignores SIGINT, and so would the processes that tests send Ctrl-C to.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    gc.set_threshold(50_000)  # with Python's 700, most collections find nothing
    if kernel_cache.FOLDER_VARIABLE not in os.environ:  # xdist's workers inherit it
        folder = tempfile.TemporaryDirectory(prefix="baton-kernels-", ignore_cleanup_errors=True)
        os.environ[kernel_cache.FOLDER_VARIABLE] = folder.name
        config.add_cleanup(folder.cleanup)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from tests.support.scheduling import Scheduling

    return Scheduling(config, log) if config.option.dist == "loadfile" else None


def pytest_collection_finish():
    gc.freeze()  # what the test modules have imported stays to the end
    kernel_cache.share_compiled_kernels()
    if runner := sys.modules.get("typer.testing"):  # it would build every command for each call
        runner._get_command = functools.cache(runner._get_command)


@pytest.fixture(scope="session", autouse=True)
def _state_home(tmp_path_factory):
    """Keeps the default cluster secret and admin keys out of the real home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="module")
def own_kernels():
    """Makes this process and new workers compile the CPU kernels that they need themselves."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(kernel_cache.FOLDER_VARIABLE)
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.checkpoints import save_tiny_llama

    return save_tiny_llama(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture
def redis_url():
    """An empty, real Redis."""
    from baton.services.common.processes import free_port
    from baton.services.launcher.local_redis import installed_server
    from tests.support.cluster import Processes

    if not installed_server():
        pytest.skip("needs redis-server or valkey-server on PATH")
    with Processes() as processes:
        port = free_port()
        processes.start_redis(port)
        yield f"redis://127.0.0.1:{port}"


@contextlib.contextmanager
def _prefill_and_decode(model):
    from tests.support.cluster import Cluster

    with Cluster(model) as cluster:
        cluster.add_worker("prefill")
        cluster.add_worker("decode")
        cluster.wait_ready()
        yield cluster


@pytest.fixture(scope="session")
def tiny_cluster(tiny_model):
    with _prefill_and_decode(tiny_model) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def smol_cluster():
    from baton.models.loading.hub import fetch_checkpoint
    from tests.support.checkpoints import SMOL_135M

    fetch_checkpoint(SMOL_135M, weights=True)  # the download is no part of the start-up deadline
    with _prefill_and_decode(SMOL_135M) as cluster:
        yield cluster


@pytest.fixture
def scripted():
    from tests.support.scripted import ScriptedServer

    with ScriptedServer() as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def deep_model(tmp_path_factory):
    """Tiny, with enough layers that the three which EAGLE-3 reads are different ones."""
    from tests.support.checkpoints import save_tiny_llama

    return save_tiny_llama(tmp_path_factory.mktemp("deep-llama"), num_hidden_layers=7)


@pytest.fixture(scope="session")
def drafts(tmp_path_factory, deep_model):
    from tests.engine.heads import save_drafts

    return save_drafts(tmp_path_factory.mktemp("drafts"), deep_model)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def hub(tmp_path):
    from tests.support.mock_hub import MockHub

    hub = MockHub(tmp_path / "hf-home")
    yield hub
    hub.close()


@pytest.fixture
def tiny_files(tiny_model):
    return {path.name: path.read_bytes() for path in tiny_model.iterdir()}


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """The folder of a case of `tests/models/towers/cases.py`, which tests must leave as it is."""
    from tests.models.towers.support import save_vision_model

    return functools.cache(lambda case: save_vision_model(tmp_path_factory.mktemp("vision"), case))
