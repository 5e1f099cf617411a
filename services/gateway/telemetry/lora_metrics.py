"""`vllm:lora_requests_info`, by which a Kubernetes inference gateway finds loaded adapters.

It is read from the workers' status, so gateways that share a port all report the same.
"""

import time
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from baton.proto.sampling import Adapter
from baton.services.common.worker_snapshot import WorkerSnapshot

_LABELS = ["model_name", "max_lora", "running_lora_adapters", "waiting_lora_adapters"]


class AdapterCollector(Collector):
    def __init__(
        self,
        model: str,
        workers: Callable[[], list[WorkerSnapshot]],
        adapters: Mapping[str, Adapter],
    ) -> None:
        self._model, self._workers, self._adapters = model, workers, adapters

    def collect(self) -> Iterator[Metric]:
        gauge = GaugeMetricFamily("vllm:lora_requests_info", "Adapters in use.", labels=_LABELS)
        if uses := [worker.adapter_use for worker in self._workers() if worker.adapter_use]:
            slots = min(use.slots for use in uses)
            running = self._names({digest for use in uses for digest in use.running})
            waiting = self._names({digest for use in uses for digest in use.waiting})
            # The value is the time, as in vLLM, since readers take the series with the highest.
            gauge.add_metric([self._model, str(slots), running, waiting], time.time())
        yield gauge

    def _names(self, digests: set[str]) -> str:
        return ",".join(name for name, each in self._adapters.items() if each.digest in digests)
