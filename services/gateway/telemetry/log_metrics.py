"""The Prometheus metric of log lines that were dropped, read at each scrape."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from baton.services.common import logs


class LogCollector(Collector):
    """Counts this gateway's dropped lines, and those of the `baton up` that relays its log."""

    def __init__(self, model: str) -> None:
        self._model = model

    def collect(self) -> Iterator[Metric]:
        counter = CounterMetricFamily(
            "baton:dropped_log_lines", "Log lines that nobody read in time.", labels=["model_name"]
        )
        counter.add_metric([self._model], logs.dropped_lines() + logs.launcher_dropped_lines())
        yield counter
