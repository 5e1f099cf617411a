"""Ports in processes of their own, with no model: a test plays the engines on both sides."""

import importlib.util
import itertools
import logging
import multiprocessing
import os
import signal
import threading
import time
from dataclasses import dataclass, replace
from queue import SimpleQueue

import numpy as np
import psutil
import pytest
import torch

from baton.kernels.backend import kernels_for
from baton.kernels.state.cache import Cache
from baton.kernels.state.pool_layout import PoolLayout, StateShard
from baton.kernels.state.progress import Milestone
from baton.kv_transfer.channel import Channel
from baton.kv_transfer.connectors.base import Options
from baton.kv_transfer.plan import Region
from baton.kv_transfer.pool import Pool
from baton.kv_transfer.port import Port, data_socket
from baton.models.parallel import Shard
from baton.proto.kv import Destination, StateLayout
from baton.proto.ranks import Arrived, Expect, Send, Sent

SECONDS = 240  # for anything that must happen; the emulated RDMA host is slow
BLOCKS = 24
QUERY_HEADS = 24
KV = StateLayout("target", 3, 2, 2, 8, "float32")

needs_nixl = pytest.mark.skipif(not importlib.util.find_spec("nixl"), reason="needs the rdma extra")

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([__name__])  # so importing this must not touch CUDA


@dataclass(frozen=True, kw_only=True)
class Setup:
    connector: str
    device: str = "cpu"
    block_size: int = 16
    blocks: int = BLOCKS
    layout: tuple[StateLayout, ...] = (KV,)
    timeout: float = SECONDS
    secret: str | None = None
    encrypt: bool = False
    require_rdma: bool = False
    prepare: object = None  # called first, in the rank's process


class _Moment(threading.Event):
    """Stands in for a CUDA event."""

    query, synchronize = threading.Event.is_set, threading.Event.wait


class _Host(logging.Handler):
    """What runs in a rank's process."""

    def __init__(self, setup, shard, seed, pipe):
        super().__init__()
        self._pipe, self._writing = pipe, threading.Lock()
        logging.getLogger("baton").setLevel("INFO")
        logging.getLogger("baton").addHandler(self)
        torch.set_num_threads(1)
        if setup.prepare:
            setup.prepare()
        device = torch.device(setup.device)
        groups = [
            StateShard(each, shard.heads(QUERY_HEADS, each.heads).kv, shard.layers(each.layers))
            for each in setup.layout
        ]
        groups[0] = groups[0]._replace(writers=tuple(groups[0].layers))
        layout = PoolLayout(tuple(groups), setup.block_size, setup.blocks)
        self._cache = cache = Cache(layout, device)
        pool = Pool(cache, kernels_for(device))
        for index, group in enumerate(groups):
            # Ranks that hold the same head hold the same values.
            for head in group.heads:
                own = pool.view(Region(index, group.layers, range(head, head + 1))).view(
                    torch.uint8
                )
                noise = np.random.default_rng([seed, index, head, shard.stage]).bytes(own.numel())
                own.copy_(torch.frombuffer(bytearray(noise), dtype=torch.uint8).view(own.shape))
        socket = data_socket(setup.secret if setup.encrypt else None)
        options = Options(
            address=f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}",
            connector=setup.connector,
            timeout=setup.timeout,
            secret=setup.secret,
            encrypt=setup.encrypt,
            require_rdma=setup.require_rdma,
        )
        self.port = Port(
            pool, socket, options, shard.process, lambda event: self.say("event", event)
        )

    def say(self, *message):
        with self._writing:
            self._pipe.send(message)

    def emit(self, record):
        self.say("log", record.getMessage())

    def contents(self):
        return [tensor.view(torch.uint8).cpu().numpy().copy() for tensor in self._cache.tensors]

    def launch_slow_step(self):
        """It changes the whole pool, about a second from now."""
        torch.cuda._sleep(2 * 10**9)
        for tensor in self._cache.tensors:
            tensor.view(torch.uint8).bitwise_not_()

    def launch_step_by_layers(self):
        """It changes the first layer soon, and the rest of the pool only at `end_step`."""
        first, *others = (tensor.view(torch.uint8) for tensor in self._cache.tensors)
        self._unwritten, self._ended = [first[1:], *others], _Moment()
        progress = self._cache.progress
        if not first.is_cuda:
            first[0].bitwise_not_()
            early = Milestone((1, *[0] * len(others)), None)
            progress.milestones = lambda: [early, Milestone(None, self._ended)]
            return
        for tensor in (first[0], *self._unwritten):  # loading a kernel would wait for the sleep
            tensor.bitwise_not_()
        torch.cuda._sleep(10**9)
        first[0].bitwise_not_()
        progress.note_written(0)
        torch.cuda._sleep(4 * 10**9)  # a stream cannot be held, so the step ends by itself
        self.end_step()

    def end_step(self):
        while self._unwritten:
            self._unwritten.pop().bitwise_not_()
        self._ended.set()

    def pause_after_next_grant(self):
        """The sender waits there until `go_on`, with its other threads alive."""
        self._gate = threading.Event()
        self._after_next_grant(lambda: (self.say("log", "paused"), self._gate.wait()))

    def go_on(self):
        self._gate.set()

    def stop_after_next_grant(self):
        """The process freezes with a grant in hand, just before it writes."""
        self._after_next_grant(lambda: signal.raise_signal(signal.SIGSTOP))

    def damage_next_piece(self):
        """One bit of its last token flips after the sender has made its checksum."""
        checksum = Pool.checksum

        def then_damage(pool, region, slots):
            Pool.checksum, value = checksum, checksum(pool, region, slots)
            block, at = divmod(int(slots[-1]), pool.cache.layout.block_size)
            pool.view(region).view(torch.uint8)[-1, -1, block, -1, at, 0] ^= 1
            pool.finish()
            return value

        Pool.checksum = then_damage

    def _after_next_grant(self, wait):
        cut = Channel._cut

        def delayed(*arguments):
            Channel._cut = cut
            wait()
            return cut(*arguments)

        Channel._cut = delayed


def _serve(setup, shard, seed, pipe):
    try:
        host = _Host(setup, shard, seed, pipe)
    except Exception as error:
        pipe.send(("reply", error))
        os._exit(1)
    try:
        host.say("reply", host.port.endpoint)
        while True:
            method, *arguments = pipe.recv()
            if method == "tell":  # not answered: it may freeze this process
                host.port.execute(*arguments)
            else:
                host.say("reply", getattr(host, method)())
    finally:
        os._exit(0)


def eventually(condition):
    deadline = time.monotonic() + SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


class Rank:
    def __init__(self, setup, shard, seed):
        self._pipe, theirs = _processes.Pipe()
        self.process = _processes.Process(target=_serve, args=(setup, shard, seed, theirs))
        self.process.start()
        theirs.close()
        self.events, self.log, self._replies = [], [], SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def tell(self, command):
        self._pipe.send(("tell", command))

    def call(self, *message):
        self._pipe.send(message)
        return self.reply()

    def reply(self):
        if isinstance(reply := self._replies.get(timeout=SECONDS), Exception):
            raise reply
        return reply

    def seen(self, kind, **fields):
        events = [each for each in self.events if isinstance(each, kind)]
        return [e for e in events if all(getattr(e, k) == v for k, v in fields.items())]

    def wait(self, kind, **fields):
        return eventually(lambda: self.seen(kind, **fields))[-1]

    def signal(self, number):
        os.kill(self.process.pid, number)

    def wait_until_frozen(self):
        eventually(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED)

    def kill(self):
        self.process.kill()
        self.process.join(SECONDS)

    def _read(self):
        keep = {"event": self.events.append, "log": self.log.append, "reply": self._replies.put}
        try:
            while True:
                kind, content = self._pipe.recv()
                keep[kind](content)
        except (EOFError, OSError):
            self._replies.put(EOFError("the rank's process has ended"))


class Side:
    """The ranks of one worker. Their pools start full of noise."""

    def __init__(self, setup, tp, pp, seed):
        self.setup = setup
        self.ranks = [Rank(setup, Shard.of_process(rank, tp, pp), seed) for rank in range(tp * pp)]
        self.first = self.ranks[0]

    def wait_until_up(self):
        self.endpoints = tuple(rank.reply() for rank in self.ranks)

    def tell(self, command):
        for rank in self.ranks:
            rank.tell(command)

    def contents(self):
        return [rank.call("contents") for rank in self.ranks]

    def part(self, table, tokens):
        """The blocks of a block table that hold `tokens`."""
        size = self.setup.block_size
        return table[tokens.start // size : (tokens.stop - 1) // size + 1]

    def expect(self, job, table, tokens):
        self.tell(Expect(job, tokens.start, tokens.stop, self.part(table, tokens)))
        for rank in self.ranks:
            rank.wait(Arrived, job=job, end=tokens.start)

    def send(self, job, table, tokens, receiver, checksum=False):
        there = Destination(receiver.endpoints, 0, "", self.setup.layout, checksum=checksum)
        blocks = self.part(table, tokens)
        self.tell(Send(job, tokens.start, tokens.stop, blocks, there, self.endpoints))

    def errors(self, job, end):
        sent = [rank.wait(Sent, job=job, end=end) for rank in self.ranks]
        return [each.error for each in sent if each.error]


class Sides:
    def __init__(self, setup):
        self._setup, self._sides = setup, []

    def start(self, tp=1, pp=1, **changes):
        side = Side(replace(self._setup, **changes), tp, pp, seed=len(self._sides))
        self._sides.append(side)
        side.wait_until_up()
        return side

    def close(self):
        for side in self._sides:
            for rank in side.ranks:
                rank.kill()
                print(*rank.log, sep="\n")


def expected_contents(sender, source_table, receiver, target_table, tokens, before):
    """The receiver's pools with `tokens` copied in, one token, layer and head at a time."""
    sources, after = sender.contents(), [[each.copy() for each in rank] for rank in before]
    for pools, endpoint in zip(after, receiver.endpoints, strict=True):
        for group, (layers, heads) in enumerate(endpoint.parts):
            held = [Region.of(group, each.parts[group]) for each in sender.endpoints]
            for layer, head in itertools.product(range(*layers), range(*heads)):
                holder = next(each for each in held if layer in each.layers and head in each.heads)
                source = sources[held.index(holder)][group][holder.layers.index(layer)]
                target, there = pools[group][layer - layers[0]], holder.heads.index(head)
                for token in tokens:
                    block, at = divmod(token, sender.setup.block_size)
                    values = source[:, source_table[block], there, at]
                    block, at = divmod(token, receiver.setup.block_size)
                    target[:, target_table[block], head - heads[0], at] = values
    return after


def changed_blocks(before, after):
    """Block 0 belongs to nobody, and is left out."""
    changed = set()
    for old_rank, new_rank in zip(before, after, strict=True):
        for old, new in zip(old_rank, new_rank, strict=True):
            changed.update(np.flatnonzero((old != new).any(axis=(0, 1, 3, 4, 5))).tolist())
    return changed - {0}


def hand_over(sender, receiver, job=1, cuts=(0, 40), table=None, behind_step=False, checksum=False):
    """Moves tokens in the chunks between `cuts`. Nothing else in any pool may change."""
    rng, tokens = np.random.default_rng(job), range(cuts[0], cuts[-1])
    source = (rng.permutation(sender.setup.blocks) + 1).tolist()
    target = table or (rng.permutation(receiver.setup.blocks) + 1).tolist()
    before = receiver.contents()
    receiver.expect(job, target, tokens)
    if behind_step:
        sender.first.call("launch_slow_step")
    for chunk in map(range, cuts, cuts[1:]):
        sender.send(job, source, chunk, receiver, checksum)
    assert [error for end in cuts[1:] for error in sender.errors(job, end)] == []
    assert any(each.seconds > 0 for rank in sender.ranks for each in rank.seen(Sent, job=job))
    for rank in receiver.ranks:
        rank.wait(Arrived, job=job, end=tokens.stop)
    expected = expected_contents(sender, source, receiver, target, tokens, before)
    assert changed_blocks(before, expected)
    assert changed_blocks(expected, receiver.contents()) == set()
