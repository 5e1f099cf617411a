"""Each connector beside its raw link, between two processes of this host.

    python -m benchmarks.connectors [--device cuda] [--tokens N] [--rounds N] [CONNECTOR ...]

A connector moves one prompt's KV, at Llama-3-8B's shape in bfloat16, between shuffled blocks, from
its `Send` until both sides know that all has arrived. Its raw link moves as many bytes between two
flat buffers. The two take turns, and each figure is the median of the rounds.

A worker gives its `Send` while the step still runs, which hides asking for blocks and launching the
copy. So `cuda-ipc` has a second figure, timed from the end of a stand-in step: a kernel that only
waits, and marks no progress, so that all of the KV leaves after it.
"""

import argparse
import multiprocessing
import os
import socket
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from baton.kernels.backend import kernels_for
from baton.kernels.state.cache import Cache
from baton.kernels.state.pool_layout import PoolLayout, StateShard
from baton.kv_transfer.connectors.base import Options
from baton.kv_transfer.connectors.nixl import choose_transport
from baton.kv_transfer.connectors.nixl_agent import Agent
from baton.kv_transfer.pool import Pool
from baton.kv_transfer.port import Port, data_socket
from baton.proto.errors import SetupError
from baton.proto.kv import Destination, Endpoint, StateLayout
from baton.proto.ranks import Arrived, Event, Expect, Send, Sent

LAYOUT = StateLayout("target", layers=32, planes=2, heads=8, head_dim=128, dtype="bfloat16")
BLOCK_SIZE, SECONDS = 16, 60
STEP_CYCLES = 50_000_000  # about 30 ms
WAYS = ["zmq", "zmq-encrypted", "shm", "cuda-ipc", "nixl"]
SECRET = "of this benchmark, on loopback"


class Side:
    """One process's pool. The receiver's methods are called through a pipe."""

    def __init__(self, device: str, tokens: int, seed: int) -> None:
        torch.set_num_threads(1)
        where = torch.device("cuda:0" if device == "cuda" else device)
        cache = Cache(PoolLayout((StateShard(LAYOUT, range(LAYOUT.heads)),), BLOCK_SIZE), where)
        cache.allocate(tokens // BLOCK_SIZE)
        self.pool, self.tokens = Pool(cache, kernels_for(where)), tokens
        self.kv = cache.tensors[0].view(torch.int32).zero_()
        self.blocks = (np.random.default_rng(seed).permutation(cache.layout.num_slabs) + 1).tolist()
        self.flat = np.ones(cache.layout.num_slabs * cache.layout.slab_bytes, np.uint8)
        self.events: SimpleQueue[tuple[float, Event]] = SimpleQueue()

    def open_port(self, way: str) -> Endpoint:
        encrypt = way.endswith("-encrypted")
        listener = data_socket(SECRET if encrypt else None)
        self.options = Options(
            address=f"tcp://127.0.0.1:{listener.bind_to_random_port('tcp://127.0.0.1')}",
            connector=way.removesuffix("-encrypted"),
            timeout=SECONDS,
            secret=SECRET,
            encrypt=encrypt,
        )
        self.port = Port(self.pool, listener, self.options, 0, self.note)
        self.kv.zero_()
        self.settle()
        return self.port.endpoint

    def note(self, event: Event) -> None:
        self.events.put((time.perf_counter(), event))  # a host's processes share this clock

    def expect(self, job: int) -> None:
        self.port.execute(Expect(job, 0, self.tokens, self.blocks))
        self.arrival(job, 0)

    def arrival(self, job: int, end: int) -> float:
        """The time at which this side had the tokens before `end`."""
        while True:
            when, event = self.events.get(timeout=SECONDS)
            if isinstance(event, Arrived) and (event.job, event.end) == (job, end):
                return when

    def sums(self) -> list[int]:
        """The sum of each block's bytes, in the prompt's order, to check a transfer."""
        return self.kv.sum((0, 1, 3, 4, 5), dtype=torch.int32)[self.blocks].tolist()

    def settle(self) -> None:
        if self.pool.on_gpu:
            torch.cuda.synchronize()

    def dial(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))

    def drain(self) -> None:
        assert self.socket.recv_into(self.flat.data, 0, socket.MSG_WAITALL) == len(self.flat)

    def open_agent(self) -> tuple[bytes, int]:
        self.agent = Agent(*choose_transport(self.options), [self.kv])
        return self.agent.metadata, self.kv.data_ptr()


def _receive(pipe: Connection, device: str, tokens: int) -> None:
    side = Side(device, tokens, seed=1)
    while message := pipe.recv():
        pipe.send(getattr(side, message[0])(*message[1:]))
    os._exit(0)


class Bench:
    def __init__(self, device: str, tokens: int) -> None:
        processes = multiprocessing.get_context("spawn")
        self.pipe, theirs = processes.Pipe()
        processes.Process(target=_receive, args=(theirs, device, tokens), daemon=True).start()
        theirs.close()
        self.own, self.job = Side(device, tokens, seed=0), 0

    def remote(self, *message: object) -> Any:
        self.pipe.send(message)
        return self.pipe.recv()

    def compare(self, way: str, rounds: int) -> None:
        own = self.own
        if way == "shm" and own.kv.is_cuda:
            raise SetupError("it is for CPU pools")
        own.open_port(way)
        there = Destination((self.remote("open_port", way),), 0, "", (LAYOUT,))
        own.kv.random_()
        own.settle()
        link, raw = self.raw_link(own.options.connector)
        timers = {"raw": lambda: _seconds(raw), "from Send": lambda: self.hand_over(there, False)}
        if way == "cuda-ipc":
            timers["from the step's end"] = lambda: self.hand_over(there, True)
        # The first round connects, and touches the pages.
        times = [[timer() for timer in timers.values()] for _ in range(1 + rounds)][1:]
        assert self.remote("sums") == own.sums(), "the KV arrived changed"
        plain, *ours = map(statistics.median, zip(*times, strict=True))
        gb = len(own.flat) / 1e9
        for label, seconds in zip(list(timers)[1:], ours, strict=True):
            print(
                f"{way:14}{label:20}{1000 * seconds:8.2f} ms {gb / seconds:8.2f} GB/s "
                f"{plain / seconds:5.0%} of {link} ({gb / plain:.2f} GB/s)",
                flush=True,
            )

    def hand_over(self, there: Destination, behind_step: bool) -> float:
        """Times a transfer of one `Send`, as when a worker moves a step's KV or lends a prefix."""
        own = self.own
        self.job += 1
        self.remote("expect", self.job)
        if behind_step:
            torch.cuda._sleep(STEP_CYCLES)
        started = time.perf_counter()
        own.port.execute(Send(self.job, 0, own.tokens, own.blocks, there, (own.port.endpoint,)))
        if behind_step:
            torch.cuda.current_stream().synchronize()  # the step's stream, not the copy's
            started = time.perf_counter()
        ended, sent = own.events.get(timeout=SECONDS)
        assert isinstance(sent, Sent)
        assert sent.error is None, sent.error
        arrived: float = self.remote("arrival", self.job, own.tokens)
        return max(ended, arrived) - started

    def raw_link(self, connector: str) -> tuple[str, Callable[[], object]]:
        own, size = self.own, len(self.own.flat)
        if connector == "shm":
            copy = np.empty_like(own.flat)
            return "a copy in host memory", lambda: np.copyto(copy, own.flat)
        if connector == "cuda-ipc":
            source, target = torch.zeros(2, size, dtype=torch.uint8, device=own.kv.device)
            return "a copy on the device", lambda: (target.copy_(source), own.settle())
        if connector == "nixl":
            own.open_agent()
            metadata, address = self.remote("open_agent")
            span = np.array([[own.kv.data_ptr(), address, size]])
            write = own.agent.prepare(own.agent.add_peer(metadata), own.agent.gpu, span)
            return f"one NIXL write over {own.agent.transport}", lambda: write.run(SECONDS)
        with socket.create_server(("127.0.0.1", 0)) as server:
            self.remote("dial", server.getsockname()[1])
            connection, _ = server.accept()

        def through_socket() -> None:
            self.pipe.send(("drain",))
            connection.sendall(own.flat.data)
            self.pipe.recv()

        return "a plain socket", through_socket


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ways", nargs="*", metavar="CONNECTOR", help=", ".join(WAYS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.ways) - set(WAYS):
        parser.error(f"there is no connector {unknown.pop()}")
    if arguments.tokens < BLOCK_SIZE or arguments.tokens % BLOCK_SIZE or arguments.rounds < 1:
        parser.error(f"--tokens must be whole blocks of {BLOCK_SIZE}, and --rounds at least 1")
    bench = Bench(arguments.device, arguments.tokens)
    print(f"{arguments.tokens} tokens, {len(bench.own.flat) / 2**20:.0f} MiB, {arguments.device}")
    for way in arguments.ways or WAYS:
        try:
            bench.compare(way, arguments.rounds)
        except SetupError as error:
            print(f"{way:14}not run: {error}", flush=True)
    bench.pipe.send(None)
    os._exit(0)  # as a worker does: the ports' threads never end


if __name__ == "__main__":
    main()
