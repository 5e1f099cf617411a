import pytest
from huggingface_hub import constants

from tests.models.loading.gguf.support import write_gguf
from tests.support.checkpoints import save_tiny_llama


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """The folders that present GGUF files go where the test's files do, also in its services."""
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def file(llama, tmp_path):
    return write_gguf(llama, tmp_path / "tiny-Q8_0.gguf", lambda name: "Q8_0")
