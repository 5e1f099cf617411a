import pytest

from tests.support.kernel_cache import FOLDER_VARIABLE


@pytest.fixture(autouse=True)
def _own_kernels(monkeypatch):
    """These tests compile for other processors, under the names of this one's kernels."""
    monkeypatch.delenv(FOLDER_VARIABLE)
