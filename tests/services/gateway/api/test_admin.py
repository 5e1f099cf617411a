"""Keys, probes, metrics and the admin route."""

import asyncio
import re

import openai
import pytest
from jsonschema import Draft202012Validator
from starlette.requests import Request

import baton
from baton.proto.control import Load
from baton.services.common.http_policy import SitePolicy
from baton.services.common.keys import Keys
from baton.services.gateway.errors import ApiError
from baton.services.gateway.http.auth import Guards
from tests import ROOT
from tests.services.gateway.support import (
    ADMIN_KEY,
    AGENT_TURN,
    API_KEY,
    CHAT,
    COMPLETIONS,
    HELLO,
    WEATHER,
    events,
    metric,
    refusal,
)
from tests.support.cluster import Cluster, wait_for

MANUAL = ROOT / "docs" / "api.md"
OPERATING = MANUAL.with_name("operating.md")
LOAD = Load(
    running=3,
    waiting=2,
    blocks_total=200,
    blocks_held=50,
    host_hit_tokens=32,
    draft_tokens=17,
    accepted_tokens=9,
    drafted_by_position=[10, 7],
    accepted_by_position=[6, 3],
)


@pytest.fixture
def loaded(scripted):
    before, scripted.worker.load = scripted.worker.load, LOAD
    wait_for(lambda: scripted.workers()[0]["running"] == LOAD.running)
    yield scripted
    scripted.worker.load = before


@pytest.mark.parametrize("wrong", ["", "Bearer", "Bearer x", f"Basic {API_KEY}", b"Bearer \xe9"])
def test_a_wrong_key(scripted, wrong):
    for method, path in (("POST", COMPLETIONS), ("GET", "/v1/models"), ("GET", "/admin/workers")):
        response = scripted.http.request(method, path, headers={"Authorization": wrong})
        assert response.status_code == 401
    for path in ("/health", "/ready", "/metrics"):
        assert scripted.http.get(path, headers={"Authorization": wrong}).status_code == 200


def test_each_key_opens_only_its_own_routes(scripted):
    assert scripted.http.get("/admin/workers").status_code == 401
    assert scripted.workers()
    with pytest.raises(openai.AuthenticationError, match="--api-key"):
        scripted.openai.with_options(api_key=ADMIN_KEY).models.list()


def test_a_gateway_with_no_workers_and_no_keys(tiny_model):
    with Cluster(tiny_model) as cluster:
        assert cluster.http.get("/ready").status_code == 503
        assert cluster.http.post(COMPLETIONS, json={"prompt": "Hi"}).status_code == 503
        assert cluster.workers() == []
        for header in ({"Origin": "http://site.example"}, {"Host": "site.example"}):
            assert cluster.http.get("/admin/workers", headers=header).status_code == 403
        assert cluster.gateway.stop() == 0


def test_admin_routes_need_a_key_off_loopback():
    request = Request({"type": "http", "scheme": "http", "headers": [(b"host", b"localhost")]})
    keyless = Keys({}, None), SitePolicy("127.0.0.1")
    asyncio.run(Guards(*keyless, "127.0.0.1").admin(request))
    with pytest.raises(ApiError, match="--admin-key"):
        asyncio.run(Guards(*keyless, "0.0.0.0").admin(request))


def test_worker_rows(loaded):
    (row,) = loaded.workers()
    expected = {"id": "scripted", "role": "both", "state": "ready", "tp": 1, "pid": 1}
    expected |= {"running": 3, "waiting": 2, "blocks_total": 200, "blocks_held": 50}
    expected |= {"draft_tokens": 17, "accepted_tokens": 9, "blocks_quarantined": 0}
    expected |= dict.fromkeys(["prefill_tokens", "generated_tokens", "preemptions"], 0)
    assert (expected | {"kv_bytes_received": 0}).items() <= row.items()


def test_worker_metrics(loaded):
    assert metric(loaded, "vllm:num_requests_running") == 3
    assert metric(loaded, "vllm:num_requests_waiting") == 2
    assert metric(loaded, "vllm:kv_cache_usage_perc") == 0.25
    assert metric(loaded, "vllm:cache_config_info", block_size="16", num_gpu_blocks="200") == 1
    assert metric(loaded, "baton:worker_cache_hit_tokens_total", tier="host") == 32
    assert metric(loaded, "vllm:spec_decode_num_drafts_total") == 10
    assert metric(loaded, "vllm:spec_decode_num_draft_tokens_total") == 17
    assert metric(loaded, "vllm:spec_decode_num_accepted_tokens_total") == 9
    for position, drafted, accepted in (("0", 10, 6), ("1", 7, 3)):
        at = {"position": position, "worker": "scripted"}
        assert metric(loaded, "baton:spec_decode_num_draft_tokens_per_pos_total", **at) == drafted
        assert (
            metric(loaded, "vllm:spec_decode_num_accepted_tokens_per_pos_total", **at) == accepted
        )


def test_request_metrics(scripted):
    growth = [
        ("vllm:prompt_tokens_total", {}, 3),
        ("vllm:generation_tokens_total", {}, 8),
        ("vllm:request_success_total", {"finished_reason": "stop"}, 2),
        ("vllm:time_to_first_token_seconds_count", {}, 2),
        ("vllm:inter_token_latency_seconds_count", {}, 2),
        ("vllm:e2e_request_latency_seconds_count", {}, 2),
        ("baton:http_requests_total", {"route": COMPLETIONS, "status": "200"}, 1),
        ("baton:http_requests_total", {"route": COMPLETIONS, "status": "400"}, 1),
        ("baton:http_requests_total", {"route": "other", "status": "404"}, 1),
    ]
    before = [metric(scripted, name, **labels) or 0 for name, labels, _ in growth]
    scripted.say("a", end=False)
    scripted.worker.burst = 3
    stream = scripted.openai.completions.create(model="", prompt="Hi", n=2, stream=True)
    scripted.say("abc")
    list(stream)
    refusal(scripted, prompt="")
    scripted.http.get("/no/such/route")
    for start, (name, labels, amount) in zip(before, growth, strict=True):
        assert metric(scripted, name, **labels) == start + amount, name


def test_the_manual_lists_exactly_the_routes_and_has_every_field(scripted):
    paths, manual = scripted.http.get("/openapi.json").json()["paths"], MANUAL.read_text()
    served = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    pages = {"GET /", "GET /docs", "GET /openapi.json"}
    assert set(re.findall(r"`((?:GET|POST|DELETE) /\S*)`", manual)) == served | pages
    for page in set(re.findall(r"\]\((\w+\.md)\)", manual)):  # those that it links to as a whole
        manual += MANUAL.with_name(page).read_text()
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", manual))))
    for post in filter(None, (methods.get("post") for methods in paths.values())):
        if "requestBody" not in post:
            continue
        ((schema,),) = (each.values() for each in post["requestBody"]["content"].values())
        for body in schema.get("anyOf", [schema]):
            assert not {name.partition("[")[0] for name in body["properties"]} - named


def test_every_route_but_the_probes_needs_a_key(scripted):
    paths = scripted.http.get("/openapi.json").json()["paths"]
    unguarded = {
        path
        for path, methods in paths.items()
        for method in methods
        if scripted.http.request(method, path, headers={"Authorization": ""}).status_code != 401
    }
    assert unguarded == {"/health", "/ready", "/version", "/metrics"}
    assert scripted.http.get("/version").json() == {"version": baton.__version__}


def test_the_manual_lists_exactly_the_metrics(scripted):
    served = re.findall(r"# TYPE (\w+:\w+)", scripted.http.get("/metrics").text)
    assert set(re.findall(r"`((?:vllm|baton):\w+)`", OPERATING.read_text())) == set(served)


def test_answers_fit_the_schemas_of_the_openapi_page(agent, scripted):
    agent.say(AGENT_TURN)
    agent.worker.burst = 16
    scored = {"logprobs": True, "return_token_ids": True, "return_trace": True}
    chat = {"messages": HELLO, "max_tokens": 999}
    text = {"inputs": "Hi", "parameters": {"details": True, "top_n_tokens": 1}}
    bodies = {
        COMPLETIONS: scored | {"prompt": "Hi", "logprobs": 1},
        CHAT: chat | scored | {"tools": [{"function": WEATHER}]},
        "/v1/embeddings": {"input": ["Hi", "Ho"]},
        "/v1/responses": {"input": "Hi", "tools": [WEATHER | {"type": "function"}]},
        "/v1/messages": chat | {"tools": [{"name": "weather", "input_schema": {}}]},
        "/v1/messages/count_tokens": chat,
        "/generate": text,
        "/generate_stream": text,
        "/vertex": {"instances": [text]},
        "/": text,
        "/tokenize": chat,
        "/chat_tokenize": chat,
        "/detokenize": {"tokens": [1]},
        "/inference/v1/generate": {"token_ids": [1, 2], "sampling_params": {"logprobs": 1}},
    }
    for path, methods in agent.http.get("/openapi.json").json()["paths"].items():
        for method, route in methods.items():
            if "{" in path or "lora" in path or path in ("/metrics", "/admin/reset-prefix-cache"):
                continue
            if re.search("audio|files|batches|pooling|classify|score|rerank", path):
                continue  # these need uploads or other models, which their own tests have
            if "Training" in route.get("tags", ()) and path not in bodies:
                continue  # these need workers with weights
            content = route["responses"]["200"]["content"]
            if stream := content.get("text/event-stream"):
                usage = {"stream_options": {"include_usage": True}}
                check_events(stream["schema"], events(agent, path, **bodies[path], **usage))
            if path.startswith("/admin"):
                response = scripted.http.get(path, headers={"Authorization": f"Bearer {ADMIN_KEY}"})
            else:
                response = agent.http.request(method, path, json=bodies.get(path))
            if path != "/generate_stream":
                Draft202012Validator(content["application/json"]["schema"]).validate(
                    response.json()
                )


def check_events(schema, sent):
    data = schema["properties"]["data"]
    structs, *words = data.get("anyOf", [data])
    for each in sent:
        assert "error" not in each
        fitting = words[0] if isinstance(each, str) else structs["contentSchema"]
        Draft202012Validator(fitting).validate(each)
