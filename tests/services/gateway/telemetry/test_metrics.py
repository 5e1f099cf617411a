"""Whose traffic a request counts as, and with which status."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.services.gateway.support import ADMIN_KEY, COMPLETIONS, metric, post
from tests.support.cluster import Cluster, wait_for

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
        "baton:http_requests_total": 2,
    }

    def counts(model):
        only = {"baton:http_requests_total": {"route": COMPLETIONS}}
        return {n: metric(scripted, n, model_name=model, **only.get(n, {})) for n in growth}

    scripted.say("ab")
    before = counts(scripted.model)
    with adapter(scripted, tmp_path, "counted"):
        post(scripted, model="counted", prompt="Hi")
        refused = {"model": "counted", "prompt": "Hi", "max_tokens": 10**9}
        assert scripted.http.post(COMPLETIONS, json=refused).status_code == 400
    wait_for(lambda: counts("counted")["baton:http_requests_total"] == 2, 10)
    assert counts("counted") == pytest.approx(growth)
    assert counts(scripted.model) == before


@pytest.mark.slow
def test_running_and_waiting_adapters_are_named(tiny_model, tmp_path):
    from tests.models.lora.adapters import save_adapter

    modules = [
        f"{name}={save_adapter(tiny_model, tmp_path / name, ord(name)).source}" for name in "abc"
    ]
    with Cluster(tiny_model, ["--lora-modules", ",".join(modules)]) as cluster:
        cluster.add_worker("both", "--enable-lora", "--max-loras", 1, "--max-num-seqs", 2)
        cluster.wait_ready()
        wait_for(lambda: cluster.http.get("/ready").is_success)

        def info(running, waiting):
            labels = {"running_lora_adapters": running, "waiting_lora_adapters": waiting}
            return metric(cluster, "vllm:lora_requests_info", max_lora="1", **labels)

        def keep_asking(name):
            while not seen:
                post(cluster, model=name, prompt="Hi", max_tokens=200, ignore_eos=True)

        assert info("", "") == pytest.approx(time.time(), abs=30)
        seen = []
        with ThreadPoolExecutor() as pool:  # one slot, so each waits while the other runs
            clients = [pool.submit(keep_asking, name) for name in "ab"]
            try:
                wait_for(lambda: info("a", "b") or info("b", "a"))
            finally:
                seen.append(True)
        assert not any(client.exception() for client in clients)
        wait_for(lambda: info("", ""))
