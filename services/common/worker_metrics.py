"""Prometheus metrics of the workers, read from their latest status at each scrape.

A worker's probe port exports that worker, and a gateway exports all. So that sums over gateways
are right, each exports its share of the fleet's totals, and only one the series of single workers.
"""

from collections.abc import Callable, Iterator
from typing import Protocol

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from baton.services.common.worker_snapshot import WorkerSnapshot

_SERVING = ("ready", "draining")
_LABELS = ["model_name", "worker", "role"]
# By field of `Load`.
_GAUGES = {
    "running": ("baton:worker_requests_running", "Sequences being computed."),
    "waiting": ("baton:worker_requests_waiting", "Requests queued, or waiting for KV."),
    "queued_tokens": ("baton:worker_queued_tokens", "Prompt tokens still to compute."),
    "blocks_total": ("baton:worker_pool_blocks", "Blocks in the KV pool."),
    "blocks_held": ("baton:worker_held_blocks", "Blocks held by requests or transfers."),
    "blocks_quarantined": ("baton:worker_quarantined_blocks", "Blocks of abandoned transfers."),
    "disk_bytes": ("baton:worker_disk_cache_bytes", "The size of the disk tier's folder."),
}
_COUNTERS = {
    "prefill_tokens": ("baton:worker_prefill_tokens", "Prompt tokens computed."),
    "generated_tokens": ("baton:worker_generated_tokens", "Tokens sampled."),
    "kv_bytes_received": ("baton:worker_kv_received_bytes", "KV received from other workers."),
    "disk_bytes_written": ("baton:worker_disk_written_bytes", "KV written to the disk tier."),
    "tower_runs": ("baton:worker_tower_runs", "Media items that went through the tower here."),
    "dropped_frames": ("baton:worker_dropped_frames", "Malformed frames dropped."),
    "dropped_log_lines": ("baton:worker_dropped_log_lines", "Log lines that nobody read in time."),
    "preemptions": ("vllm:num_preemptions", "Sequences preempted."),
    "draft_tokens": ("vllm:spec_decode_num_draft_tokens", "Tokens drafted."),
    "accepted_tokens": ("vllm:spec_decode_num_accepted_tokens", "Drafted tokens accepted."),
}
_TIERS = {
    "device": "device_hit_tokens",
    "host": "host_hit_tokens",
    "disk": "disk_hit_tokens",
    "peer": "borrowed_tokens",
}
_COUNTERS_BY_POSITION = {
    "drafted_by_position": ("baton:spec_decode_num_draft_tokens_per_pos", "Tokens drafted."),
    "accepted_by_position": ("vllm:spec_decode_num_accepted_tokens_per_pos", "Tokens accepted."),
}
_COUNTERS_BY_EXPERT = {"expert_tokens": ("baton:worker_expert_tokens", "Tokens sent to an expert.")}


class Peers(Protocol):
    """The processes that export the same workers."""

    count: int
    is_first: bool  # True in the one that exports the series of single workers


class WorkerCollector(Collector):
    def __init__(
        self, model: str, workers: Callable[[], list[WorkerSnapshot]], peers: Peers | None = None
    ) -> None:
        self._peers = peers
        self._model = model
        self._workers = workers

    def collect(self) -> Iterator[Metric]:
        workers = self._workers()
        yield from self._of_the_fleet([worker for worker in workers if worker.state in _SERVING])
        yield from self._of_each(workers if self._peers is None or self._peers.is_first else [])

    def _of_the_fleet(self, workers: list[WorkerSnapshot]) -> Iterator[Metric]:
        """The metrics of the whole fleet, with one series each.

        A Kubernetes inference gateway reads one value for an endpoint.
        """
        gateways = self._peers.count if self._peers else 1
        running = sum(worker.load.running for worker in workers) / gateways
        waiting = sum(worker.load.waiting for worker in workers) / gateways
        # In tokens, since block sizes may differ.
        held = sum(worker.load.blocks_held * worker.info.block_size for worker in workers)
        pool = sum(worker.load.blocks_total * worker.info.block_size for worker in workers)
        yield self._gauge("vllm:num_requests_running", "Running on all workers.", running)
        yield self._gauge("vllm:num_requests_waiting", "Waiting on all workers.", waiting)
        yield self._gauge("vllm:kv_cache_usage_perc", "Share of KV held.", held / max(pool, 1))
        if workers:
            size = min(worker.info.block_size for worker in workers)
            labels = {"block_size": str(size), "num_gpu_blocks": str(pool // size)}
            yield self._gauge("vllm:cache_config_info", "All KV pools together.", 1, **labels)

    def _gauge(self, name: str, meaning: str, value: float, **labels: str) -> Metric:
        gauge = GaugeMetricFamily(name, meaning, labels=["model_name", *labels])
        gauge.add_metric([self._model, *labels.values()], value)
        return gauge

    def _of_each(self, workers: list[WorkerSnapshot]) -> Iterator[Metric]:
        rows = [([self._model, worker.info.id, worker.info.role], worker) for worker in workers]
        ready = GaugeMetricFamily("baton:worker_ready", "1 if it takes requests.", labels=_LABELS)
        drafts = CounterMetricFamily("vllm:spec_decode_num_drafts", "Drafts made.", labels=_LABELS)
        hits = CounterMetricFamily(
            "baton:worker_cache_hit_tokens", "Prompt tokens found.", labels=[*_LABELS, "tier"]
        )
        for labels, worker in rows:
            for tier, field in _TIERS.items():
                hits.add_metric([*labels, tier], getattr(worker.load, field))
            ready.add_metric(labels, int(worker.state == "ready"))
            drafts.add_metric(labels, sum(worker.load.drafted_by_position[:1]))
        yield from (ready, drafts, hits)
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for field, (name, meaning) in table.items():
                family = kind(name, meaning, labels=_LABELS)
                for labels, worker in rows:
                    family.add_metric(labels, getattr(worker.load, field))
                yield family
        for label, table in (("position", _COUNTERS_BY_POSITION), ("expert", _COUNTERS_BY_EXPERT)):
            for field, (name, meaning) in table.items():
                counter = CounterMetricFamily(name, meaning, labels=[*_LABELS, label])
                for labels, worker in rows:
                    for index, count in enumerate(getattr(worker.load, field)):
                        counter.add_metric([*labels, str(index)], count)
                yield counter
