"""vLLM's /score, and /rerank in the forms of Cohere and Jina.

A reranker reads each pair together. With an embedding model, a pair's score is their cosine.
"""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from baton.services.gateway.api.pooling.inputs import SharedFields, pooling_request
from baton.services.gateway.api.pooling.vectors import (
    PoolingAnswer,
    answer_fields,
    read_vectors,
    task_of,
)
from baton.services.gateway.errors import bad_field
from baton.services.gateway.http.bodies import convert
from baton.services.gateway.request import Delta, Json, TextRequest
from baton.services.gateway.run import Run

MAX_PAIR_CHARACTERS = 2**25  # of all pairs together, in which a query counts for each document

_Count = Annotated[int, Meta(ge=0)]
_Texts = str | Annotated[list[str], Meta(min_length=1)]
# vLLM's names for the two sides of /score.
_SIDES = (
    ("text_1", "text_2"),
    ("data_1", "data_2"),
    ("queries", "documents"),
    ("queries", "items"),
)


class _PairFields(SharedFields, kw_only=True):
    max_tokens_per_query: _Count = 0
    max_tokens_per_doc: _Count = 0
    instruction: str = ""


class ScoreBody(_PairFields, kw_only=True):
    text_1: _Texts | None = None
    text_2: _Texts | None = None
    data_1: _Texts | None = None
    data_2: _Texts | None = None
    queries: _Texts | None = None
    documents: _Texts | None = None
    items: _Texts | None = None


class Document(Struct):
    text: str


class RerankBody(_PairFields, kw_only=True):
    query: str
    documents: str | Annotated[list[str | Document], Meta(min_length=1)]
    top_n: _Count = 0
    return_documents: bool = True


def parse_score(fields: Json) -> tuple[ScoreBody, TextRequest]:
    body = convert(fields, ScoreBody)
    names = next((side for side in _SIDES if all(name in fields for name in side)), None)
    if names is None:
        raise bad_field("text_1", "is required with `text_2`, or else `queries` with `documents`")
    queries, documents = ([fields[n]] if isinstance(fields[n], str) else fields[n] for n in names)
    if len(queries) not in (1, len(documents)):
        raise bad_field(names[0], f"must have one text, or as many as `{names[1]}`")
    return body, _pair_request(fields, body, names[1], queries, documents)


def parse_rerank(fields: Json) -> tuple[RerankBody, TextRequest]:
    # Cohere and Jina cut long documents, so their clients send them, and have no field to ask.
    body = convert({"truncate_prompt_tokens": -1} | fields, RerankBody)
    given = [body.documents] if isinstance(body.documents, str) else body.documents
    documents = [each if isinstance(each, str) else each.text for each in given]
    return body, _pair_request(fields, body, "documents", [body.query], documents)


def _pair_request(
    fields: Json, body: _PairFields, name: str, queries: list[str], documents: list[str]
) -> TextRequest:
    request = pooling_request(fields, body, name, list(documents), None)
    assert request.pooling is not None
    queries = request.pooling.queries = queries * (len(documents) // len(queries))
    size = sum(map(len, queries + documents)) + len(body.instruction) * len(documents)
    if size > MAX_PAIR_CHARACTERS:
        raise bad_field(name, f"all pairs together may have {MAX_PAIR_CHARACTERS} characters")
    return request


class Score(Struct, kw_only=True):
    object: Literal["score"] = "score"
    index: int
    score: float


class Scores(PoolingAnswer, kw_only=True):
    data: list[Score]


class Ranked(Struct):
    index: int
    relevance_score: float
    document: Document | UnsetType = UNSET


class Ranking(PoolingAnswer, kw_only=True):
    results: list[Ranked]


class ScoreFormatter:
    def __init__(self, run: Run, body: ScoreBody) -> None:
        self._run, self._body = run, body

    def response(self, choices: list[Delta]) -> Scores:
        scores = enumerate(_scores(self._run, self._body))
        data = [Score(index=index, score=score) for index, score in scores]
        return Scores(data=data, **answer_fields(self._run, "score"))


class RerankFormatter:
    def __init__(self, run: Run, body: RerankBody) -> None:
        self._run, self._body = run, body

    def response(self, choices: list[Delta]) -> Ranking:
        body, documents = self._body, self._run.request.prompts
        best = sorted(enumerate(_scores(self._run, body)), key=lambda entry: -entry[1])
        results = [
            Ranked(
                index, score, Document(str(documents[index])) if body.return_documents else UNSET
            )
            for index, score in best[: body.top_n or None]
        ]
        return Ranking(results=results, **answer_fields(self._run, "rerank"))


def _scores(run: Run, body: _PairFields) -> list[float]:
    if task_of(run) == "classify":
        return list(map(float, read_vectors(run, body.use_activation)[:, 0]))
    assert run.request.pooling is not None
    vectors, queries = read_vectors(run, True), run.request.pooling.queries
    rows = {query: row for row, query in enumerate(dict.fromkeys(queries))}  # they come first
    products = vectors[[rows[query] for query in queries]] * vectors[len(rows) :]
    return list(map(float, products.sum(axis=1)))
