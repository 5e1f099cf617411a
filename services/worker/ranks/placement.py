"""Where a process stands among all ranks of its worker, from the flags or from torchrun."""

import os
import socket
import time
from dataclasses import dataclass

from baton.proto.errors import SetupError
from baton.services.common.hosts import TORCHRUN_VARIABLE, HostSettings

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Placement:
    """Where a process stands among all ranks of its worker.

    Hosts hold equally many ranks, in order. The defaults describe a worker on one host.
    """

    size: int = 1
    per_host: int = 1
    rank: int = 0  # global
    spawned: int = 1  # ranks in a tree of processes: `per_host`, or 1 under torchrun
    master: str = LOOPBACK
    master_port: int = 0
    own_address: str = LOOPBACK  # on the way to `master`
    arrival_seconds: float = HostSettings.distributed_timeout_seconds

    @property
    def local_rank(self) -> int:
        return self.rank % self.per_host

    @property
    def is_one_tree(self) -> bool:
        """True if rank 0 starts all other ranks as its children."""
        return self.spawned == self.size

    @property
    def parent(self) -> int | None:
        """The rank that has started this process, if any has."""
        return self.rank - offset if (offset := self.rank % self.spawned) else None

    @property
    def children(self) -> range:
        return range(self.rank + 1, self.rank + self.spawned) if self.parent is None else range(0)

    @property
    def host_name(self) -> str:
        return f"host {self.rank // self.per_host} ({socket.gethostname()} at {self.own_address})"


def place(hosts: HostSettings, size: int) -> Placement:
    """The place of a process that an operator or torchrun has started, among `size` ranks."""
    master = hosts.master_addr
    if TORCHRUN_VARIABLE in os.environ and size > 1:
        rank, started, per_host = (
            int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
        )
        if started != size:
            raise SetupError(
                f"torchrun starts {started} processes, but the flags ask for {size} ranks. If it "
                f"has started this one's parent instead, unset {TORCHRUN_VARIABLE}"
            )
        spawned = 1
        master = master or (LOOPBACK if per_host == size else os.environ["MASTER_ADDR"])
    elif size % hosts.nnodes:
        raise SetupError(f"--nnodes {hosts.nnodes} does not divide this worker's {size} ranks")
    else:
        spawned = per_host = size // hosts.nnodes
        rank = hosts.node_rank * per_host
    seconds = hosts.distributed_timeout_seconds
    if spawned == size:
        return Placement(size, per_host, rank, spawned, arrival_seconds=seconds)
    master, own = _route(str(master), seconds)
    own = own if rank >= per_host else master
    return Placement(size, per_host, rank, spawned, master, hosts.master_port, own, seconds)


def _route(master: str, seconds: float) -> tuple[str, str]:
    """The numeric address of `master`, and this host's own on the way there."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            family, *_, address = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(address)  # this sends nothing
                return str(address[0]), probe.getsockname()[0]
        except (OSError, UnicodeError) as error:
            # Kubernetes publishes a pod's name some time after the pod has started.
            if not isinstance(error, socket.gaierror) or time.monotonic() > deadline:
                raise SetupError(f"cannot find --master-addr {master}: {error}") from error
        time.sleep(1)
