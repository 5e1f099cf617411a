"""TGI's route for Vertex AI, the variables that Vertex sets, and /info."""

import httpx
import pytest

from baton.services.common.processes import free_port, python_module
from tests.services.gateway.support import HELLO, post
from tests.support.cluster import clean_environment, wait_for

# The fields of `Info` in TGI's router.
INFO = """model_id model_sha model_pipeline_tag max_concurrent_requests max_best_of
max_stop_sequences max_input_tokens max_total_tokens validation_workers max_client_batch_size
router version sha docker_label"""


def test_info_has_all_of_tgis_fields(scripted):
    assert scripted.http.get("/info").json().keys() == set(INFO.split())


def test_each_instance_gets_its_text(scripted):
    scripted.say("Hello")
    instances = [
        {"inputs": "Hi", "parameters": {"max_new_tokens": 2, "do_sample": False}},
        {"messages": HELLO, "max_tokens": 3, "temperature": 0.5},
        {"inputs": "Hi", "parameters": None},
    ]
    assert post(scripted, "/vertex", instances=instances) == {"predictions": ["He", "Hel", "Hello"]}
    assert sorted(each.params.temperature for each in scripted.worker.requests) == [0, 0.5, 1]


@pytest.mark.parametrize(
    "instances", [[], [7], [{"inputs": "Hi"}, {}], [{"messages": HELLO, "n": 2}]]
)
def test_a_bad_instance_stops_all(scripted, instances):
    response = scripted.http.post("/vertex", json={"instances": instances})
    assert (response.status_code, scripted.worker.requests) == (400, [])
    assert "`instances" in response.json()["error"]


def test_hanging_up_ends_all_instances(scripted):
    scripted.say("Hello", end=False)
    with pytest.raises(httpx.ReadTimeout):
        scripted.http.post("/vertex", json={"instances": [{"inputs": "Hi"}] * 2}, timeout=0.3)
    assert len(scripted.worker.requests) == 2  # the fixture then waits for their end


@pytest.mark.slow
def test_vertexs_variables_place_the_port_and_the_routes(scripted):
    port, health = free_port(), "/v1/models/m/versions/1"
    env = clean_environment(
        AIP_HTTP_PORT=str(port), AIP_HEALTH_ROUTE=health, AIP_PREDICT_ROUTE=f"{health}:predict"
    )
    words = ["gateway", scripted.model, "--redis-url", scripted.redis_url]
    gateway = scripted.start("gateway", [*python_module("baton"), *words], env)
    transport = httpx.HTTPTransport(retries=8)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", transport=transport, timeout=60) as http:
        wait_for(lambda: http.get(health).is_success)
        scripted.say("Hello")
        answer = http.post(f"{health}:predict", json={"instances": [{"inputs": "Hi"}]})
    gateway.stop()
    assert answer.json() == {"predictions": ["Hello"]}
