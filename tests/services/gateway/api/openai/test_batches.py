"""/v1/files and /v1/batches, through the openai client, a real gateway and a real Redis."""

import codecs
import json
import os
import time

import httpx
import openai
import pytest
import redis

from baton.proto.sampling import MAX_PRIORITY
from baton.services.common.processes import free_port
from baton.services.gateway.api.openai.batches.runner import LINES_PER_WORKER
from baton.services.gateway.storage.files import CHUNK_BYTES
from tests.services.gateway.support import API_KEY, CHAT, COMPLETIONS, HELLO, scripted_cluster
from tests.support.cluster import Cluster, wait_for

OTHER_KEY, SPACE_MB = "other-key", 8
FLAGS = ["--api-key", API_KEY, "--api-key", OTHER_KEY, "--file-store-mb", SPACE_MB]
ENDED = ("completed", "failed", "expired", "cancelled")
BASE = "baton:1:files:1:"


@pytest.fixture(scope="module")
def _server(tiny_model):
    with scripted_cluster(tiny_model, *FLAGS) as cluster:
        cluster.store = redis.Redis.from_url(cluster.redis_url)
        yield cluster
        cluster.store.close()


@pytest.fixture
def server(_server):
    with _server.fresh():
        _server.say("Hi")
        yield _server
    for name in _server.store.scan_iter(f"{BASE}*"):
        _server.store.delete(name)


def line(custom_id, url=COMPLETIONS, **body):
    body = body or {"prompt": f"Secret {custom_id}"}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def numbered(count):
    return [line(f"r{number}") for number in range(count)]


def upload(client, data, name="in.jsonl", **fields):
    return client.files.create(file=(name, data), purpose="batch", **fields)


def start(client, lines, endpoint=COMPLETIONS, **fields):
    data = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
    return client.batches.create(
        input_file_id=upload(client, data).id, endpoint=endpoint, completion_window="24h", **fields
    )


def ended(client, batch, seconds=30):
    wait_for(lambda: client.batches.retrieve(batch.id).status in ENDED, seconds)
    return client.batches.retrieve(batch.id)


def rows(client, file_id):
    return list(map(json.loads, client.files.content(file_id).content.splitlines()))


def custom_ids(client, batch):
    files = filter(None, [batch.output_file_id, batch.error_file_id])
    return sorted(row["custom_id"] for file in files for row in rows(client, file))


def all_ids(count):
    return sorted(f"r{number}" for number in range(count))


def used(server):
    return int(server.store.hget(f"{BASE}usage", "total") or 0)


def test_files_are_kept_listed_and_deleted(server):
    client = server.openai
    contents = [b"", b"\r\n--\0\xff", os.urandom(2 * CHUNK_BYTES + 1)]
    files = [upload(client, data, "größe 1.jsonl") for data in contents]
    assert [client.files.content(file.id).content for file in files] == contents
    assert [file.bytes for file in files] == list(map(len, contents))
    assert client.files.retrieve(files[0].id) == files[0]
    assert files[0].filename == "größe 1.jsonl"
    assert list(client.files.list(limit=2, order="asc")) == files
    assert not list(client.files.list(purpose="batch_output"))
    # Each page starts after a file that is already gone.
    deleted = [client.files.delete(file.id).id for file in client.files.list(limit=1)]
    assert deleted == [file.id for file in reversed(files)]
    with pytest.raises(openai.NotFoundError):
        client.files.content(files[0].id)
    assert not server.store.keys(f"{BASE}*")


def test_a_file_expires_and_frees_its_space(server):
    file = upload(server.openai, b"{}", expires_after={"anchor": "created_at", "seconds": 3600})
    assert file.expires_at == file.created_at + 3600
    assert all(0 < server.store.ttl(f"{BASE}{k}:{file.id}") <= 3600 for k in ("item", "data"))
    server.store.hset(f"{BASE}item:{file.id}", "expires", 1)  # as if the hour had passed
    server.store.zadd(f"{BASE}expiry", {file.id: 1})
    assert not list(server.openai.files.list())
    server.openai.files.delete(upload(server.openai, b"{}").id)
    assert not server.store.keys(f"{BASE}*")


FILE = {"file": ("a", b"{}")}


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"json": {"purpose": "batch"}}, "multipart"),
        ({"files": FILE}, "`purpose`"),
        ({"files": FILE, "data": {"purpose": "fine-tune"}}, "`purpose`"),
        ({"files": {"other": ("a", b"")}, "data": {"purpose": "batch"}}, "`file`"),
        ({"files": [*FILE.items()] * 2, "data": {"purpose": "batch"}}, "once"),
        ({"files": FILE, "data": {"purpose": "batch", "expires_after[seconds]": 1}}, "3600"),
        ({"files": FILE, "data": {"purpose": "b" * 70_000}}, "other fields"),
        (
            {
                "content": b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\ncut',
                "headers": {"Content-Type": "multipart/form-data; boundary=b"},
            },
            "last boundary",
        ),
        (
            {
                "content": b"--b\r\n?\r\n",
                "headers": {"Content-Type": "multipart/form-data; boundary=b"},
            },
            "valid",
        ),
    ],
)
def test_a_bad_upload_leaves_nothing(server, request_, cause):
    response = server.http.post("/v1/files", **request_)
    assert response.status_code in (400, 413)
    assert cause in response.json()["error"]["message"]
    assert not used(server)


def test_one_key_cannot_take_all_the_space_or_that_of_the_index(server):
    client, mebibyte = server.openai, os.urandom(2**20)
    kept = upload(client, mebibyte * 3)
    before = used(server)
    with pytest.raises(openai.APIStatusError, match="used up"):
        upload(client, mebibyte * 2)
    assert (used(server), list(client.files.list())) == (before, [kept])
    other = client.with_options(api_key=OTHER_KEY)
    upload(other, mebibyte)
    server.store.config_set("maxmemory", 18 * 2**20)
    try:
        with pytest.raises(openai.APIStatusError, match="used up"):
            upload(other, mebibyte)
    finally:
        server.store.config_set("maxmemory", 0)


def test_a_batch_answers_its_lines_behind_live_requests(server):
    client = server.openai
    lines = [line("a", CHAT, messages=HELLO, stream=True), "", line(7, CHAT, messages=HELLO, n=0)]
    data = codecs.BOM_UTF8 + "\r\n".join(lines).encode() + b"\r\n"
    lifetime = {"anchor": "created_at", "seconds": 7200}
    begun = start(client, data, CHAT, metadata={"job": "é"}, output_expires_after=lifetime)
    batch = ended(client, begun)
    assert (batch.status, batch.metadata, batch.errors) == ("completed", {"job": "é"}, None)
    assert batch.request_counts.to_dict() == {"total": 2, "completed": 1, "failed": 1}
    assert batch.created_at <= batch.in_progress_at <= batch.completed_at < batch.expires_at
    (answer,), (failure,) = rows(client, batch.output_file_id), rows(client, batch.error_file_id)
    assert (answer["custom_id"], answer["error"]) == ("a", None)
    assert answer["response"]["body"]["choices"][0]["message"]["content"] == "Hi"
    assert (failure["custom_id"], failure["error"]["line"]) == (7, 3)
    assert failure["response"]["body"]["error"]["param"] == "n"
    output = client.files.retrieve(batch.output_file_id)
    assert (output.purpose, output.expires_at - output.created_at) == ("batch_output", 7200)
    assert list(client.batches.list()) == [batch]
    with pytest.raises(openai.BadRequestError):
        client.batches.cancel(batch.id)
    client.completions.create(model="", prompt="Live")
    in_batch, live = (request.params for request in server.worker.requests)
    assert (in_batch.priority, in_batch.cache_salt) == (MAX_PRIORITY, live.cache_salt)


@pytest.mark.parametrize(
    ("url", "body", "kind"),
    [("/v1/responses", {"input": "Hi"}, "response"), ("/v1/embeddings", {"input": "Hi"}, "list")],
)
def test_the_other_endpoints(server, url, body, kind):
    server.say("")
    batch = ended(server.openai, start(server.openai, line("a", url, **body).encode("utf-16"), url))
    assert rows(server.openai, batch.output_file_id)[0]["response"]["body"]["object"] == kind
    assert batch.error_file_id is None


@pytest.mark.parametrize(
    ("lines", "errors"),
    [
        ([" "], [("empty_file", None)]),
        (
            [line("a"), "{", line("a"), line("b", CHAT), '"' + "a" * 2**24 + '"', "[]"],
            [("invalid_request", 2), ("invalid_request", 3), ("url_mismatch", 4)]
            + [("invalid_request", number) for number in (5, 6)],
        ),
        ([""] * 200_000, [("invalid_file", None)]),
    ],
    ids=["empty", "bad lines", "too long"],
)
def test_a_file_that_is_no_batch_fails_before_any_request(server, lines, errors):
    batch = ended(server.openai, start(server.openai, lines))
    assert (batch.status, batch.output_file_id, server.worker.requests) == ("failed", None, [])
    assert [(error.code, error.line) for error in batch.errors.data] == errors


def test_all_belongs_to_one_key_and_redis_shows_no_text(server):
    batch = ended(server.openai, start(server.openai, numbered(1), metadata={"a": "Secret"}))
    other = server.openai.with_options(api_key=OTHER_KEY)
    assert not [*other.files.list(), *other.batches.list()]
    files = (batch.input_file_id, batch.output_file_id)
    calls = [(other.batches.retrieve, batch.id), (other.batches.cancel, batch.id)]
    calls += [
        (getattr(other.files, n), f) for n in ("retrieve", "content", "delete") for f in files
    ]
    for call, name in calls:
        with pytest.raises(openai.NotFoundError):
            call(name)
    with pytest.raises(openai.NotFoundError):
        other.batches.create(input_file_id=files[0], endpoint=COMPLETIONS, completion_window="24h")
    assert httpx.get(f"{server.url}/v1/files", trust_env=False).status_code == 401
    stored = [server.store.hgetall(name) for name in server.store.keys(f"{BASE}item:*")]
    stored += [server.store.lrange(f"{BASE}data:{file}", 0, -1) for file in files]
    assert not any(word in repr(stored) for word in ("Secret", "jsonl", API_KEY))


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_batch_that_ends_early_keeps_its_answers_and_names_the_rest(server, ending):
    client, count = server.openai, 2 * LINES_PER_WORKER
    server.say("Hi", end=False)
    batch = start(client, [line("short", prompt="Hi", max_tokens=1), *numbered(count)])
    client.files.delete(batch.input_file_id)  # the batch still has it
    wait_for(lambda: client.batches.retrieve(batch.id).request_counts.completed)
    wait_for(lambda: server.worker.open_jobs == LINES_PER_WORKER)
    if ending == "cancelled":
        assert client.batches.cancel(batch.id).cancelling_at
    else:
        server.store.hset(f"{BASE}item:{batch.id}", "deadline", 1)
    batch = ended(client, batch)
    assert (batch.status, len(server.worker.requests)) == (ending, LINES_PER_WORKER + 1)
    assert custom_ids(client, batch) == [*all_ids(count), "short"]
    codes = {row["error"]["code"] for row in rows(client, batch.error_file_id)}
    assert codes == {f"batch_{ending}"}
    assert not server.store.keys(f"{BASE}*{batch.input_file_id}")


def test_a_batch_whose_output_redis_has_dropped_fails(server):
    server.say("Hi", end=False)
    batch = start(server.openai, [line("short", prompt="Hi", max_tokens=1), *numbered(1)])
    wait_for(lambda: server.openai.batches.retrieve(batch.id).request_counts.completed)
    names = server.store.keys(f"{BASE}data:file-*")
    server.store.delete(*(name for name in names if batch.input_file_id not in name.decode()))
    batch = ended(server.openai, batch)
    assert (batch.errors.data[0].code, batch.output_file_id) == ("storage_lost", None)


@pytest.mark.slow
def test_full_queues_are_waited_out(server):
    server.worker.refusal = "busy"
    batch = start(server.openai, numbered(2))
    wait_for(lambda: len(server.worker.requests) >= 2)
    time.sleep(0.2)
    server.worker.refusal = None
    assert ended(server.openai, batch).request_counts.completed == 2


@pytest.mark.slow
def test_a_batch_that_runs_out_of_space_keeps_what_it_has(server):
    upload(server.openai, os.urandom(SPACE_MB * 2**19 - 100_000))
    batch = ended(server.openai, start(server.openai, numbered(3000)))
    assert (batch.status, batch.errors.data[0].code) == ("failed", "storage_full")
    assert 0 < len(custom_ids(server.openai, batch)) == batch.request_counts.completed < 3000


@pytest.mark.slow
@pytest.mark.parametrize("mishap", ["none", "kill", "stop", "freeze"])
def test_two_gateways_write_each_line_once(tiny_model, mishap):
    count = 6 * LINES_PER_WORKER
    with scripted_cluster(tiny_model, "--api-key", API_KEY) as cluster:
        cluster.say("Hello")
        cluster.worker.step_seconds = 0.1
        batch, port = start(cluster.openai, numbered(count)), free_port()
        wait_for(lambda: cluster.worker.requests)
        cluster.worker.step_seconds = 0.2
        cluster._start_baton("gateway", "--port", port, "--api-key", API_KEY)
        wait_for(lambda: cluster.openai.batches.retrieve(batch.id).request_counts.completed)
        if mishap != "none":
            getattr(cluster.gateway, mishap)()
        second = cluster.openai.with_options(base_url=f"http://127.0.0.1:{port}/v1", max_retries=8)
        if mishap == "freeze":  # it wakes with rows in hand, for a batch that another now runs
            before = second.batches.retrieve(batch.id).request_counts.completed
            wait_for(lambda: second.batches.retrieve(batch.id).request_counts.completed > before)
            cluster.gateway.thaw()
        batch = ended(second, batch, 60)
        assert (batch.status, batch.request_counts.completed) == ("completed", count)
        assert custom_ids(second, batch) == all_ids(count)
        repeated = len(cluster.worker.requests) - count
        assert repeated == 0 if mishap == "none" else 0 < repeated <= 4 * LINES_PER_WORKER


@pytest.mark.slow
def test_a_batch_waits_for_workers_and_equals_live_answers_after_a_restart(tiny_model):
    bodies = [{"prompt": f"Once {n}", "seed": n, "max_tokens": 8} for n in range(20)]
    with Cluster(tiny_model) as cluster:
        client = cluster.openai
        batch = start(client, [line(number, **body) for number, body in enumerate(bodies)])
        wait_for(lambda: client.batches.retrieve(batch.id).status == "in_progress")
        cluster.restart_gateway()
        cluster.add_worker("both")
        batch = ended(client.with_options(max_retries=2), batch, 120)
        answers = {
            r["custom_id"]: r["response"]["body"] for r in rows(client, batch.output_file_id)
        }
        for number, body in enumerate(bodies):
            live = client.completions.create(model="", **body).choices[0].text
            assert answers[number]["choices"][0]["text"] == live


@pytest.mark.slow
def test_the_embedded_redis_runs_the_scripts(tiny_model, monkeypatch):
    monkeypatch.setattr("baton.services.launcher.local_redis.installed_server", lambda: None)
    with scripted_cluster(tiny_model, "--api-key", API_KEY) as cluster:
        batch = ended(cluster.openai, start(cluster.openai, numbered(9)))
        assert custom_ids(cluster.openai, batch) == all_ids(9)
        assert len(list(cluster.openai.files.list())) == 2
