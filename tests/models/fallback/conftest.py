import functools

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.fallback.support import config_of
from tests.models.support import save_random


@pytest.fixture(scope="session")
def saved_type(tmp_path_factory):
    """The folder of a random checkpoint of a model type, which tests must leave as it is."""

    @functools.cache
    def saved_type(model_type):
        folder = save_random(tmp_path_factory.mktemp("m"), config_of(model_type))
        tensors = load_file(file := folder / "model.safetensors")
        for name in tensors:
            if name.endswith("e_score_correction_bias"):  # a buffer, which starts as zeros
                tensors[name] = 0.3 * torch.randn_like(tensors[name])
        save_file(tensors, file, {"format": "pt"})
        return folder

    return saved_type
