"""The metric that an autoscaler follows."""

from collections.abc import Callable, Iterator

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector


class BalanceCollector(Collector):
    def __init__(self, model: str, workers_needed: Callable[[], int | None]) -> None:
        self._model, self._workers_needed = model, workers_needed

    def collect(self) -> Iterator[Metric]:
        meaning = "The fewest workers that would meet the objectives under the present load."
        gauge = GaugeMetricFamily("baton:workers_needed", meaning, labels=["model_name"])
        if (needed := self._workers_needed()) is not None:
            gauge.add_metric([self._model], needed)
        yield gauge
