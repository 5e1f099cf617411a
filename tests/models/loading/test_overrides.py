import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants

from baton.models.loading.config_files import read_config
from baton.models.loading.hub import fetch_checkpoint
from baton.models.loading.overrides import overridden
from baton.proto.errors import SetupError

CONFIG = {"a": 1, "rope": {"b": 2}, "text_config": {"c": 3, "rope": {"d": 4}}}


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return fetch_checkpoint(str(folder), weights=False)


def test_nested_configs_are_updated_and_the_checkpoint_is_left_alone(checkpoint):
    changes = json.dumps({"rope": {"e": 5}, "text_config": {"rope": {"f": 6}}})
    with ThreadPoolExecutor(8) as pool:
        (changed,) = set(pool.map(lambda _: overridden(checkpoint, changes), range(8)))
    text = {"c": 3, "rope": {"f": 6}}
    assert read_config(changed.folder) == {"a": 1, "rope": {"e": 5}, "text_config": text}
    assert read_config(checkpoint.folder) == CONFIG
    assert changed.config_digest != checkpoint.config_digest


def test_files_that_arrive_later_are_there_under_the_same_digest(checkpoint):
    before = overridden(checkpoint, '{"a": 2}')
    (checkpoint.folder / "model.safetensors").write_text("weights")
    after = overridden(checkpoint, '{"a": 2}')
    assert (after.folder / "model.safetensors").read_text() == "weights"
    assert after.config_digest == before.config_digest


@pytest.mark.parametrize("text", ["{", "[1]"])
def test_anything_but_an_object_is_refused(checkpoint, text):
    with pytest.raises(SetupError, match="--hf-overrides takes a JSON object"):
        overridden(checkpoint, text)
