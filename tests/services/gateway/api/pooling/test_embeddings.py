"""/v1/embeddings through the openai client."""

import base64
import json
import shutil
import struct

import openai
import pytest
from transformers import AutoModel

from tests.services.gateway.support import post, refusal, scripted_cluster
from tests.support.checkpoints import BOS, CONTEXT, save_byte_tokenizer
from tests.support.cluster import Cluster
from tests.support.embedders import about, dense, pooled, save_embedder, through_dense
from tests.support.oracle import expected_embedding, reference_model

EMBEDDINGS = "/v1/embeddings"


def test_they_are_transformers_and_no_decode_worker_takes_part(tiny):
    def embed(given, **fields):
        answer = tiny.openai.embeddings.create(model="", input=given, **fields)
        assert [each.index for each in answer.data] == list(range(len(answer.data)))
        return [each.embedding for each in answer.data], answer.usage

    def counters():
        names = ("prefill_tokens", "generated_tokens", "kv_bytes_received")
        return {row["role"]: [row[name] for name in names] for row in tiny.wait_idle()}

    texts, before = ["An embedding", "é", "Whole blocks of it are cached. " * 3], counters()
    prompts = [post(tiny, "/tokenize", prompt=text)["tokens"] for text in texts]
    expected = [expected_embedding(reference_model(tiny.model), ids) for ids in prompts]
    vectors, usage = embed(texts)  # the client asks for base64
    assert vectors == expected
    assert usage.prompt_tokens == usage.total_tokens == sum(map(len, prompts))
    vectors, usage = embed(prompts, encoding_format="float")
    assert vectors == expected
    assert usage.prompt_tokens_details["cached_tokens"] > 0
    assert embed(texts[0])[0] == embed(prompts[0])[0] == expected[:1]
    longest = [BOS, *(40 + place % 50 for place in range(CONTEXT - 2))]
    assert embed(longest)[0] == [expected_embedding(reference_model(tiny.model), longest)]
    after = counters()
    assert after["decode"] == before["decode"]
    assert after["prefill"][0] > before["prefill"][0]


@pytest.mark.slow
def test_a_checkpoint_without_a_head_embeds_and_refuses_to_generate(tiny_model, tmp_path):
    model, ids = AutoModel.from_pretrained(tiny_model), [BOS, *range(40, 80)]
    model.save_pretrained(tmp_path)
    save_byte_tokenizer(tmp_path)
    with Cluster(tmp_path) as cluster:
        cluster.add_worker("prefill", "--tensor-parallel-size", 2, "--max-num-batched-tokens", 32)
        cluster.wait_ready()
        assert "no output head" in refusal(cluster, prompt="Hi")["message"]
        (item,) = cluster.openai.embeddings.create(model="", input=ids).data
        assert item.embedding == expected_embedding(model, ids)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", ["--tensor-parallel-size", "--pipeline-parallel-size"])
def test_mean_pooling_and_a_dense_module_over_two_ranks(tiny_model, tmp_path, ranks):
    pooling = {"pooling_mode_mean_tokens": True}
    model = save_embedder(tiny_model, tmp_path / "m", pooling, dense(64, 16))
    prompts = [[BOS, *range(40, 40 + length)] for length in (90, 3, 70)]
    vectors = [through_dense(model / "2_Dense", pooled(tiny_model, p, "mean")) for p in prompts]
    with Cluster(model) as cluster:
        cluster.add_worker("prefill", ranks, 2, "--max-num-batched-tokens", 32)
        cluster.wait_ready()
        answer = cluster.openai.embeddings.create(model="", input=prompts)
        assert [each.embedding for each in answer.data] == [about(v.tanh()) for v in vectors]
        (item,) = post(cluster, EMBEDDINGS, input=prompts[0], normalize=True)["data"]
        assert item["embedding"] == about(vectors[0].tanh() / vectors[0].tanh().norm())


def test_encodings_and_what_reaches_the_worker(scripted):
    answer = post(scripted, EMBEDDINGS, input="Hi", cache_salt="team", add_special_tokens=False)
    assert answer["data"][0]["embedding"] == pytest.approx([0.6, 0, -0.8])
    (request,) = scripted.worker.requests
    assert request.prompt == scripted.encode("Hi")
    assert (request.params.embed, request.params.max_tokens) == (True, 1)
    post(scripted, EMBEDDINGS, input="Hi")
    assert request.params.scope != scripted.worker.requests[-1].params.scope
    (item,) = post(scripted, EMBEDDINGS, input="Hi", encoding_format="base64")["data"]
    assert base64.b64decode(item["embedding"]) == struct.pack("<3f", 0.6, 0, -0.8)
    (item,) = post(scripted, EMBEDDINGS, input="Hi", normalize=False)["data"]
    assert item["embedding"] == scripted.worker.state
    assert "cannot score" in refusal(scripted, "/rerank", query="a", documents=["b"])["message"]


@pytest.mark.parametrize(("asked", "kept"), [(5, 5), (-1, CONTEXT - 1), (CONTEXT, CONTEXT - 1)])
def test_truncation(scripted, asked, kept):
    answer = post(scripted, EMBEDDINGS, input="a" * 2 * CONTEXT, truncate_prompt_tokens=asked)
    assert answer["usage"]["prompt_tokens"] == kept


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("input", "", "empty"),
        ("input", [], "empty"),
        ("input", ["a", 1], "mix"),
        ("input", [[1], [-3]], "outside"),
        ("input", [1] * CONTEXT, "maximum context length is"),
        ("input", ["a"] * 2049, "2048"),
        ("encoding_format", "bytes", "bytes"),
        ("dimensions", 2, "does not support matryoshka"),
        ("embed_dtype", "float16", "not supported"),
        ("messages", [], "length"),
        ("stream", True, "not supported"),
    ],
)
def test_refusals(scripted, field, value, words):
    error = refusal(scripted, EMBEDDINGS, **{"input": "Hi", field: value})
    assert (error["param"], scripted.worker.requests) == (field, [])
    assert words in error["message"]


def test_a_state_that_overflowed_is_an_error(scripted):
    scripted.worker.state = [1.0, float("nan")]
    with pytest.raises(openai.InternalServerError, match="not finite"):
        scripted.openai.embeddings.create(model="", input="Hi")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "refused"), [({"is_matryoshka": True}, 4), ({"matryoshka_dimensions": [2]}, 1)]
)
def test_dimensions_of_a_model_that_allows_them(tiny_model, tmp_path, config, refused):
    path = shutil.copytree(tiny_model, tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    with scripted_cluster(path.parent) as cluster:
        cluster.worker.state = [3.0, 4.0, 12.0]
        (item,) = cluster.openai.embeddings.create(model="", input="Hi", dimensions=2).data
        assert item.embedding == pytest.approx([0.6, 0.8])
        assert refusal(cluster, EMBEDDINGS, input="Hi", dimensions=refused)["param"] == "dimensions"
