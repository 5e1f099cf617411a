"""Reads the vectors that workers give, and applies what a request may switch: the activation."""

import base64
import time
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from baton.proto.sampling import Task
from baton.services.gateway.api.openai.formatter import PromptTokensDetails
from baton.services.gateway.errors import ApiError
from baton.services.gateway.request import Json
from baton.services.gateway.run import Run

Matrix = NDArray[np.float32]  # a vector in each row
EncodingFormat = Literal["float", "base64"]


class PoolingUsage(Struct):
    prompt_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class PoolingAnswer(Struct, kw_only=True):
    id: str
    object: Literal["list"] = "list"
    created: int
    model: str
    system_fingerprint: str | None
    usage: PoolingUsage


def answer_fields(run: Run, prefix: str) -> Json:
    """The arguments of a `PoolingAnswer`."""
    details = PromptTokensDetails(run.cached_tokens)
    return {
        "id": f"{prefix}-{run.id}",
        "created": int(time.time()),
        "model": run.model,
        "system_fingerprint": run.system_fingerprint,
        "usage": PoolingUsage(run.prompt_tokens, run.prompt_tokens, details),
    }


def task_of(run: Run) -> Task:
    return run.prompts[0].params.task


def input_lengths(run: Run) -> list[int]:
    return [n for each in run.prompts for n in each.params.pooling.lengths or [len(each.tokens)]]


def read_vectors(run: Run, use_activation: bool | None, dimensions: int | None = None) -> Matrix:
    """A row for each input, or in a task over tokens for each token."""
    task, lengths = task_of(run), input_lengths(run)
    rows = sum(lengths) if task.startswith("token_") else len(lengths)
    values = np.frombuffer(b"".join(run.embeddings), "<f4")
    if not len(values) or len(values) % rows or not np.isfinite(values).all():
        raise ApiError(
            500, "The model's output is not finite. If it overflowed, try another --dtype."
        )
    vectors = values.reshape(rows, -1)[:, :dimensions]
    if task.endswith("embed"):
        scales = run.config.normalizes if use_activation is None else use_activation
        return normalized(vectors) if scales else vectors
    if use_activation is False or (activation := run.config.activation) == "identity":
        return vectors
    if activation == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -vectors)), np.float32)
    weights = np.exp(vectors - vectors.max(axis=1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def normalized(vectors: Matrix) -> Matrix:
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
    return np.asarray(vectors / np.maximum(lengths, 1e-12)[:, None], np.float32)


def as_base64(values: Matrix) -> str:
    return base64.b64encode(values.astype("<f4", copy=False).tobytes()).decode()
