"""Each pooling route's body, parser, formatter and answer, by its path."""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import Struct

from baton.services.gateway.api.formatter import Formatter
from baton.services.gateway.api.pooling import classify, embeddings, scoring
from baton.services.gateway.api.pooling.inputs import InputFields
from baton.services.gateway.request import Json, TextRequest

EMBEDDINGS, POOLING, CLASSIFY = "/v1/embeddings", "/pooling", "/classify"
SCORE, RERANK = "/score", "/rerank"


class PoolingRoute(NamedTuple):
    body: type[Struct]
    parse: Callable[[Json], tuple[Any, TextRequest]]
    formatter: Callable[..., Formatter]
    answer: type[Struct]


_SCORE = PoolingRoute(
    scoring.ScoreBody, scoring.parse_score, scoring.ScoreFormatter, scoring.Scores
)
_RERANK = PoolingRoute(
    scoring.RerankBody, scoring.parse_rerank, scoring.RerankFormatter, scoring.Ranking
)
POOLING_ROUTES = {
    EMBEDDINGS: PoolingRoute(
        embeddings.EmbeddingsBody,
        embeddings.parse_embeddings,
        embeddings.EmbeddingsFormatter,
        embeddings.Embeddings,
    ),
    POOLING: PoolingRoute(
        embeddings.PoolingBody,
        embeddings.parse_pooling,
        embeddings.PoolingFormatter,
        embeddings.PooledList,
    ),
    CLASSIFY: PoolingRoute(
        InputFields, classify.parse_classify, classify.ClassifyFormatter, classify.Classifications
    ),
    **dict.fromkeys((SCORE, "/v1/score"), _SCORE),
    **dict.fromkeys((RERANK, "/v1/rerank", "/v2/rerank"), _RERANK),
}
