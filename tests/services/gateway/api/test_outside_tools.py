"""Tools that are too heavy to be dependencies. Each runs if its command is on PATH."""

import json
import os
import shutil
import subprocess

import pytest

from tests.support.checkpoints import SMOL_135M
from tests.support.cluster import Cluster, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

QUESTIONS = [
    ("The capital of France is", ["Paris", "Lyon", "a fine place"]),
    ("Water freezes at", ["zero degrees Celsius", "noon"]),
    ("1, 2, 3,", ["4", "5, 6", "seven"]),
    ("Zoë wrote 漢字 and drew a", ["😀", "picture"]),
]


def run(command, *arguments, folder):
    if not shutil.which(command):
        pytest.skip(f"needs {command} on PATH")
    words = [command, *map(str, arguments)]
    result = subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=1000)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-4000:]
    print(result.stdout[-2000:])


def test_lm_eval_scores_as_with_transformers(smol_cluster, tmp_path):
    rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))

    def scores(model, arguments):
        flags = ["--model", model, "--model_args", arguments, "--batch_size", 4, "--device", "cpu"]
        flags += ["--tasks", "local", "--include_path", ".", "--log_samples", "-o", model]
        run("lm_eval", *flags, folder=tmp_path)
        (samples,) = (tmp_path / model).rglob("samples_*.jsonl")
        lines = map(json.loads, samples.read_text().splitlines())
        return [(float(v), greedy) for line in lines for v, greedy in line["filtered_resps"]]

    url = f"{smol_cluster.url}/v1/completions"
    ours = scores("local-completions", f"model={SMOL_135M},base_url={url},tokenizer_backend=remote")
    theirs = scores("hf", f"pretrained={SMOL_135M},dtype=float32")
    assert len(ours) == sum(len(choices) for _, choices in QUESTIONS)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
    worst = max(abs(a - b) for (a, _), (b, _) in zip(ours, theirs, strict=True))
    print(f"the largest difference is {worst:.1e}")
    assert worst < 1e-3


def test_schemathesis_finds_no_server_error(tiny_model, tmp_path, monkeypatch):
    def fuzz(*flags):
        checks = "not_a_server_error,status_code_conformance,content_type_conformance"
        checks += ",response_schema_conformance"
        flags += ("--checks", checks, "--max-examples", 50, "--seed", 1, "--request-timeout", 120)
        run("schemathesis", "run", f"{cluster.url}/openapi.json", *flags, folder=tmp_path)

    if not shutil.which("schemathesis"):
        pytest.skip("needs schemathesis on PATH")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # or the hub is asked for each made-up adapter
    with Cluster(tiny_model) as cluster:
        for role in ("prefill", "decode"):
            cluster.add_worker(role, "--max-model-len", 64, "--profile-dir", tmp_path)
        cluster.wait_ready()
        # Beside the list of workers it would find their ids, and drain them all too early.
        fuzz("--exclude-path-regex", "^/admin/workers/")
        fuzz("--include-path-regex", "^/admin/workers/")
        real = cluster.workers()[0]["id"]
        (tmp_path / "schemathesis.toml").write_text(f'[parameters]\nid = "{real}"')
        fuzz("--include-path-regex", "/(role|start-profile|stop-profile)$")
        fuzz("--include-path-regex", "/drain$")
        wait_for(lambda: sum(row["state"] == "ready" for row in cluster.workers()) == 1)
        assert not any("Traceback" in service.log() for service in cluster.services)


def test_guidellm_gets_the_lengths_that_it_asks_for(smol_cluster, tmp_path):
    flags = ["--backend", f"kind=openai_http,target={smol_cluster.url}"]
    flags += ["--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=16"]
    flags += [
        "--profile",
        "kind=concurrent,streams=3",
        "--constraint",
        "kind=max_requests,count=12",
    ]
    flags += ["--output", "kind=json,path=report.json", "--disable-console-interactive"]
    run("guidellm", "run", *flags, folder=tmp_path)
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"]
    assert [each["output_tokens"] for each in requests["successful"]] == [16] * 12
    assert all(each["time_to_first_token_ms"] for each in requests["successful"])


LANGCHAIN = """
import sys
from typing import Literal
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

class Person(BaseModel):
    name: str = Field(max_length=20)
    age: int = Field(ge=0, le=120)
    home: Literal["Paris", "Oslo"]

model = ChatOpenAI(model=sys.argv[2], base_url=sys.argv[1], api_key="unused", temperature=0)
for method in ("json_schema", "function_calling"):
    person = model.with_structured_output(Person, method=method).invoke("Ann, 31, lives in Oslo.")
    assert isinstance(person, Person)
    print(method, person)
"""


def test_langchain_gets_structured_output(smol_cluster, tmp_path):
    if not (python := os.environ.get("LANGCHAIN_PYTHON")):
        pytest.skip("needs LANGCHAIN_PYTHON, a Python that has langchain-openai")
    run(python, "-c", LANGCHAIN, f"{smol_cluster.url}/v1", SMOL_135M, folder=tmp_path)
