import pytest

from tests.engine.weights.test_reloader import retrained
from tests.support.checkpoints import save_tiny_llama


@pytest.fixture(scope="session")
def old(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("old"))


@pytest.fixture(scope="session")
def new(old, tmp_path_factory):
    return retrained(old, tmp_path_factory.mktemp("new") / "model")
