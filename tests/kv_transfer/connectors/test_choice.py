"""Which connector is taken, and what is said about it."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from baton.kv_transfer.connectors import nixl as nixl_connector
from baton.kv_transfer.connectors import shm as shm_connector
from baton.kv_transfer.connectors.base import Options, UnavailableError
from baton.kv_transfer.connectors.nixl_agent import rdma_ports
from baton.proto.errors import SetupError
from baton.proto.ranks import Arrived, Forget, Released
from tests.kv_transfer.conftest import needs_gpu
from tests.kv_transfer.ranks import (
    BLOCKS,
    Setup,
    changed_blocks,
    eventually,
    hand_over,
    needs_nixl,
)

TABLE = list(range(1, BLOCKS + 1))
without_rdma = pytest.mark.skipif(bool(rdma_ports()), reason="needs a host without RDMA")


@pytest.fixture
def setup():
    return Setup(connector="auto")


def as_on_macos():
    import llvmlite.binding  # noqa: F401  it would look for a library of that system

    sys.platform = "darwin"


def as_in_another_container():
    """There its pid is another process's here."""
    pid = os.getppid()
    shm_connector.os.getpid = lambda: pid


def without_nixl():
    sys.modules["nixl"] = None


def with_a_port_that_ucx_cannot_use():
    nixl_connector.rdma_ports = lambda: ["absent0:1"]


def choice(sender):
    (line,) = [line for line in sender.first.log if line.startswith("KV goes to")]
    return line.partition(" over ")[2]


def test_on_one_host_auto_writes_in_place(sides):
    sender = sides.start()
    hand_over(sender, sides.start())
    assert choice(sender) == "shm (written in place); not cuda-ipc: the pool is not on a GPU"


@pytest.mark.parametrize(
    ("own", "other", "reason"),
    [
        (as_on_macos, as_on_macos, "not shm: memory cannot be shared here: it needs Linux"),
        (None, as_on_macos, "not shm: the receiver does not offer it"),
        (None, as_in_another_container, "not shm: the receiver is on another host, in another"),
    ],
)
def test_auto_falls_back_and_says_why(sides, own, other, reason):
    sender = sides.start(prepare=own)
    hand_over(sender, sides.start(prepare=other))
    assert choice(sender).startswith("zmq (TCP); ")
    assert reason in choice(sender)


@needs_gpu
def test_on_a_gpu_shm_acts_as_auto(sides):
    sender, receiver = (sides.start(connector="shm", device="cuda:0") for _ in range(2))
    hand_over(sender, receiver)
    assert choice(sender) == "cuda-ipc (written in place)"


def test_one_sender_chooses_for_each_receiver(sides):
    sender = sides.start()
    hand_over(sender, sides.start(), 1)
    hand_over(sender, sides.start(connector="zmq"), 2)
    assert [line.split()[5] for line in sender.first.log] == ["shm", "zmq"]


def test_a_named_connector_does_not_fall_back(sides):
    sender, receiver = sides.start(connector="shm"), sides.start(prepare=as_in_another_container)
    receiver.expect(1, TABLE, range(16))
    sender.send(1, TABLE, range(16), receiver)
    (error,) = sender.errors(1, 16)
    assert "no connector reaches it; not shm: the receiver is on another host" in error


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"connector": "cuda-ipc"}, "--kv-connector cuda-ipc cannot be used: .* not on a GPU"),
        ({"connector": "shm", "prepare": as_on_macos}, "it needs Linux"),
        ({"connector": "nixl", "prepare": without_nixl}, r"pip install 'baton-serve\[rdma\]'"),
        ({"connector": "nixl", "secret": "s" * 16, "encrypt": True}, "cannot encrypt"),
        ({"connector": "zmq", "require_rdma": True}, "--require-rdma forbids"),
        ({"connector": "shm", "require_rdma": True}, "needs the nixl connector"),
        pytest.param({"require_rdma": True}, "no RDMA port is up", marks=without_rdma),
        pytest.param(
            {"connector": "nixl", "require_rdma": True}, "no RDMA port is up", marks=without_rdma
        ),
        pytest.param(
            {"connector": "nixl", "prepare": with_a_port_that_ucx_cannot_use},
            "UCX cannot use RDMA on absent0:1",
            marks=needs_nixl,
        ),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(sides, changes, complaint):
    with pytest.raises(SetupError, match=complaint):
        sides.start(**changes)


@pytest.mark.parametrize(
    ("host", "fields", "devices", "outcome"),
    [
        ("192.0.2.7", {}, "all", "RDMA on a:1,b:1"),
        ("192.0.2.7", {}, "b:1,eth0", "RDMA on b:1"),
        ("192.0.2.7", {}, "eth0", "no RDMA port is up among UCX_NET_DEVICES=eth0"),
        ("127.0.0.1", {}, "all", "this worker listens on loopback only"),
        ("127.0.0.1", {"connector": "nixl"}, "all", "RDMA on a:1,b:1"),
        ("127.0.0.1", {"connector": "nixl"}, "lo", "TCP on lo"),
        ("127.0.0.1", {"connector": "nixl", "require_rdma": True}, "lo", "no RDMA port is up"),
    ],
)
def test_the_transport_on_a_simulated_host_with_two_ports(
    monkeypatch, host, fields, devices, outcome
):
    monkeypatch.setattr(nixl_connector, "rdma_ports", lambda: ["a:1", "b:1"])
    monkeypatch.setenv("UCX_NET_DEVICES", devices)
    options = Options(address=f"tcp://{host}:1", **fields)
    try:
        said = " on ".join(nixl_connector.choose_transport(options))
    except UnavailableError as error:
        said = str(error)
    assert said.startswith(outcome)


def test_shared_memory_is_in_no_folder_and_is_let_go_when_its_owner_is_killed(sides):
    sender, receiver = sides.start(), sides.start()

    def mapped(side):
        lines = Path(f"/proc/{side.first.process.pid}/maps").read_text().splitlines()
        return {line.split(maxsplit=5)[5] for line in lines if " rw-s " in line}

    own, theirs = mapped(sender), mapped(receiver)
    hand_over(sender, receiver)
    assert mapped(sender) == own | theirs != own
    assert all(name.startswith("/memfd:") for name in own | theirs)
    receiver.first.kill()
    eventually(lambda: mapped(sender) == own)


@needs_nixl
@without_rdma
@pytest.mark.slow
class TestNixlOverTcp:
    @pytest.fixture
    def setup(self):
        return Setup(connector="nixl")

    def test_it_reports_tcp_listens_only_where_the_worker_does_and_idles(self, sides):
        sender, receiver = sides.start(), sides.start()
        hand_over(sender, receiver)
        assert "NIXL uses TCP on lo" in receiver.first.log
        assert choice(sender) == "nixl (TCP on lo)"
        process = psutil.Process(receiver.first.process.pid)
        assert {each.laddr.ip for each in process.net_connections("tcp")} == {"127.0.0.1"}
        assert process.cpu_percent(interval=1) < 10

    def test_a_write_that_timed_out_keeps_its_grant_until_it_ends(self, sides):
        sender, receiver = sides.start(timeout=1.5), sides.start()
        hand_over(sender, receiver)
        before = receiver.contents()
        receiver.expect(2, TABLE, range(48))
        sender.first.call("pause_after_next_grant")
        sender.send(2, TABLE, range(48), receiver)
        eventually(lambda: "paused" in sender.first.log)
        receiver.tell(Forget(2))
        receiver.first.wait(Released, job=2, unsafe=[1, 2, 3])
        receiver.first.signal(signal.SIGSTOP)  # over TCP it is the receiver that does the writing
        receiver.first.wait_until_frozen()
        sender.first.call("go_on")
        assert "a write has not ended" in sender.errors(2, 48)[0]

        def connected():
            port = int(receiver.endpoints[0].address.rpartition(":")[2])
            sockets = psutil.Process(sender.first.process.pid).net_connections("tcp")
            return any(each.raddr and each.raddr.port == port for each in sockets)

        time.sleep(1)
        assert connected()  # which is what keeps the blocks in quarantine
        receiver.first.signal(signal.SIGCONT)
        receiver.first.wait(Released, job=2, unsafe=[])
        assert changed_blocks(before, receiver.contents()) == {1, 2, 3}
        assert receiver.first.seen(Arrived, job=2)[-1].end == 0
        hand_over(sender, receiver, 3)
