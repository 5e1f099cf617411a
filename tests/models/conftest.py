import functools

import pytest

from tests.models.support import config_of, save_random
from tests.models.unadopted import LAYOUTS, save_published


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a case of `CONFIGS` or `LAYOUTS`, which tests must leave as it is."""

    @functools.cache
    def folder_of(case):
        folder = tmp_path_factory.mktemp("m")
        return (
            save_published(folder, case)
            if case in LAYOUTS
            else save_random(folder, config_of(case))
        )

    return folder_of
