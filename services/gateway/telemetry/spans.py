"""OpenTelemetry spans, made from a request's record once it has ended. Needs the extra `otel`."""

import os
from urllib.parse import urlsplit

import msgspec
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers

from baton.proto.errors import SetupError
from baton.services.gateway.telemetry.metrics import STAGES
from baton.services.gateway.telemetry.records import RequestRecord

EXPORT_SECONDS = 3
# OpenTelemetry's names for fields of the record. Any other field becomes `baton.FIELD`.
_STANDARD_NAMES = {
    "route": "http.route",
    "status": "http.response.status_code",
    "model": "gen_ai.request.model",
    "error": "error.type",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}


class SpanWriter:
    def __init__(self, endpoint: str, model: str) -> None:
        url = urlsplit(endpoint)
        if url.scheme not in ("http", "https") or not url.netloc:
            raise SetupError("--otlp-traces-endpoint must be the URL of a collector's HTTP port")
        if not url.path.strip("/"):
            endpoint = url._replace(path="/v1/traces").geturl()
        name = os.environ.get("OTEL_SERVICE_NAME", "baton")
        # Not the global provider: FastAPI would add spans of its own to that.
        self._provider = TracerProvider(resource=Resource.create({"service.name": name}))
        exporter = OTLPSpanExporter(endpoint, timeout=EXPORT_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer, self._model = self._provider.get_tracer("baton"), model

    def __call__(self, record: RequestRecord, headers: Headers) -> str:
        seconds = record.seconds
        end = _nanoseconds(record.ended)
        start = end - _nanoseconds(seconds["total"])
        attributes = {"gen_ai.request.model": self._model} | {
            _STANDARD_NAMES.get(name, f"baton.{name}"): value
            for name, value in msgspec.to_builtins(record).items()
            if name not in ("version", "seconds", "ended") and value is not None
        }
        parent = TraceContextTextMapPropagator().extract(headers)
        span = self._tracer.start_span(
            f"POST {record.route}", parent, SpanKind.SERVER, attributes, start_time=start
        )
        if record.status >= 500:
            span.set_status(StatusCode.ERROR)
        # Workers report durations and not clock times, so the stages are laid end to end.
        inside, at = set_span_in_context(span), start
        for stage in filter(seconds.__contains__, STAGES):
            child = self._tracer.start_span(stage, inside, start_time=at)
            child.end(at := min(at + _nanoseconds(seconds[stage]), end))
        if "first_token" in seconds:
            first = min(start + _nanoseconds(seconds["first_token"]), end)
            self._tracer.start_span("decode", inside, start_time=first).end(end)
        span.end(end)
        return format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        """Exports the spans that are still queued."""
        self._provider.shutdown()


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
