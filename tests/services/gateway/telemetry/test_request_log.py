"""The log line, the stages, spans, and the admin routes that act."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from baton.proto.control import Load
from baton.services.common.keys import load_keys
from baton.services.common.settings import GatewaySettings
from baton.services.gateway.telemetry.metrics import STAGES
from tests.services.gateway.support import (
    ADMIN_KEY,
    API_KEY,
    COMPLETIONS,
    events,
    metric,
    post,
    refusal,
    scripted_cluster,
)
from tests.support.cluster import Cluster, wait_for

ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}
TRACE_ID, PARENT_ID = "ab" * 16, "cd" * 8


def logged(cluster, **fields):
    """The one line that has these fields."""

    def find():
        records = map(json.loads, re.findall(r" INFO request (\{.*)\n", cluster.gateway.log()))
        return [record for record in records if fields.items() <= record.items()]

    (record,) = wait_for(find, 10)
    return record


def test_a_hand_over_is_told_in_the_answer_the_log_and_the_histograms(tiny):
    name = "baton:request_stage_seconds_count"
    before = [metric(tiny, name, stage=stage) for stage in STAGES]
    *_, last, _ = events(tiny, prompt="A private prompt", ignore_eos=True, return_trace=True)
    trace, ids = last["trace"], {row["role"]: row["id"] for row in tiny.workers()}
    assert trace["workers"] == [trace["source"], trace["worker"]] == [ids["prefill"], ids["decode"]]
    assert (trace["reason"], trace["completion_tokens"]) == ("load", 16)
    assert 0 < trace["seconds"]["compute"] < trace["seconds"]["first_token"]

    record = logged(tiny, id=last["id"].removeprefix("cmpl-"))
    assert record["seconds"].keys() == {*STAGES, "first_token", "total"}
    assert (record["workers"], record["status"]) == (trace["workers"], 200)
    assert record["version"] == 1
    assert record in tiny.http.get("/admin/requests").json()["requests"]
    assert [metric(tiny, name, stage=stage) for stage in STAGES] == [n + 1 for n in before]
    assert metric(tiny, "baton:routes_total", reason="load")
    assert "private" not in tiny.gateway.log()


def test_requests_that_fail_are_logged_too(scripted):
    client_id = b'a "b" \x85'
    scripted.http.post(COMPLETIONS, json={"prompt": ""}, headers={"X-Request-Id": client_id})
    assert logged(scripted, client_id='a "b" \\x85')["status"] == 400

    scripted.say("a", end=False)
    with scripted.http.stream("POST", COMPLETIONS, json={"prompt": "Hi", "stream": True}) as stream:
        request_id = stream.headers["x-request-id"]
    assert logged(scripted, id=request_id, error="hung_up")["status"] == 499


def test_the_log_says_why_and_names_the_model_and_the_keys_label(scripted):
    def cause(name, body, **headers):
        scripted.http.post(COMPLETIONS, json=body, headers=headers | {"X-Request-Id": name})
        record = logged(scripted, client_id=name)
        return [record.get(field) for field in ("error", "detail", "model", "key")]

    model, body = scripted.model, {"prompt": "secret"}
    assert cause("good", body) == [None, None, model, "#1"]
    too_long = {"prompt": "secret" * 200}
    assert cause("long", too_long) == ["context_length_exceeded", "prompt", model, "#1"]
    biased = body | {"logit_bias": {"secret": 1}}
    assert cause("field", biased) == ["invalid_request", "logit_bias", None, "#1"]
    assert cause("model", body | {"model": "secret"}) == ["model_not_found", "model", None, "#1"]
    assert cause("key", body, Authorization="Bearer secret") == ["invalid_api_key", *[None] * 3]
    scripted.worker.refusal = "busy"
    assert cause("busy", body) == ["overloaded", "the workers' queues are full", model, "#1"]
    assert "secret" not in scripted.gateway.log()
    assert API_KEY not in scripted.gateway.log()


def test_a_key_file_gives_labels(tmp_path):
    (path := tmp_path / "keys").write_text("one\ntwo label=support priority=-1\n")
    tenants = load_keys(GatewaySettings(api_key_file=str(path))).api
    assert [tenant.label for tenant in tenants.values()] == ["#1", "support"]


def test_roles_and_unknown_workers(scripted):
    def order(worker, what, **body):
        return scripted.http.post(f"/admin/workers/{worker}/{what}", json=body, headers=ADMIN)

    for role in ("decode", "both"):
        assert order("scripted", "role", role=role).json()["workers"][0]["role"] == role
    assert order("scripted", "role", role="chef").json()["error"]["param"] == "role"
    assert order("nobody", "role", role="both").status_code == 404
    assert order("nobody", "drain").status_code == 404


@pytest.mark.slow
def test_a_worker_is_drained_by_the_admin_route(tiny_model):
    with Cluster(tiny_model) as cluster:
        worker = cluster.add_worker("both")
        cluster.wait_ready()
        response = cluster.http.post(f"/admin/workers/{cluster.workers()[0]['id']}/drain")
        assert response.status_code == 200, response.text
        assert worker.process.wait(30) == 0


@pytest.mark.slow
def test_two_gateways_count_the_workers_once(tiny_model):
    with (
        scripted_cluster(tiny_model) as first,
        Cluster(tiny_model, ["--redis-url", first.redis_url]) as second,
    ):
        first.worker.load = Load(running=3, blocks_total=9, preemptions=7)

        def totals():
            names = ("vllm:num_requests_running", "vllm:num_preemptions_total")
            return [sum(metric(each, name) or 0 for each in (first, second)) for name in names]

        wait_for(lambda: [row["running"] for row in second.workers() + first.workers()] == [3, 3])
        wait_for(lambda: totals() == [3, 7], 10, totals)
        second.gateway.kill()
        wait_for(lambda: metric(first, "vllm:num_requests_running") == 3)
        assert metric(first, "vllm:num_preemptions_total") == 7


@pytest.mark.slow
def test_spans_join_the_callers_trace(tiny_model):
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    spans, paths = [], set()

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            paths.add(self.path)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{collector.server_port}"
        with Cluster(tiny_model, ["--otlp-traces-endpoint", url]) as cluster:
            cluster.add_worker("prefill")
            cluster.add_worker("decode")
            cluster.wait_ready()
            cluster.http.headers["traceparent"] = f"00-{TRACE_ID}-{PARENT_ID}-01"
            post(cluster, prompt="A private prompt", ignore_eos=True)
            cluster.http.headers["traceparent"] = "not one"
            refusal(cluster, prompt="")
            assert logged(cluster, trace_id=TRACE_ID)["status"] == 200
            assert cluster.gateway.stop() == 0  # which sends what it has
        collector.shutdown()

    *stages, root, refused = spans
    assert paths == {"/v1/traces"}
    assert (root.name, root.parent_span_id.hex()) == (f"POST {COMPLETIONS}", PARENT_ID)
    assert [span.name for span in stages] == [*STAGES, "decode"]
    for span in stages:
        assert (span.trace_id.hex(), span.parent_span_id) == (TRACE_ID, root.span_id)
        assert root.start_time_unix_nano <= span.start_time_unix_nano <= span.end_time_unix_nano
        assert span.end_time_unix_nano <= root.end_time_unix_nano
    attributes = {each.key: each.value for each in root.attributes}
    assert attributes["gen_ai.usage.output_tokens"].int_value == 16
    assert not refused.parent_span_id
    assert "private" not in str(spans)


def test_the_phases_have_the_names_that_vllm_gives_them(tiny):
    def totals(kind):
        phases = ("queue", "prefill", "decode")
        return [metric(tiny, f"vllm:request_{phase}_time_seconds_{kind}") for phase in phases]

    counts, sums = totals("count"), totals("sum")
    post(tiny, prompt="Hi", max_tokens=64, ignore_eos=True)
    wait_for(lambda: totals("count") == [count + 1 for count in counts])
    assert all(after > before for before, after in zip(sums, totals("sum"), strict=True))
