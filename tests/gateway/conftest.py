import pytest

from tests.gateway.support import ADMIN_KEY, API_KEY, scripted_cluster


def pytest_configure(config):
    # The openai client says this of /v1/completions.
    config.addinivalue_line("filterwarnings", "ignore:deprecated$:DeprecationWarning")


@pytest.fixture(scope="package")
def _scripted(tiny_model):
    with scripted_cluster(tiny_model, "--api-key", API_KEY, "--admin-key", ADMIN_KEY) as cluster:
        yield cluster


@pytest.fixture
def scripted(_scripted):
    """A gateway with keys and the byte tokenizer, whose `.worker` says what it is told to."""
    with _scripted.fresh():
        yield _scripted


@pytest.fixture(scope="module")
def tiny(tiny_cluster):
    """Real workers. Whatever a module has done to them, they serve again and hold no blocks."""
    yield tiny_cluster
    assert tiny_cluster.openai.completions.create(model="", prompt="Hi", max_tokens=2).choices
    tiny_cluster.wait_idle()
