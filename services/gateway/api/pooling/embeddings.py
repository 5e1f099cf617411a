"""/v1/embeddings, and vLLM's /pooling, which gives any task's vectors as they are."""

from typing import Literal

import numpy as np
from msgspec import Struct

from baton.services.gateway.api.pooling.inputs import InputFields, input_request
from baton.services.gateway.api.pooling.vectors import (
    EncodingFormat,
    Matrix,
    PoolingAnswer,
    answer_fields,
    as_base64,
    input_lengths,
    read_vectors,
    task_of,
)
from baton.services.gateway.errors import bad_field
from baton.services.gateway.http.bodies import convert
from baton.services.gateway.http.lazy_json import LazyArray, lazy_map
from baton.services.gateway.request import Delta, Json, Positive, TextRequest
from baton.services.gateway.run import Run


class EmbeddingsBody(InputFields, kw_only=True):
    encoding_format: EncodingFormat = "float"
    dimensions: Positive | None = None
    normalize: bool | None = None  # vLLM's older name for `use_activation`

    def __post_init__(self) -> None:
        if self.use_activation is None:
            self.use_activation = self.normalize


class PoolingBody(EmbeddingsBody, kw_only=True):
    task: Literal["embed", "classify", "token_embed", "token_classify"] | None = None


def parse_embeddings(fields: Json) -> tuple[EmbeddingsBody, TextRequest]:
    body = convert(fields, EmbeddingsBody)
    return body, input_request(fields, body, "embed")


def parse_pooling(fields: Json) -> tuple[PoolingBody, TextRequest]:
    body = convert(fields, PoolingBody)
    return body, input_request(fields, body, body.task)


class Embedding(Struct, kw_only=True):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str


class Embeddings(PoolingAnswer, kw_only=True):
    data: LazyArray[Embedding]


class Pooled(Struct, kw_only=True):
    object: Literal["pooling"] = "pooling"
    index: int
    data: LazyArray[float | list[float]] | str


class PooledList(PoolingAnswer, kw_only=True):
    data: LazyArray[Pooled]


class EmbeddingsFormatter:
    def __init__(self, run: Run, body: EmbeddingsBody) -> None:
        self._run, self._body = run, body
        if body.dimensions is None:
            return
        if not (run.config.is_matryoshka and task_of(run).endswith("embed")):
            # Clients match on these words, and ask again without the field.
            raise bad_field("dimensions", "this model does not support matryoshka representation")
        if (allowed := run.config.matryoshka_dimensions) and body.dimensions not in allowed:
            raise bad_field("dimensions", f"must be one of {list(allowed)}")

    def response(self, choices: list[Delta]) -> PoolingAnswer:
        def item(index: int, vector: Matrix) -> Embedding:
            as_text = self._body.encoding_format == "base64"
            return Embedding(
                index=index, embedding=as_base64(vector) if as_text else vector.tolist()
            )

        vectors = list(self._vectors())
        data = lazy_map(item, range(len(vectors)), vectors)
        return Embeddings(data=data, **answer_fields(self._run, "embd"))

    def _vectors(self) -> Matrix:
        size = self._body.dimensions
        vectors = read_vectors(self._run, self._body.use_activation, size)
        if size and size > vectors.shape[1]:
            raise bad_field("dimensions", f"may be {vectors.shape[1]} at most")
        return vectors


class PoolingFormatter(EmbeddingsFormatter):
    def response(self, choices: list[Delta]) -> PoolingAnswer:
        def item(index: int, values: Matrix) -> Pooled:
            if self._body.encoding_format == "base64":
                return Pooled(index=index, data=as_base64(values))
            rows = map(np.ndarray.tolist, values)
            return Pooled(index=index, data=values.tolist() if values.ndim == 1 else rows)

        vectors = self._vectors()
        if task_of(self._run).startswith("token_"):
            results = np.split(vectors, np.cumsum(input_lengths(self._run))[:-1])
        else:
            results = list(vectors)
        data = lazy_map(item, range(len(results)), results)
        return PooledList(data=data, **answer_fields(self._run, "pool"))
