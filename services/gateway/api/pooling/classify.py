"""vLLM's /classify."""

from msgspec import Struct

from baton.services.gateway.api.pooling.inputs import InputFields, input_request
from baton.services.gateway.api.pooling.vectors import (
    Matrix,
    PoolingAnswer,
    answer_fields,
    read_vectors,
)
from baton.services.gateway.http.bodies import convert
from baton.services.gateway.http.lazy_json import LazyArray, lazy_map
from baton.services.gateway.request import Delta, Json, TextRequest
from baton.services.gateway.run import Run


def parse_classify(fields: Json) -> tuple[InputFields, TextRequest]:
    body = convert(fields, InputFields)
    return body, input_request(fields, body, "classify")


class Classification(Struct):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Classifications(PoolingAnswer, kw_only=True):
    data: LazyArray[Classification]


class ClassifyFormatter:
    def __init__(self, run: Run, body: InputFields) -> None:
        self._run, self._body = run, body

    def response(self, choices: list[Delta]) -> Classifications:
        def item(index: int, row: Matrix) -> Classification:
            return Classification(index, labels[row.argmax()], row.tolist(), len(row))

        rows = list(read_vectors(self._run, self._body.use_activation))
        labels = self._run.config.labels
        data = lazy_map(item, range(len(rows)), rows)
        return Classifications(data=data, **answer_fields(self._run, "classify"))
