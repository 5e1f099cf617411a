"""Two checkpoints, and what each answers."""

import functools

from safetensors.torch import load_file

from tests.engine.support import random_prompt
from tests.support.oracle import greedy_tokens

PROMPT = random_prompt(40, 0)


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


@functools.cache
def expected(folder, count=8, prompt=tuple(PROMPT)):
    return greedy_tokens(folder, list(prompt), count)


def asking(count=8, prompt=PROMPT, **fields):
    greedy = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return {"model": "", "prompt": list(prompt), "max_tokens": count} | greedy | fields


def ask(cluster, *arguments, **fields):
    response = cluster.http.post("/v1/completions", json=asking(*arguments, **fields))
    assert response.is_success, response.text + cluster.gateway.log()[-3000:]
    return response.json()


def tokens(answer):
    return answer["choices"][0]["token_ids"]


def command(cluster, path, status=200, **body):
    response = cluster.http.post(path, json=body or None)
    assert response.status_code == status, response.text
    return response.json()


def update(cluster, folder):
    """Returns the new `system_fingerprint`."""
    answer = command(cluster, "/update_weights_from_disk", model_path=str(folder))
    assert answer["failed"] == {}
    return answer["system_fingerprint"]


def states(cluster):
    return {row["pid"]: row["state"] for row in cluster.workers()}
