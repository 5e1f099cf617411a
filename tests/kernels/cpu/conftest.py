import pytest


@pytest.fixture(scope="module", autouse=True)
def _own_kernels(own_kernels):
    """These tests compile for other processors, under the names of this one's kernels."""
