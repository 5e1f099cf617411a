"""What `baton up` prints once the cluster is ready."""

import json
import shlex

from baton.models.task_config import TaskConfig


def _example(task: TaskConfig) -> tuple[str, dict[str, object]]:
    """A route that suits the model, and a body for it."""
    if task.task == "generate":  # a completion, because it works without a chat template too
        return "/v1/completions", {"prompt": "Once upon a time", "max_tokens": 32}
    if task.task == "classify" and len(task.labels) == 1:
        return "/v1/rerank", {"query": "Who purrs?", "documents": ["A dog", "A cat"]}
    routes = {"embed": "/v1/embeddings", "classify": "/classify"}
    return routes.get(task.task, "/pooling"), {"input": "What a fine day"}


def greeting(url: str, model: str, task: TaskConfig, *, keyed: bool, hears: bool = False) -> str:
    route, fields = _example(task)
    body = json.dumps({"model": model, **fields})
    key = ' -H "Authorization: Bearer $BATON_API_KEY"' if keyed else ""
    headers = f"-H 'Content-Type: application/json'{key}"
    curl = f"curl {shlex.quote(url + route)} {headers} -d {shlex.quote(body)}"
    if hears:
        curl = f"curl {shlex.quote(url + '/v1/audio/transcriptions')}{key} -F file=@speech.mp3"
    return f"\nBaton is ready at {url}/v1. Stop it with Ctrl-C, or try:\n\n  {curl}\n"
