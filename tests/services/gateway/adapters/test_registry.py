"""Adapters' names: on each route, among gateways, and through the loss of Redis."""

import asyncio
import json
from types import SimpleNamespace

import httpx
import pytest
import redis

from baton.models.lora.files import resolve_adapter
from baton.proto.errors import SetupError
from baton.proto.sampling import Adapter
from baton.services.common.processes import free_port, python_module
from baton.services.common.settings import ClusterSettings
from baton.services.gateway.adapters import names
from baton.services.gateway.adapters.registry import AdapterRegistry
from baton.services.gateway.adapters.table import Record, SharedTable
from tests.services.gateway.support import (
    ADMIN_KEY,
    CHAT,
    COMPLETIONS,
    HELLO,
    post,
    scripted_cluster,
)
from tests.support.cluster import clean_environment, wait_for

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}


@pytest.fixture
def folders(tmp_path):
    """Two adapters as a gateway sees them: it does not read their weights."""
    for name in ("one", "two@home"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "adapter_config.json").write_text('{"peft_type": "LORA"}')
        (tmp_path / name / "adapter_model.safetensors").write_text(name)
    return str(tmp_path / "one"), str(tmp_path / "two@home")


def admin(cluster, path, name="sql", **body):
    return cluster.http.post(path, json={"lora_name": name, **body}, headers=ADMIN)


def adapter_of(cluster, url="", name="sql"):
    """What a worker is sent for the name, or the status of the refusal."""
    response = cluster.http.post(url + COMPLETIONS, json={"model": name, "prompt": "Hi"})
    return (
        cluster.worker.requests[-1].params.adapter if response.is_success else response.status_code
    )


def test_every_route_carries_the_adapter(scripted, folders):
    adapter = resolve_adapter(folders[0])
    assert admin(scripted, LOAD, "team/sql", lora_path=folders[0]).text.startswith("Success")
    cards = [(card.id, card.parent) for card in scripted.openai.models.list()]
    assert cards == [(scripted.model, None), ("team/sql", scripted.model)]
    assert scripted.openai.models.retrieve("team/sql").parent == scripted.model
    for path, body in {
        COMPLETIONS: {"prompt": "Hi"},
        CHAT: {"messages": HELLO},
        "/v1/responses": {"input": "Hi"},
        "/v1/embeddings": {"input": "Hi"},
        "/v1/messages": {"messages": HELLO, "max_tokens": 5},
    }.items():
        for name, sent in (("team/sql", adapter), (scripted.model, None)):
            assert post(scripted, path, model=name, **body)["model"] == name
            assert scripted.worker.requests[-1].params.adapter == sent
    tgi = {"inputs": "Hi", "parameters": {"adapter_id": "team/sql"}}
    post(scripted, "/generate", **tgi)
    assert scripted.worker.requests[-1].params.adapter == adapter
    assert post(scripted, "/tokenize", model="team/sql", prompt="Hi")["tokens"]

    assert admin(scripted, UNLOAD, "team/sql").is_success
    assert scripted.worker.admin_jobs == [("load-adapter", adapter), ("unload-adapter", adapter)]
    assert adapter_of(scripted, name="team/sql") == 404
    assert scripted.http.post("/generate", json=tgi).status_code == 404
    assert admin(scripted, UNLOAD, "team/sql").status_code == 404
    assert len(scripted.openai.models.list().data) == 1


def test_a_name_changes_only_when_asked_and_when_workers_agree(scripted, folders):
    one, two = map(resolve_adapter, folders)
    admin(scripted, LOAD, lora_path=one.source).raise_for_status()
    admin(scripted, LOAD, "same", lora_path=one.source).raise_for_status()
    assert "already been loaded" in admin(scripted, LOAD, lora_path=two.source).text
    scripted.worker.complaint = "its rank is too high"
    refused = admin(scripted, LOAD, lora_path=two.source, load_inplace=True)
    assert (refused.status_code, refused.json()["error"]["message"]) == (
        400,
        "its rank is too high",
    )
    assert adapter_of(scripted) == one
    scripted.worker.complaint = ""
    admin(scripted, LOAD, lora_path=two.source, load_inplace=True).raise_for_status()
    assert (adapter_of(scripted), adapter_of(scripted, name="same")) == (two, one)
    assert ("unload-adapter", one) not in scripted.worker.admin_jobs
    for name in ("sql", "same"):
        admin(scripted, UNLOAD, name).raise_for_status()


def test_bad_loads(scripted, folders, tmp_path):
    for name, source, param in [
        (scripted.model, folders[0], "lora_name"),
        ("dummy", folders[0], "lora_name"),
        ("sql\n", folders[0], "lora_name"),
        ("sql", str(tmp_path), "lora_path"),
        ("sql", str(tmp_path / "missing"), "lora_path"),
        ("sql", "/\0", "lora_path"),
        ("sql", None, "lora_path"),
    ]:
        response = admin(scripted, LOAD, name, lora_path=source)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert scripted.http.post(LOAD, json={}).status_code == 401  # the users' key
    assert not scripted.worker.admin_jobs


def test_the_flag(monkeypatch, folders):
    monkeypatch.setattr(names, "resolve_adapter", lambda *given: given)
    expected = {"a": ("owner/a", "refs/pr/1"), "b": (folders[1], None)}
    assert names.named_adapters(f"a=owner/a@refs/pr/1, b={folders[1]}") == expected
    modules = [{"name": n, "path": path, "revision": at} for n, (path, at) in expected.items()]
    assert names.named_adapters(json.dumps(modules)) == expected
    assert names.named_adapters(json.dumps(modules[0])) == {"a": expected["a"]}
    for bad in ("a", "=x", "a=x@", "a=x,a=y", "model=x", '{"name": "a"}'):
        with pytest.raises(SetupError, match="--lora-modules"):
            names.named_adapters(bad, ["model"])


def test_tables_agree_whatever_redis_forgets(redis_url, caplog):
    one, two = Adapter("/one", None, "1"), Adapter("/two", None, "2")

    def table(secret="a secret of the cluster", namespace="", model="model"):
        flags = {"cluster_secret": secret, "namespace": namespace}
        return SharedTable(ClusterSettings(redis_url=redis_url, **flags), model)

    async def settle(*tables):
        for each in tables * 3:
            await each.exchange()

    async def scenario(store):
        a, b, late = table(), table(), table()
        others = table(namespace="other"), table(model="other"), table("another secret than that")
        a.merge({"x": Record(1, one), "y": Record(1, one, "1")})
        b.merge({"x": Record(1, two)})
        await settle(a, b)
        assert a.records == b.records == {"x": Record(1, two), "y": Record(1, one, "1")}
        older = {key: store.hgetall(key) for key in store.keys("*:adapters:*")}
        a.merge({"y": Record(2, None, "1")})
        assert not await a.exchange()  # until `b` has it too
        await settle(b)
        assert await a.exchange()
        for snapshot in ({}, older):
            store.flushall()
            for key, fields in snapshot.items():
                store.hset(key, mapping=fields)
            await settle(b, late)
            assert late.records == a.records == b.records
            assert late.records["y"].adapter is None
        await settle(*others)
        assert not any(each.records for each in others)
        for each in (a, b, late, *others):
            await each.aclose()

    with redis.Redis.from_url(redis_url) as store:
        asyncio.run(scenario(store))
    assert caplog.text.count("this cluster's secret") == 1


@pytest.mark.anyio
async def test_a_flag_does_not_undo_a_change_that_arrives_after_the_start(redis_url, folders):
    one, two = map(resolve_adapter, folders)
    table = SharedTable(ClusterSettings(redis_url=redis_url), "a late change")
    router = SimpleNamespace(ready=True, broadcast_command=lambda *_: asyncio.sleep(0))
    async with AdapterRegistry(table, router, {"sql": one}) as registry:
        table.merge({"sql": Record(99, two, one.digest)})
        await registry.verify_configured()
        assert registry["sql"] == two


@pytest.mark.slow
def test_gateways_agree(tiny_model, folders):
    one, two = map(resolve_adapter, folders)

    def start_other(*flags):
        url = f"http://127.0.0.1:{(port := free_port())}"
        words = [*python_module("baton"), "gateway", tiny_model, "--port", port, *flags]
        words += ["--redis-url", cluster.redis_url]
        return url, cluster.start("other", words, clean_environment())

    def wait_ready(url=""):
        def ready():
            try:
                return cluster.http.get(f"{url}/ready").is_success
            except httpx.TransportError:
                return False

        wait_for(ready, 120, cluster.logs)

    with scripted_cluster(tiny_model, "--lora-modules", f"sql={one.source}") as cluster:
        assert cluster.worker.admin_jobs == [("load-adapter", one)]
        url, _ = start_other()
        wait_ready(url)
        assert adapter_of(cluster, url) == one
        admin(cluster, url + LOAD, lora_path=two.source, load_inplace=True).raise_for_status()
        assert adapter_of(cluster) == two

        cluster.redis.kill()
        assert adapter_of(cluster) == adapter_of(cluster, url) == two
        assert admin(cluster, UNLOAD).status_code == 503
        cluster.restart_redis()
        with redis.Redis.from_url(cluster.redis_url) as client:
            wait_for(lambda: client.keys("*adapters:*"))  # a gateway refills it
        cluster.restart_gateway()  # its flag does not undo the change
        wait_ready()
        assert adapter_of(cluster) == two
        admin(cluster, UNLOAD).raise_for_status()
        assert adapter_of(cluster, url) == 404

        cluster.worker.complaint = "its rank is too high"
        _, refused = start_other("--lora-modules", f"sql={two.source}")
        refused.expected = False
        assert refused.process.wait(120) == 1
        assert "error: --lora-modules: sql: its rank is too high" in refused.log()
        assert adapter_of(cluster) == 404
        cluster.worker.complaint = ""
        start_other("--lora-modules", f"sql={two.source}")  # but a new flag counts
        wait_for(lambda: adapter_of(cluster) == two, 120, cluster.logs)
