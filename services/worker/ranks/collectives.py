"""Joins torch's process group over all ranks of a worker. Only tensors ever pass through it."""

import ipaddress
import logging
import os
import socket
from dataclasses import replace
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store, TCPStore

from baton.engine.config import EngineConfig
from baton.engine.execution.device import choose_device, choose_dtype
from baton.engine.execution.loading import read_spec
from baton.models.parallel import Shard
from baton.models.small_all_reduce import SmallAllReduce, SymmetricReducer, choose_small_all_reduce
from baton.proto.errors import SetupError
from baton.services.worker.ranks.setup import RankSetup
from baton.services.worker.ranks.world import WAIT_SECONDS, World

COLLECTIVE_TIMEOUT = timedelta(seconds=WAIT_SECONDS)

_log = logging.getLogger(__name__)


def join_ranks(setup: RankSetup, world: World) -> tuple[EngineConfig, Shard]:
    """Returns this rank's config, with its card, cores and memory, and its shard."""
    config, placement = setup.engine, setup.placement
    device = choose_device(config, placement.rank if config.gpus else placement.local_rank)
    devices = open_process_group(
        world, device, setup.settings.distributed_backend, setup.store_file
    )
    sizes = config.tensor_parallel_size, config.pipeline_parallel_size, config.data_parallel_size
    shard = Shard.join(placement.rank, *sizes, COLLECTIVE_TIMEOUT)
    first = placement.rank - placement.local_rank
    neighbours = devices[first : first + placement.per_host]
    _log.info("%d ranks have joined over %s", placement.size, dist.get_backend())
    if config.enable_torch_symm_mem and shard.size > 1:
        shard = replace(shard, small=_try_symmetric_memory(setup, shard, devices))
    threads = max((config.threads or torch.get_num_threads()) // placement.per_host, 1)
    memory = config.gpu_memory_utilization / neighbours.count(device)
    config = replace(config, threads=threads, gpu_memory_utilization=memory)
    if device.type == "cuda":  # by global rank; this host need not have another host's cards
        cards = [neighbours[rank % placement.per_host].index for rank in range(placement.size)]
        config = replace(config, device="cuda", gpus=",".join(map(str, cards)))
    return config, shard


def _try_symmetric_memory(
    setup: RankSetup, shard: Shard, devices: list[torch.device]
) -> SmallAllReduce | None:
    first, per_host = setup.global_rank - shard.rank, setup.placement.per_host
    stage, device = range(first, first + shard.size), devices[setup.global_rank]
    is_on_one_host = len({rank // per_host for rank in stage}) == 1
    has_own_cards = len({devices[rank] for rank in stage}) == shard.size
    if not (is_on_one_host and has_own_cards and dist.get_backend() == "nccl"):
        _log.warning("symmetric memory is not used: it needs a card for each rank, on one host")
        return None
    dtype = choose_dtype(setup.engine, read_spec(setup.fetch(), setup.engine), device)
    group = shard.group or shard.world
    assert group is not None
    return choose_small_all_reduce(SymmetricReducer, group, device, dtype)


def open_process_group(
    world: World,
    device: torch.device,
    backend: str,
    store_file: str = "",
    timeout: timedelta = COLLECTIVE_TIMEOUT,
) -> list[torch.device]:
    """Makes the default group, and returns each rank's device on its own host."""
    placement = world.placement
    world.agree({"the kind of device": device.type})
    devices = [torch.device(name) for name in world.gather(str(device), str)]
    cards = {(rank // placement.per_host, each) for rank, each in enumerate(devices)}
    shares_cards = len(cards) < placement.size
    if backend == "auto":
        backend = "nccl" if device.type == "cuda" and not shares_cards else "gloo"
    if backend == "nccl":
        if device.type != "cuda":
            raise SetupError("--distributed-backend nccl needs a GPU")
        torch.cuda.set_device(device)
        if shares_cards:  # NCCL refuses that, unless it takes the ranks for separate hosts
            os.environ.update(NCCL_HOSTID=f"baton-{placement.rank}", NCCL_IB_DISABLE="1")
    interface = interface_of(placement.own_address)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # without "=" it is a prefix
    dist.init_process_group(
        backend,
        init_method=f"file://{store_file}" if store_file else None,
        store=None if store_file else _tcp_store(world, timeout),
        rank=placement.rank,
        world_size=placement.size,
        timeout=timeout,
    )
    return devices


def interface_of(address: str) -> str:
    """The name of the network interface that has `address`."""
    if ipaddress.ip_address(address).is_loopback:  # all of 127/8 is, but only one is listed
        address = "127.0.0.1"
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    raise SetupError(f"no network interface here has the address {address}")


def _tcp_store(world: World, timeout: timedelta) -> Store:
    """Opens the `TCPStore` at which the ranks meet.

    Rank 0 binds its socket itself, because torch would listen on every interface.
    """
    master, port, descriptor = world.placement.master, 0, None
    if world.rank == 0:
        family = socket.AF_INET6 if ":" in master else socket.AF_INET
        listener = socket.create_server((master, 0), family=family)
        port, descriptor = listener.getsockname()[1], listener.detach()
    return TCPStore(
        master,
        world.gather(port, int)[0],
        is_master=world.rank == 0,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=descriptor,
    )
