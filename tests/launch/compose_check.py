"""Brings compose.yaml up for real. It needs a Docker engine, so only `make test-compose` runs it.

BASE_IMAGE and REDIS_IMAGE name other images to start from.
"""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from baton.models.hub import fetch_checkpoint
from tests.support.checkpoints import SMOL_135M
from tests.support.cluster import clean_environment, wait_for

ROOT = Path(__file__).parents[2]
KEY = "key-of-the-test"


@pytest.fixture
def compose(tmp_path):
    # The containers get a copy of this host's download, so they need no network.
    repository = fetch_checkpoint(SMOL_135M, weights=True).folder.parents[1]
    cache = tmp_path / "cache"
    shutil.copytree(repository, cache / "hub" / repository.name, symlinks=True)
    subprocess.run(["chmod", "-R", "a+rX", cache], check=True)
    env = clean_environment(
        MODEL=SMOL_135M,
        MODEL_CACHE=str(cache),
        HF_HUB_OFFLINE="1",
        PUBLISH="127.0.0.1:",  # any free port
        BATON_THREADS="1",
        BATON_API_KEY=KEY,
        BATON_ADMIN_KEY=KEY,
    )

    def compose(*words):
        command = ["docker", "compose", "--project-name", "baton-check", *words]
        return subprocess.check_output(command, cwd=ROOT, env=env, text=True).strip()

    arguments = [f"--build-arg={name}" for name in ("BASE_IMAGE", "TORCH_CPU_INDEX") if name in env]
    subprocess.run(["docker", "build", *arguments, "--tag", "baton-serve:cpu", ROOT], check=True)
    yield compose
    print(compose("logs"))
    compose("down", "--volumes")


@pytest.mark.timeout(3600)
def test_compose_serves_and_scales(compose):
    up = ["up", "--no-build", "--wait", "--wait-timeout", "600"]
    compose(*up)
    assert compose("exec", "-T", "decode", "id", "-u") == "1000"
    published = compose("ps", "--format", "{{.Service}} {{.Ports}}").splitlines()
    assert [line.split()[0] for line in published if "->" in line] == ["gateway"]
    url = f"http://{compose('port', 'gateway', '8000')}"
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)

    def decode_workers():
        rows = client.get(f"{url}/admin/workers", cast_to=object)["workers"]
        return [row for row in rows if row["role"] == "decode" and row["state"] == "ready"]

    def ask(question):
        messages = [{"role": "user", "content": question}]
        return client.chat.completions.create(
            model=SMOL_135M, messages=messages, temperature=0, max_tokens=24
        )

    assert "Paris" in ask("What is the capital of France?").choices[0].message.content
    wait_for(lambda: decode_workers()[0]["kv_bytes_received"])

    compose(*up, "--scale", "decode=3")
    wait_for(lambda: len(decode_workers()) == 3)
    with ThreadPoolExecutor(9) as pool:
        list(pool.map(ask, [f"Tell a long story about {count} cats." for count in range(9)]))
    wait_for(lambda: all(row["kv_bytes_received"] for row in decode_workers()))
    assert [row["prefill_tokens"] for row in decode_workers()] == [0, 0, 0]
