"""Checks that hosts can form one worker: they meet as its ranks would, and add up a tensor."""

import time
from collections.abc import Callable
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from baton.doctor.findings import Finding
from baton.engine.config import EngineConfig
from baton.engine.execution.device import choose_device
from baton.kv_transfer.connectors.nixl_agent import rdma_ports
from baton.proto.errors import SetupError
from baton.services.common.hosts import HostSettings
from baton.services.common.settings import ClusterSettings
from baton.services.worker.ranks.collectives import interface_of, open_process_group
from baton.services.worker.ranks.placement import place
from baton.services.worker.ranks.setup import installation_facts
from baton.services.worker.ranks.world import World

_TENSOR_BYTES, _ROUNDS = 2**25, 3


def check_hosts(
    cluster: ClusterSettings, hosts: HostSettings, show: Callable[[Finding], object]
) -> None:
    """Runs on all hosts at once, with one rank on each, and exits. A failure ends all of them."""
    placement = place(hosts, hosts.nnodes)
    cluster.check_listening(placement.master, "--master-addr")
    facts = {"the role": "doctor", **installation_facts(placement)}
    secret = cluster.secret(create=False)
    with World(placement, secret, facts, cluster.peer_timeout, replicas=hosts.nnodes) as world:
        world.meet()
        show(Finding("rendezvous", f"{hosts.nnodes} hosts with the same secret and versions"))
        own = _describe_interfaces(placement.own_address)
        for member, interfaces in zip(world.members, world.gather(own, str), strict=True):
            show(Finding(member.host, interfaces))
        device, timeout = (
            choose_device(EngineConfig(), 0),
            timedelta(seconds=placement.arrival_seconds),
        )
        try:
            open_process_group(world, device, "auto", timeout=timeout)
            show(_check_all_reduce(device))
        except RuntimeError as error:
            raise SetupError(
                f"the all-reduce has failed: {error}. Open all TCP ports between the hosts, and "
                "check NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME"
            ) from error


def _describe_interfaces(address: str) -> str:
    name = interface_of(address)
    link = psutil.net_if_stats()[name]
    speed = f"{link.speed / 1000:g} Gbit/s" if link.speed else "unknown speed"
    rdma = ", ".join(rdma_ports()) or "none"
    return (
        f"{name}, {speed}, MTU {link.mtu}; RDMA ports: {rdma}; cards: {torch.cuda.device_count()}"
    )


def _check_all_reduce(device: torch.device) -> Finding:
    size, times = dist.get_world_size(), []
    for _ in range(1 + _ROUNDS):  # the first also connects
        tensor = torch.full((_TENSOR_BYTES // 4,), dist.get_rank() + 1.0, device=device)
        tensor[0].item()  # waits for the device
        started = time.perf_counter()
        dist.all_reduce(tensor)
        tensor[0].item()
        times.append(time.perf_counter() - started)
        if not (tensor == size * (size + 1) / 2).all():
            raise SetupError("an all-reduce gave wrong sums: the network or a card is faulty")
    sent = _TENSOR_BYTES * 2 * (size - 1) / size  # by each rank, in a ring
    text = f"right over {dist.get_backend()}, {sent / min(times[1:]) / 1e9:.2f} GB/s from each host"
    return Finding("all-reduce", text)
