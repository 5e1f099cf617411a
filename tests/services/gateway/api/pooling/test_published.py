"""Published encoders under `baton up` with no flags, against the libraries that define them."""

import contextlib
import re

import httpx
import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from baton.models.loading.hub import fetch_checkpoint
from baton.services.common.processes import free_port
from tests.services.launcher.launcher import Launcher

pytestmark = pytest.mark.slow

MINI_LM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "The museum was dreadful, and I want my money back.",
    "Berlin has 3,520,031 registered inhabitants.",
    "  Zoë wrote 漢字 and a [SEP] or <pad>,\tand LOVED it 😀\n",
]
LONG = " ".join(f"Sentence {number} is about rivers." for number in range(900))


@contextlib.contextmanager
def served(model, tmp_path):
    """Yields the checkpoint's folder, and a client. The greeting's example must work."""
    folder, port = fetch_checkpoint(model, weights=True).folder, free_port()
    with (
        Launcher(tmp_path, model, "--port", port) as up,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):
        up.wait_for_log("curl .*\n")
        assert [row["role"] for row in http.get("/admin/workers").json()["workers"]] == ["both"]
        url, body = re.search(r"curl (\S+) .* -d '(.*)'", up.log()).groups()
        http.post(url, content=body).raise_for_status()
        yield str(folder), http


@torch.inference_mode()
def logits_of(folder, *texts):
    options = {"padding": True, "truncation": True, "return_tensors": "pt"}
    inputs = AutoTokenizer.from_pretrained(folder)(*texts, **options)
    return AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits


def assert_close(actual, expected, tolerance):
    print(f"largest difference: {np.abs(np.array(actual) - np.array(expected)).max():.1e}")
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "model", [MINI_LM, "intfloat/e5-small-v2", "sentence-transformers/all-mpnet-base-v2"]
)
def test_embeddings_are_those_of_sentence_transformers(model, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    with served(model, tmp_path) as (folder, http):
        body = {"input": [*TEXTS, LONG], "truncate_prompt_tokens": -1}
        data = http.post("/v1/embeddings", json=body).json()["data"]
    expected = library.SentenceTransformer(folder, device="cpu").encode(
        [*TEXTS, LONG], batch_size=1
    )
    assert_close([each["embedding"] for each in data], expected, 1e-5)


def test_scores_are_those_of_transformers(tmp_path):
    body = {"text_1": QUERY, "text_2": [*TEXTS, LONG], "truncate_prompt_tokens": -1}
    with served(RERANKER, tmp_path) as (folder, http):
        data = http.post("/score", json=body).json()["data"]
    expected = logits_of(folder, [QUERY] * 4, [*TEXTS, LONG])[:, 0]  # its config says: no sigmoid
    assert_close([each["score"] for each in data], expected.tolist(), 1e-4)


def test_classes_are_those_of_transformers(tmp_path):
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    with served(model, tmp_path) as (folder, http):
        data = http.post("/classify", json={"input": TEXTS}).json()["data"]
    assert_close(
        [each["probs"] for each in data], logits_of(folder, TEXTS).softmax(1).tolist(), 1e-5
    )
    assert (data[0]["label"], data[2]["label"]) == ("NEGATIVE", "POSITIVE")


def test_langchain_embeds(tmp_path):
    library = pytest.importorskip("langchain_openai")
    with served(MINI_LM, tmp_path) as (_, http):
        options = {"base_url": f"{http.base_url}/v1", "check_embedding_ctx_length": False}
        client = library.OpenAIEmbeddings(model=MINI_LM, api_key="unused", **options)
        cosines = np.array(client.embed_documents(TEXTS)) @ client.embed_query(QUERY)
    assert cosines.argmax() == 1


def test_langchain_reranks_through_coheres_client(tmp_path):
    library, cohere = map(pytest.importorskip, ("langchain_cohere", "cohere"))
    documents = list(map(pytest.importorskip("langchain_core.documents").Document, [*TEXTS, LONG]))
    with served(RERANKER, tmp_path) as (_, http):
        client = cohere.ClientV2("unused", base_url=str(http.base_url))
        reranker = library.CohereRerank(model=RERANKER, client=client, top_n=2)
        best, second = reranker.compress_documents(documents, QUERY)
    assert best.page_content == TEXTS[1]
    assert best.metadata["relevance_score"] > 0 > second.metadata["relevance_score"]
