import pytest

from tests.launch.mock_hub import MockHub


@pytest.fixture
def hub(tmp_path):
    hub = MockHub(tmp_path / "hf-home")
    yield hub
    hub.close()


@pytest.fixture
def tiny_files(tiny_model):
    return {path.name: path.read_bytes() for path in tiny_model.iterdir()}
