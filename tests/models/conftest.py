import functools

import pytest

from tests.models.support import config_of, save_random


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a case of `CONFIGS`, which tests must leave as it is."""
    return functools.cache(lambda case: save_random(tmp_path_factory.mktemp("m"), config_of(case)))
