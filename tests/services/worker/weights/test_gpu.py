"""Updates by CUDA IPC and by NCCL, and sleep, on one card."""

import ctypes
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from baton.services.worker.weights.groups import _NcclId
from baton.trainer import WeightSender
from tests.services.worker.weights.support import ask, command, expected, tensors_in, tokens
from tests.support.cluster import Cluster

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
FLAGS = ("--device", "cuda", "--dtype", "float32", "--gpu-memory-utilization", 0.2)


def on_card(folder):
    return {name: tensor.cuda() for name, tensor in tensors_in(folder).items()}


def test_cuda_ipc_and_sleep(old, new):
    with Cluster(old) as cluster:
        for role in ("prefill", "decode"):
            cluster.add_worker(role, *FLAGS, "--enable-sleep-mode")
        cluster.wait_ready()
        sender, allocated = WeightSender(cluster.url, ipc=True), torch.cuda.memory_allocated()
        sender.send(on_card(new).items())
        assert tokens(ask(cluster)) == expected(new)
        torch.cuda.ipc_collect()
        assert torch.cuda.memory_allocated() == allocated  # the workers have let go of them

        awake, total = torch.cuda.mem_get_info()
        command(cluster, "/sleep?level=1")
        assert torch.cuda.mem_get_info()[0] - awake > 0.25 * total
        command(cluster, "/wake_up")
        assert tokens(ask(cluster)) == expected(new)

        command(cluster, "/sleep?level=2")
        command(cluster, "/wake_up?tags=weights")
        sender.send(on_card(old).items())
        command(cluster, "/wake_up?tags=kv_cache")
        assert tokens(ask(cluster)) == expected(old)


def test_nccl_as_vllms_trainer_side_uses_it(old, new, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    monkeypatch.setenv("NCCL_HOSTID", "worker")  # NCCL takes ranks on one card only from two hosts
    with Cluster(old) as cluster, ThreadPoolExecutor(1) as pool:
        cluster.add_worker("both", *FLAGS)
        cluster.wait_ready()
        monkeypatch.setenv("NCCL_HOSTID", "trainer")
        nccl, comm, unique_id = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p(), _NcclId()

        def collective(function, tensor, *kind):
            data, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
            torch.cuda.synchronize()
            assert function(data, data, count, *kind, comm, None) == 0
            torch.cuda.synchronize()

        listener = socket.create_server(("127.0.0.1", 0))
        port, named = listener.getsockname()[1], on_card(new)
        info = {"master_address": "127.0.0.1", "master_port": port, "world_size": 2, "packed": True}
        call = pool.submit(command, cluster, "/init_weight_transfer_engine", init_info=info)
        store = dist.TCPStore("127.0.0.1", port, 2, True, master_listen_fd=listener.detach())
        assert nccl.ncclGetUniqueId(ctypes.byref(unique_id)) == 0
        store.set("broadcast_from/0/0", pickle.dumps(unique_id))
        assert nccl.ncclCommInitRank(ctypes.byref(comm), 2, unique_id, 0) == 0
        collective(nccl.ncclAllReduce, torch.zeros(1, device="cuda"), 7, 0)
        call.result()

        info = {"names": list(named), "dtype_names": ["float32"] * len(named)}
        info["shapes"] = [list(each.shape) for each in named.values()]
        command(cluster, "/start_weight_update")
        call = pool.submit(command, cluster, "/update_weights", update_info=info)
        packed = torch.cat([each.view(-1).view(torch.uint8) for each in named.values()])
        collective(nccl.ncclBroadcast, packed, 1, 0)
        call.result()
        command(cluster, "/finish_weight_update")
        nccl.ncclCommAbort(comm)
        assert tokens(ask(cluster)) == expected(new)
