"""Whose traffic a request counts as, and with which status."""

import contextlib

import pytest

from tests.gateway.support import ADMIN_KEY, COMPLETIONS, metric, post
from tests.support.cluster import wait_for

ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}


@contextlib.contextmanager
def adapter(cluster, folder, name):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    (folder / "adapter_model.safetensors").write_text(name)
    body = {"lora_name": name, "lora_path": str(folder)}
    cluster.http.post("/v1/load_lora_adapter", json=body, headers=ADMIN).raise_for_status()
    yield
    cluster.http.post("/v1/unload_lora_adapter", json=body, headers=ADMIN).raise_for_status()


def test_an_abandoned_stream_is_not_a_200(scripted):
    def counts():
        name = "baton:http_requests_total"
        return [metric(scripted, name, route=COMPLETIONS, status=s) or 0 for s in ("200", "499")]

    before = counts()
    scripted.say("a", end=False)
    with scripted.http.stream("POST", COMPLETIONS, json={"prompt": "Hi", "stream": True}) as stream:
        next(stream.iter_lines())
    wait_for(lambda: counts() != before)
    assert counts() == [before[0], before[1] + 1]


def test_an_adapters_traffic_is_its_own(scripted, tmp_path):
    growth = {
        "vllm:prompt_tokens_total": 3,
        "vllm:generation_tokens_total": 3,
        "vllm:request_success_total": 1,
        "vllm:time_to_first_token_seconds_count": 1,
        "baton:routes_total": 1,
        "baton:http_requests_total": 1,
    }

    def counts(model):
        only = {"baton:http_requests_total": {"route": COMPLETIONS}}
        return {n: metric(scripted, n, model_name=model, **only.get(n, {})) for n in growth}

    scripted.say("ab")
    before = counts(scripted.model)
    with adapter(scripted, tmp_path, "counted"):
        post(scripted, model="counted", prompt="Hi")
    assert counts("counted") == pytest.approx(growth)
    assert counts(scripted.model) == before
