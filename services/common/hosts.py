"""The flags that spread one worker over several hosts."""

from dataclasses import dataclass
from typing import Annotated

from baton.proto.errors import SetupError

TORCHRUN_VARIABLE = "TORCHELASTIC_RUN_ID"  # torchrun sets it for each process that it starts


@dataclass(frozen=True, kw_only=True)
class HostSettings:
    nnodes: Annotated[int, "Hosts that share this worker's ranks equally."] = 1
    node_rank: Annotated[int, "This host's number among them, from 0."] = 0
    master_addr: Annotated[str | None, "The address of host 0, where the hosts meet."] = None
    master_port: Annotated[int, "The port at which they meet."] = 29501
    distributed_timeout_seconds: Annotated[float, "How long to wait for the other hosts."] = 600.0

    def __post_init__(self) -> None:
        if self.nnodes < 1:
            raise SetupError(f"--nnodes must be at least 1, not {self.nnodes}")
        if not 0 <= self.node_rank < self.nnodes:
            raise SetupError(f"--node-rank must be from 0 to {self.nnodes - 1} with this --nnodes")
        if self.nnodes > 1 and not self.master_addr:
            raise SetupError("--nnodes needs --master-addr, the address of host 0")
        if not 0 < self.master_port < 2**16:
            raise SetupError(f"--master-port must be from 1 to 65535, not {self.master_port}")
        if not 0 < self.distributed_timeout_seconds < 1e6:
            raise SetupError("--distributed-timeout-seconds must be above 0 and below a million")
