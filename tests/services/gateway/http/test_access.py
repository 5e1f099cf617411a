"""API keys, the admin key, other sites' pages, and what one key can learn of another."""

import codecs
import os

import httpx
import pytest
from typer.testing import CliRunner

from baton import cli
from baton.proto.errors import SetupError
from baton.services.common.settings import ClusterSettings
from tests.services.gateway.support import API_KEY, CHAT, COMPLETIONS, HELLO, scripted_cluster

ROUTES = {
    COMPLETIONS: {"prompt": "Hi"},
    CHAT: {"messages": HELLO},
    "/v1/responses": {"input": "Hi"},
    "/v1/embeddings": {"input": "Hi"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 5},
    "/generate": {"inputs": "Hi"},
    "/generate_stream": {"inputs": "Hi"},
    "/": {"inputs": "Hi"},
}
KEY_FILE = "# Ours\nann cache=team\n\n  bob\tcache=team priority=-5 \nteam\n"


@pytest.fixture(scope="module")
def shared(tiny_model, tmp_path_factory):
    """Several keys, some from a file as Windows saves it, and no admin key."""
    path = tmp_path_factory.mktemp("keys") / "api.keys"
    path.write_text(KEY_FILE, "utf-8-sig", newline="\r\n")
    flags = ["--api-key", "first", "--api-key", API_KEY, "--api-key-file", path]
    with scripted_cluster(tiny_model, *flags, "--allowed-hosts", "LLM.example") as cluster:
        yield cluster


def send(cluster, key, path=COMPLETIONS, **fields):
    headers = {"Authorization": f"Bearer {key}"}
    return cluster.http.post(path, json=ROUTES[path] | fields, headers=headers)


def scope(cluster, key, path=COMPLETIONS, **fields):
    """What a worker's block hashes start from."""
    send(cluster, key, path, **fields).raise_for_status()
    return cluster.worker.requests[-1].params.scope


def test_every_key_counts_and_has_its_own_cache(tiny_model):
    with scripted_cluster(tiny_model, "--api-key", "first", "--api-key", API_KEY) as cluster:
        scopes = [{scope(cluster, key, path) for path in ROUTES} for key in ("first", API_KEY)]
        assert list(map(len, scopes)) == [1, 1]
        assert scopes[0] != scopes[1]


def test_keys_share_a_cache_only_if_the_file_says_so(shared):
    assert scope(shared, "ann") == scope(shared, "bob")
    spied = shared.worker.requests[-1].params.cache_salt
    others = [scope(shared, key) for key in ("ann", "team", "first")]
    others += [scope(shared, key, cache_salt=spied) for key in ("ann", "first")]
    assert len(set(others)) == len(others)
    for wrong in ("#", "Ours", "cache=team", ""):
        assert (
            shared.http.get(
                "/v1/models", headers={"X-Api-Key": wrong, "Authorization": ""}
            ).status_code
            == 401
        )


@pytest.mark.parametrize("path", [path for path in ROUTES if path.startswith("/v1")])
def test_one_of_several_keys_cannot_jump_the_queue(shared, path):
    for key, most_urgent in (("first", 0), ("ann", 0), ("bob", -5)):
        assert send(shared, key, path, priority=most_urgent).is_success
        assert shared.worker.requests[-1].params.priority == most_urgent
        refused = send(shared, key, path, priority=most_urgent - 1)
        assert refused.status_code == 400
        assert "`priority`" in refused.text


def test_with_an_api_key_the_admin_routes_need_the_admin_key(agent):
    training = [
        (method, path)
        for path, by_method in agent.http.get("/openapi.json").json()["paths"].items()
        for method, operation in by_method.items()
        if "Training" in operation.get("tags", ()) and path != "/inference/v1/generate"
    ]
    assert {("post", "/pause"), ("post", "/update_weights_from_disk")} < set(training)
    others = ("get", "/admin/workers"), ("post", "/v1/unload_lora_adapter")
    for headers in ({}, {"Authorization": ""}):
        for method, path in (*others, *training):
            response = agent.http.request(method, path, headers=headers)
            assert response.status_code == 403
            assert "--admin-key" in response.text


def test_other_sites_cannot_use_a_keyless_server(tiny):
    def status(**headers):
        body = '{"prompt": "Hi", "max_tokens": 1}'  # as text/plain, which needs no preflight
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return tiny.http.post(COMPLETIONS, content=body, headers=headers).status_code

    for origin in ("http://site.example", "null", "http://127.0.0.1:1", tiny.url + ".example"):
        assert status(origin=origin) == 403
    for host in ("site.example", "localhost.example:80", "127.0.0.1.example", "["):
        assert status(host=host) == status(host=host, origin=f"http://{host}") == 403
    for path in ("/", "/metrics", "/openapi.json", "/v1/models"):
        assert tiny.http.get(path, headers={"Host": "site.example"}).status_code == 403
    assert status(origin=tiny.url) == status(host="LocalHost:1") == status(host="[::1]:1") == 200
    assert status(origin="https://proxy.example", sec_fetch_site="same-origin") == 200


def test_behind_a_local_proxy(shared):
    def page(host):
        return httpx.get(shared.url, headers={"Host": host}, trust_env=False).status_code

    assert (page("llm.example:8443"), page("other.example")) == (200, 403)
    with_key = {"Host": "other.example", "Origin": "app://editor"}
    assert shared.http.get("/v1/models", headers=with_key).is_success


def test_allowed_hosts_hold_beyond_loopback_too():
    from baton.services.common.http_policy import SitePolicy

    foreign = {"host": "site.example"}.get
    assert SitePolicy("0.0.0.0", hosts=["gateway"]).refusal(foreign)
    assert not SitePolicy("0.0.0.0").refusal(foreign)
    assert not SitePolicy("127.0.0.1", hosts=["*"]).refusal(foreign)


def test_the_docs_page_names_no_other_site(scripted):
    response = scripted.http.get("/docs")
    assert "//" not in response.text
    assert "default-src 'self'" in response.headers["content-security-policy"]


@pytest.mark.parametrize("command", ["gateway", "up"])
@pytest.mark.parametrize(
    ("flags", "env"),
    [
        (["--api-key", ""], {}),
        (["--api-key", " ", "--api-key", "good"], {}),
        (["--api-key-file", os.devnull], {}),
        ([], {"BATON_API_KEY": ""}),
        ([], {"BATON_API_KEY": "\ufeff\r"}),
        ([], {"BATON_API_KEY_FILE": ""}),
        ([], {"BATON_ADMIN_KEY": ""}),
        ([], {"VLLM_API_KEY": ""}),
    ],
)
def test_an_empty_key_stops_the_start(monkeypatch, command, flags, env):
    monkeypatch.setattr(cli, "set_up_logging", lambda level: None)
    words = [command, "./no-model", "--port", "0", *flags]
    with pytest.raises(SetupError, match=r"--api-key|--admin-key|VLLM_API_KEY"):
        CliRunner().invoke(cli.app, words, env=env, catch_exceptions=False)


@pytest.mark.parametrize(
    ("flags", "env", "expected"),
    [
        ([], {"VLLM_API_KEY": "theirs"}, ["theirs"]),
        ([], {"VLLM_API_KEY": "theirs", "BATON_API_KEY": "a, b"}, ["a, b"]),
        ([], {"BATON_API_KEY": "\ufeffone\r\ntwo\r"}, ["one", "two"]),
        (["--api-key", "one", "--api-key", "t o"], {"BATON_API_KEY": ""}, ["one", "t o"]),
    ],
)
def test_where_keys_come_from(monkeypatch, flags, env, expected):
    from baton.services.common.flags import as_environment
    from baton.services.common.keys import load_keys

    def read(flags, env):
        CliRunner().invoke(cli.app, ["gateway", "a/b", *flags], env=env, catch_exceptions=False)

    def run_gateway(model, cluster, settings):
        assert list(load_keys(settings).api) == expected
        started.append(settings)

    started = []
    monkeypatch.setattr(cli, "set_up_logging", lambda level: None)
    monkeypatch.setattr("baton.services.gateway.main.run_gateway", run_gateway)
    read(flags, env)
    read([], env | as_environment(started[0]))  # as `baton up` passes them on
    assert len(started) == 2


@pytest.mark.parametrize("line", ["s3cret other", "s3cret priority=-101", "cache=s3cret", "one"])
def test_a_bad_line_of_the_key_file_is_named_and_not_shown(tmp_path, line):
    from baton.services.common.keys import load_keys
    from baton.services.common.settings import GatewaySettings

    (path := tmp_path / "keys").write_text(f"one\n{line}\n")
    with pytest.raises(SetupError, match="line 2") as failure:
        load_keys(GatewaySettings(api_key_file=str(path)))
    assert "s3cret" not in str(failure.value).replace(str(path), "")


def test_a_secret_saved_on_windows_is_the_same_by_file_and_by_variable(tmp_path):
    secret, path = "0123456789abcdef", tmp_path / "secret"
    path.write_bytes(codecs.BOM_UTF8 + secret.encode() + b"\r\n")
    assert ClusterSettings(cluster_secret_file=str(path)).secret() == secret
    assert ClusterSettings(cluster_secret=path.read_bytes().decode()).secret() == secret
