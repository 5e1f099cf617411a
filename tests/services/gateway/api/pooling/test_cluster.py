"""Encoders behind a gateway, on random weights."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch.nn.functional as F

from baton.engine.config import EngineConfig
from baton.offline.batch import run_batch
from baton.settings import OfflineSettings
from tests.engine.support import DEVICES, random_prompt
from tests.services.gateway.support import HELLO, metric, post, refusal
from tests.support.cluster import Cluster, wait_for
from tests.support.embedders import about
from tests.support.encoders import CASES, CONTEXT, reference, save_encoder

pytestmark = pytest.mark.slow

INPUTS = [random_prompt(length, length) for length in (1, 150, CONTEXT, 33)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(save_encoder(tmp_path_factory.mktemp("bert"))) as cluster:
        cluster.add_worker("both")
        cluster.wait_ready()
        yield cluster
        cluster.wait_idle()


def first_state(model, ids):
    return about(F.normalize(reference(model, ids)[0], dim=0))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", [case for case in CASES if case != "modernbert"])
def test_each_family_over_two_ranks(tmp_path, case, device):
    with Cluster(model := save_encoder(tmp_path, case)) as cluster:
        flags = ["--device", device, "--dtype", "float32", "--max-num-batched-tokens", 256]
        cluster.add_worker("both", "--tensor-parallel-size", 2, *flags)
        cluster.wait_ready()
        answer = post(cluster, "/pooling", input=INPUTS, task="token_embed", use_activation=False)
    for ids, item in zip(INPUTS, answer["data"], strict=True):
        np.testing.assert_allclose(item["data"], reference(model, ids), atol=2e-4)


def test_the_routes_and_their_forms(cluster):
    model = cluster.model
    answer = cluster.openai.embeddings.create(model="", input=INPUTS)
    assert [each.embedding for each in answer.data] == [first_state(model, ids) for ids in INPUTS]
    assert answer.usage.total_tokens == sum(map(len, INPUTS))
    (item,) = post(cluster, "/pooling", input=INPUTS[1], encoding_format="base64")["data"]
    assert np.frombuffer(base64.b64decode(item["data"]), "<f4").tolist() == first_state(
        model, INPUTS[1]
    )
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        first, second = post(cluster, path, query="Ann", documents=["Bob", "Ann"])["results"]
        same = {"index": 1, "relevance_score": pytest.approx(1), "document": {"text": "Ann"}}
        assert (first, second["index"]) == (same, 0)
    (bare,) = post(cluster, "/rerank", query="a", documents="b", return_documents=False)["results"]
    assert "document" not in bare
    for path, names in (("/score", ("text_1", "text_2")), ("/v1/score", ("queries", "items"))):
        data = post(cluster, path, **dict(zip(names, ("Ann", ["Bob", "Ann"]), strict=True)))["data"]
        assert [each["score"] for each in data] == pytest.approx([second["relevance_score"], 1])
    assert metric(cluster, "vllm:prompt_tokens_total") > sum(map(len, INPUTS))
    assert cluster.http.post("/admin/reset-prefix-cache").is_success


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/completions", {"prompt": "Hi"}, "cannot generate. It can: embed, token_embed"),
        ("/v1/chat/completions", {"messages": HELLO}, "cannot generate"),
        ("/classify", {"input": "Hi"}, "cannot classify"),
        ("/classify", {}, "`input`: is required"),
        ("/pooling", {"input": "Hi", "task": "plugin"}, "`task`"),
        ("/pooling", {"input": ["a" * 100] * 400, "task": "token_embed"}, "tokens at most"),
        ("/v1/embeddings", {"input": "a" * CONTEXT}, "maximum context length"),
        ("/v1/embeddings", {"input": "a", "messages": HELLO}, "does not go with"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"] * 3}, "as many as"),
        ("/pooling", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image"),
        ("/score", {"text_1": "a"}, "is required"),
        ("/rerank", {"query": "a", "documents": []}, "`documents`"),
        ("/rerank", {"query": "a", "documents": ["b"] * 2049}, "2048"),
        ("/rerank", {"query": " " * 10**5, "documents": ["b"] * 2000}, "characters"),
        ("/rerank", {"query": "a", "documents": [{"image": "b"}]}, "text"),
        ("/rerank", {"query": "a", "documents": ["b"], "instruction": "c"}, "`instruction`"),
    ],
)
def test_refusals(cluster, path, body, words):
    assert words in refusal(cluster, path, **body)["message"]


def test_a_large_request_spreads_over_workers_and_outlives_one(cluster):
    inputs = [random_prompt(CONTEXT, seed % 8) for seed in range(800)]
    doomed = cluster.add_worker("prefill")
    cluster.wait_ready()
    doomed.freeze()
    with ThreadPoolExecutor(1) as pool:
        before = cluster.workers()
        answer = pool.submit(cluster.openai.embeddings.create, model="", input=inputs)
        done = sum(row["prefill_tokens"] for row in before)
        wait_for(lambda: sum(row["prefill_tokens"] for row in cluster.workers()) > done)
        doomed.kill()
        vectors = [each.embedding for each in answer.result().data]
    assert vectors == [first_state(cluster.model, ids) for ids in inputs[:8]] * 100
    assert metric(cluster, "baton:failovers_total") > 0


def test_a_batch_file(tmp_path):
    model = save_encoder(tmp_path / "m", head="ForSequenceClassification", num_labels=1)
    bodies = {
        "/v1/rerank": {"query": "a", "documents": ["b"]},
        "/v1/score": {"text_1": "a", "text_2": "b"},
        "/classify": {"input": "a"},
    }
    lines = [json.dumps({"custom_id": u, "url": u, "body": body}) for u, body in bodies.items()]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    config = EngineConfig(device="cpu", threads=1)
    run_batch(str(model), source, target := tmp_path / "out.jsonl", OfflineSettings(), config)
    rows = map(json.loads, target.read_text().splitlines())
    answers = {row["custom_id"]: row["response"]["body"] for row in rows}
    score = answers["/v1/score"]["data"][0]["score"]
    assert answers["/v1/rerank"]["results"][0]["relevance_score"] == pytest.approx(score)
    assert answers["/classify"]["data"][0]["num_classes"] == 1
