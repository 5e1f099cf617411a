"""`baton serve` as a user runs it."""

import shutil

import httpx
import pytest

from tests.engine.support import random_prompt
from tests.models.support import edit_json
from tests.services.launcher.launcher import Launcher
from tests.support.oracle import greedy_tokens

pytestmark = pytest.mark.slow


def test_overrides_reach_every_rank_and_the_gateway(tiny_model, tmp_path):
    changed, prompt = shutil.copytree(tiny_model, tmp_path / "changed"), random_prompt(60, 0)
    edit_json(changed / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 3})
    expected = greedy_tokens(changed, prompt, 9)
    assert expected != greedy_tokens(tiny_model, prompt, 9)

    flags = ("-tp", 2, "--api-key", "one", "two", "--max-model-len", "0.1k", "--swap-space", 4)
    flags += ("--hf-overrides.rope_parameters.rope_theta", 3)
    flags += ("--override-generation-config", '{"temperature": 0, "max_new_tokens": 9}')
    with Launcher(tmp_path, "--model", tiny_model, *flags, command="serve") as server:
        url, key = server.wait_ready(), {"Authorization": "Bearer one"}
        assert "ignoring --swap-space" in server.log()
        assert httpx.get(f"{url}/v1/models").status_code == 401
        assert httpx.get(f"{url}/v1/models", headers=key).json()["data"][0]["max_model_len"] == 100
        body = {"prompt": prompt, "max_tokens": 9, "ignore_eos": True, "return_token_ids": True}
        reply = httpx.post(f"{url}/v1/completions", json=body, headers=key, timeout=60)
        assert reply.json()["choices"][0]["token_ids"] == expected
