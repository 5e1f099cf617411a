import pytest

from tests.models.conftest import saved  # noqa: F401
from tests.services.worker.disk.support import OPEN_FOLDERS


@pytest.fixture(autouse=True)
def _close_folders():
    yield
    while OPEN_FOLDERS:
        OPEN_FOLDERS.pop().close()
