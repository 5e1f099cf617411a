"""Brings compose.yaml up for real. It needs a Docker engine, so only `make test-compose` runs it.

BASE_IMAGE, REDIS_IMAGE and HAPROXY_IMAGE name other images to start from.
"""

import json
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from baton.models.loading.hub import fetch_checkpoint
from tests import ROOT
from tests.support.checkpoints import SMOL_135M
from tests.support.cluster import clean_environment, wait_for

KEY = "the-key-of-this-test"

pytestmark = pytest.mark.timeout(3600)


class Project:
    def __init__(self, files, **env):
        self._command = ["docker", "compose", "--project-name", "baton-check"]
        self._command += ["--project-directory", ".", *(f"--file={name}" for name in files)]
        self._env = clean_environment(MODEL=SMOL_135M, BATON_API_KEY=KEY, BATON_ADMIN_KEY=KEY) | env

    def __call__(self, *words):
        command = [*self._command, *words]
        return subprocess.check_output(command, cwd=ROOT, env=self._env, text=True).strip()

    def up(self, decoders, front="gateway"):
        self("up", "--no-build", "--wait", "--wait-timeout", "600", f"--scale=decode={decoders}")
        self._url = f"http://{self('port', front, '8000')}"
        self._client = openai.OpenAI(base_url=f"{self._url}/v1", api_key=KEY, max_retries=0)
        wait_for(lambda: httpx.get(f"{self._url}/ready", trust_env=False).is_success)
        wait_for(lambda: len(self.workers("decode")) == decoders)

    def workers(self, role):
        rows = self._client.get(f"{self._url}/admin/workers", cast_to=object)["workers"]
        return [row for row in rows if row["role"] == role and row["state"] == "ready"]

    def moves(self):
        """How often the latest requests have changed their worker."""
        rows = self._client.get(f"{self._url}/admin/requests", cast_to=object)["requests"]
        return sum(row["migrations"] + row["failovers"] for row in rows)

    def chat(self, question, tokens=24):
        stream = self._client.chat.completions.create(
            model=SMOL_135M,
            messages=[{"role": "user", "content": question}],
            temperature=0,
            max_tokens=tokens,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        return (chunk.choices[0].delta.content or "" for chunk in stream)

    def expect_traffic_everywhere(self):
        with ThreadPoolExecutor(9) as pool:
            list(pool.map(list, pool.map(self.chat, [f"Describe {n} cats." for n in range(9)])))
        wait_for(lambda: all(row["kv_bytes_received"] for row in self.workers("decode")))
        assert not any(row["prefill_tokens"] for row in self.workers("decode"))


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """Builds the image too. The containers get a copy of the download, so need no network."""
    given = [name for name in ("BASE_IMAGE", "TORCH_CPU_INDEX") if name in clean_environment()]
    arguments = [f"--build-arg={name}" for name in given]
    subprocess.run(["docker", "build", *arguments, "--tag", "baton-serve:cpu", ROOT], check=True)
    repository = fetch_checkpoint(SMOL_135M, weights=True).folder.parents[1]
    cache = tmp_path_factory.mktemp("cache")
    shutil.copytree(repository, cache / "hub" / repository.name, symlinks=True)
    subprocess.run(["chmod", "-R", "a+rX", cache], check=True)
    return str(cache)


@pytest.fixture
def project(request, cache, tmp_path):
    # Short prompts would otherwise be prefilled where they decode.
    handover = {"services": {"gateway": {"environment": {"BATON_LOCAL_PREFILL_BELOW": "0"}}}}
    (tmp_path / "handover.json").write_text(json.dumps(handover))
    env = {"MODEL_CACHE": cache, "HF_HUB_OFFLINE": "1", "BATON_THREADS": "1"}
    files = ["compose.yaml", *request.param, tmp_path / "handover.json"]
    project = Project(files, PUBLISH="127.0.0.1:", **env)  # on any free port
    yield project
    print(project("logs"))
    project("down", "--volumes")


@pytest.mark.parametrize("project", [[]], indirect=True)
def test_compose_serves_and_scales(project):
    project.up(decoders=1)
    assert project("exec", "-T", "decode", "id", "-u") == "1000"
    published = project("ps", "--format", "{{.Service}} {{.Ports}}").splitlines()
    assert [line.split()[0] for line in published if "->" in line] == ["gateway"]
    assert "Paris" in "".join(project.chat("What is the capital of France?"))
    project.up(decoders=3)
    project.expect_traffic_everywhere()
    assert "over zmq" in project("logs", "prefill")
    assert "NOAUTH" in project("exec", "-T", "redis", "sh", "-c", "redis-cli ping 2>&1 || true")
    assert "workers listed: 4" in project("exec", "-T", "gateway", "baton", "doctor")


@pytest.mark.parametrize("project", [["deploy/compose.tp.yaml"]], indirect=True)
def test_ranks_share_memory_and_a_stop_loses_nothing(project):
    project.up(decoders=1)
    assert [row["tp"] for row in project.workers("prefill")] == [2]
    assert "Paris" in "".join(project.chat("What is the capital of France?"))
    project.up(decoders=2)
    project.expect_traffic_everywhere()
    assert "over shm" in project("logs", "prefill")

    question = "Tell a long story."
    logs = {
        name: subprocess.run(["docker", "logs", name], capture_output=True, text=True).stderr
        for name in project("ps", "--quiet", "decode").split()
    }
    expected = "".join(project.chat(question, 200))
    moves, stream = project.moves(), project.chat(question, 200)
    start = next(stream)
    (busy,) = wait_for(lambda: [row for row in project.workers("decode") if row["running"]])
    (container,) = (name for name, log in logs.items() if busy["id"] in log)
    subprocess.run(["docker", "stop", container], check=True)
    assert start + "".join(stream) == expected
    wait_for(lambda: project.moves() > moves, 10, lambda: "the stream ended before the stop")
    (stopped,) = json.loads(subprocess.check_output(["docker", "inspect", container]))
    assert stopped["State"]["ExitCode"] == 0

    # One step of the upgrade in docs/deploying.md, which must leave the other workers running.
    old, others = project.workers("prefill"), project.workers("decode")
    project("up", "--no-build", "--wait", "--no-deps", "--force-recreate", "prefill")
    (new,) = wait_for(lambda: project.workers("prefill"))
    assert new["id"] != old[0]["id"]
    assert [row["id"] for row in project.workers("decode")] == [row["id"] for row in others]


@pytest.mark.parametrize("project", [["deploy/compose.balancer.yaml"]], indirect=True)
def test_an_upgrade_under_load_fails_nothing(project):
    """By the commands of docs/deploying.md, with clients that never retry."""

    def client(tokens):
        answers = []
        while not done.is_set():
            answers.append("".join(project.chat("Tell a long story.", tokens)))
        return answers

    project.up(decoders=1, front="balancer")
    lengths, done = (1, 1, 40), threading.Event()
    expected = ["".join(project.chat("Tell a long story.", tokens)) for tokens in lengths]
    before = project("ps", "--quiet", "prefill", "decode", "gateway").split()
    with ThreadPoolExecutor(len(lengths)) as pool:
        clients = pool.map(client, lengths)
        try:
            for worker in ("prefill", "decode"):
                project("up", "--no-build", "--wait", "--no-deps", "--force-recreate", worker)
            for _ in range(3):
                old = project("ps", "--quiet", "gateway")
                another = ["--no-deps", "--no-recreate", "--scale=gateway=2", "gateway"]
                project("up", "--no-build", "--wait", *another)
                subprocess.run(["docker", "stop", old], check=True)
                subprocess.run(["docker", "rm", old], check=True)
            assert "".join(project.chat("Tell a long story.", lengths[-1])) == expected[-1]
        finally:
            done.set()
        answers = list(clients)
    print(sum(map(len, answers)), "requests")
    assert [set(each) for each in answers] == [{text} for text in expected]
    assert not set(before) & set(project("ps", "--quiet").split())


@pytest.mark.parametrize(
    "name", ["compose.gpu.yaml", "deploy/compose.8gpu.yaml", "deploy/compose.rdma.yaml"]
)
def test_the_files_for_gpus_are_valid(name):
    files = [name] if "rdma" in name else ["compose.yaml", name]
    env = {"BATON_REDIS_URL": "redis://a", "BATON_CLUSTER_SECRET": KEY, "HOST_ADDRESS": "a"}
    env |= {"PREFILL_TP": "4", "PREFILL_GPUS": "4,5,6,7", "BATON_MAX_MODEL_LEN": "8192"}
    env |= {"BATON_QUANTIZATION": "fp8"}
    services = json.loads(Project(files, **env)("config", "--format", "json"))["services"]
    workers = [each for name, each in services.items() if name.startswith(("prefill", "decode"))]
    assert len(workers) >= 2
    for worker in workers:
        assert worker["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
        assert worker["command"][1] == SMOL_135M
        assert worker["stop_grace_period"] == "45s"
    if name.startswith("deploy/"):
        for role, cards in (("decode", "0,1,2,3"), ("prefill", "4,5,6,7")):
            given = services[role]["environment"]
            assert (given["BATON_TENSOR_PARALLEL_SIZE"], given["BATON_GPUS"]) == ("4", cards)
            assert (given["BATON_MAX_MODEL_LEN"], given["BATON_QUANTIZATION"]) == ("8192", "fp8")
