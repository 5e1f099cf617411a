import functools

import pytest

from tests.models.encoder_decoders.support import save_case


@pytest.fixture(scope="session")
def case_folder(tmp_path_factory):
    return functools.cache(lambda case: save_case(tmp_path_factory.mktemp("m"), case))
