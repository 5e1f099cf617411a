"""All that a rank needs to start, and what of it the hosts of a worker must agree on."""

from dataclasses import dataclass, replace
from importlib import metadata

from baton import __version__
from baton.engine.config import EngineConfig
from baton.models.loading.hub import Checkpoint, fetch_checkpoint
from baton.models.loading.overrides import overridden
from baton.proto.control import WorkerRole
from baton.services.common.settings import ClusterSettings, WorkerSettings
from baton.services.worker.ranks.placement import Placement

# Of the engine's flags, only these may differ between hosts. The weights' identity covers a draft.
_OWN_FLAGS = ("device", "gpus", "threads", "draft_model")
_CLUSTER_FLAGS = ("hf_overrides", "namespace", "peer_timeout", "drain_timeout", "encrypt_kv")
_WORKER_FLAGS = ("kv_connector", "require_rdma", "distributed_backend")


@dataclass(frozen=True)
class RankSetup:
    """All that a rank needs to start.

    A child gets this through its pipe. A replica is the TP x PP ranks under one scheduler.
    """

    model: str
    role: WorkerRole
    cluster: ClusterSettings
    host_settings: WorkerSettings  # as given on this host
    engine: EngineConfig
    advertised_host: str
    placement: Placement
    world_secret: str | None = None  # guards the messages between the worker's processes
    store_file: str = ""  # through which torch's ranks meet, if they are one tree of processes

    @property
    def global_rank(self) -> int:
        return self.placement.rank

    @property
    def replica(self) -> int:
        return self.global_rank // self.engine.ranks

    @property
    def rank(self) -> int:
        """The rank within its replica. Rank 0 schedules, and the others follow it."""
        return self.global_rank % self.engine.ranks

    @property
    def settings(self) -> WorkerSettings:
        """The settings of this rank's replica, whose ports follow those of earlier replicas."""
        given, replica, ranks = self.host_settings, self.replica, self.engine.ranks
        return replace(
            given,
            port=given.port and given.port + replica * (ranks + 1),
            media_port=given.media_port and given.media_port + replica * ranks,
            probe_port=given.probe_port and given.probe_port + replica,
        )

    def fetch(self, *, weights: bool = True) -> Checkpoint:
        weights = weights and self.engine.load_format != "dummy"
        checkpoint = fetch_checkpoint(self.model, self.cluster.revision, weights=weights)
        return overridden(checkpoint, self.cluster.hf_overrides)

    def facts(self, checkpoint: Checkpoint) -> dict[str, str]:
        """What all hosts must agree on. MODEL is left out, since their folders may differ."""
        flags = {name: value for name, value in vars(self.engine).items() if name not in _OWN_FLAGS}
        flags |= {name: getattr(self.cluster, name) for name in _CLUSTER_FLAGS}
        flags |= {name: getattr(self.host_settings, name) for name in _WORKER_FLAGS}
        return {
            **installation_facts(self.placement),
            "the role": self.role,
            "the digest of the model's config.json": checkpoint.config_digest,
            **{f"--{name.replace('_', '-')}": str(value) for name, value in flags.items()},
        }


def installation_facts(placement: Placement) -> dict[str, str]:
    return {
        "Baton's version": __version__,
        "torch's version": metadata.version("torch"),
        "the number of ranks": str(placement.size),
        "the number of ranks on a host": str(placement.per_host),
    }
