"""Whether a NIC can reach a GPU's memory. If not, UCX silently stages KV in host memory."""

import contextlib
import logging
import os
from pathlib import Path

from baton.kv_transfer.connectors.base import UnavailableError
from baton.kv_transfer.cuda_driver import DriverError, supports_dma_buf

# The files by which UCX recognises a kernel module for peer memory.
_PEER_MEMORY = [
    Path("/sys/kernel/mm/memory_peers/nv_mem/version"),
    Path("/sys/module/nvidia_peermem/version"),
    Path("/sys/module/nv_peer_mem/version"),
]

_log = logging.getLogger(__name__)


def check_gpudirect(card: int, required: bool) -> None:
    """Checks that a NIC can reach the card's memory. Call it before UCX starts.

    Raises `UnavailableError` if it cannot, and that is `required`.
    """
    if required:  # UCX then also passes over a NIC that cannot do its part
        os.environ["UCX_IB_GPU_DIRECT_RDMA"] = "yes"
    if any(path.exists() for path in _PEER_MEMORY):
        return
    with contextlib.suppress(DriverError):  # as from a driver that is older than dma-buf
        if supports_dma_buf(card):
            return
    problem = (
        "KV is staged in host memory, because a NIC reaches a GPU's only with the module "
        "nvidia-peermem or a driver that has dma-buf"
    )
    if required:
        raise UnavailableError(problem)
    _log.warning("%s", problem)
