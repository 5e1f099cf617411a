"""A worker's state and load at one moment, for metrics and the admin routes."""

from dataclasses import dataclass

from baton.proto.control import AdapterUse, Load
from baton.proto.directory import WorkerInfo


@dataclass(frozen=True)
class WorkerSnapshot:
    info: WorkerInfo
    state: str  # ready, standby, draining, stalled, stopping or unreachable
    load: Load
    adapters: list[str] | None = None  # digests of the loaded LoRA adapters; None without LoRA
    adapter_use: AdapterUse | None = None
