"""Prometheus metrics of the requests that pass this gateway.

A metric has vLLM's name where it has vLLM's meaning, so that existing dashboards work.
"""

from collections.abc import Sequence
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from baton.proto.control import FinishReason, Stage
from baton.services.gateway.request import Delta
from baton.services.gateway.telemetry.records import RequestTrace

STAGES = ("tokenize", "route", *get_args(Stage))  # before the first token, in order

_GAP_BUCKETS = (0.002, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_WAIT_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_STAGE_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, *_WAIT_BUCKETS[:-2])
_TOKEN_BUCKETS = tuple(4**power for power in range(10))

# Each `model_name` costs some 300 series, which stay until the gateway exits.
MAX_LABELLED_MODELS = 64
OTHER_ADAPTERS = "(other adapters)"


class Metrics:
    """The series of the model and of each adapter that has had a request, by `model_name`."""

    def __init__(self, model: str) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._families = _Families(self.registry)
        self.base = ModelMetrics(model, self._families)
        self._by_name = {model: self.base}

    def of(self, name: str) -> "ModelMetrics":
        """The series for a model or adapter. Past the limit, new adapters share one set."""
        if name not in self._by_name and len(self._by_name) >= MAX_LABELLED_MODELS:
            name = OTHER_ADAPTERS
        if name not in self._by_name:
            self._by_name[name] = ModelMetrics(name, self._families)
        return self._by_name[name]


class _Families:
    """Registers each metric once, however many models have a series in it."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self._counters: dict[str, Counter] = {}
        self._histograms: dict[str, Histogram] = {}

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        if name not in self._counters:
            self._counters[name] = Counter(
                name, meaning, ["model_name", *labels], registry=self._registry
            )
        return self._counters[name]

    def histogram(
        self, name: str, meaning: str, buckets: Sequence[float], *labels: str
    ) -> Histogram:
        if name not in self._histograms:
            self._histograms[name] = Histogram(
                name, meaning, ["model_name", *labels], registry=self._registry, buckets=buckets
            )
        return self._histograms[name]


class ModelMetrics:
    """The series of one `model_name`."""

    def __init__(self, model: str, families: _Families) -> None:
        counter = families.counter

        def histogram(name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
            return families.histogram(name, meaning, buckets).labels(model)

        self._model = model
        self._http = counter("baton:http_requests", "HTTP requests.", "route", "status")
        finished = counter("vllm:request_success", "Finished choices.", "finished_reason")
        self.finished = {why: finished.labels(model, why) for why in get_args(FinishReason)}
        self.generated = counter("vllm:generation_tokens", "Output tokens.").labels(model)
        self._prompted = counter("vllm:prompt_tokens", "Prompt tokens.").labels(model)
        self._queries = counter("vllm:prefix_cache_queries", "Tokens looked up.").labels(model)
        self._hits = counter("vllm:prefix_cache_hits", "Tokens nobody computed.").labels(model)
        self._prompt_length = histogram(
            "vllm:request_prompt_tokens", "Tokens of a prompt.", _TOKEN_BUCKETS
        )
        self.output_length = histogram(
            "vllm:request_generation_tokens", "Tokens of a finished choice.", _TOKEN_BUCKETS
        )
        self.first_token = histogram(
            "vllm:time_to_first_token_seconds", "Arrival to a choice's first token.", _WAIT_BUCKETS
        )
        self.latency = histogram(
            "vllm:e2e_request_latency_seconds", "Arrival to a choice's last token.", _WAIT_BUCKETS
        )
        self.gap = histogram(
            "vllm:inter_token_latency_seconds", "Between two outputs of a choice.", _GAP_BUCKETS
        )
        self.token_time = histogram(
            "vllm:request_time_per_output_token_seconds",
            "A choice's mean time for a token after its first.",
            _GAP_BUCKETS,
        )
        self._queue_time = histogram(
            "vllm:request_queue_time_seconds", "Waiting for blocks and a turn.", _WAIT_BUCKETS
        )
        self._prefill_time = histogram(
            "vllm:request_prefill_time_seconds", "Computing the prompt.", _WAIT_BUCKETS
        )
        self.decode_time = histogram(
            "vllm:request_decode_time_seconds", "A choice's first token to its last.", _WAIT_BUCKETS
        )
        stages = families.histogram(
            "baton:request_stage_seconds",
            "A request's time in each stage before its first token.",
            _STAGE_BUCKETS,
            "stage",
        )
        self._stages = {stage: stages.labels(model, stage) for stage in STAGES}
        self._routes = counter("baton:routes", "Requests, by the reason for the route.", "reason")
        self._failovers = counter("baton:failovers", "Jobs lost and continued.").labels(model)
        self._migrations = counter("baton:migrations", "Choices moved with KV.").labels(model)

    def count_run(self, trace: RequestTrace) -> None:
        for stage, seconds in trace.seconds.items():
            if stage in self._stages:
                self._stages[stage].observe(seconds)
        if "compute" in (spent := trace.seconds):
            self._queue_time.observe(spent.get("blocks", 0) + spent.get("queue", 0))
            self._prefill_time.observe(spent["compute"])
        if trace.reason:
            self._routes.labels(self._model, trace.reason).inc()
        self._failovers.inc(trace.failovers)
        self._migrations.inc(trace.migrations)

    def count_http(self, route: str, status: int) -> None:
        self._http.labels(self._model, route, status).inc()

    def count_prompt(self, tokens: int, cached: int) -> None:
        self._prompted.inc(tokens)
        self._prompt_length.observe(tokens)
        self._queries.inc(tokens)
        self._hits.inc(cached)

    def meter(self, arrived: float) -> "ChoiceMeter":
        return ChoiceMeter(self, arrived)


class ChoiceMeter:
    """Records the token counts and latencies of one choice."""

    def __init__(self, metrics: ModelMetrics, arrived: float) -> None:
        self._metrics = metrics
        self._arrived = self._first = self._last = arrived

    def record(self, delta: Delta, now: float) -> None:
        metrics = self._metrics
        metrics.generated.inc(len(delta.tokens))
        if delta.position == 0:
            self._first = now
            metrics.first_token.observe(now - self._arrived)
        else:
            metrics.gap.observe(now - self._last)
        self._last = now
        if delta.finish:
            tokens = delta.position + len(delta.tokens)
            metrics.finished[delta.finish].inc()
            metrics.output_length.observe(tokens)
            metrics.latency.observe(now - self._arrived)
            metrics.decode_time.observe(now - self._first)
            if tokens > 1:
                metrics.token_time.observe((now - self._first) / (tokens - 1))
