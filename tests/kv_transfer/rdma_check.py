"""KV over real verbs. It needs a Soft-RoCE device, so only `make test-rdma` runs it."""

from pathlib import Path

import pytest

from baton.kv_transfer.connectors.nixl_agent import rdma_ports
from baton.proto.kv import StateLayout
from baton.proto.ranks import Arrived
from tests.kv_transfer.connectors.test_connectors import (
    one_sided,  # noqa: F401 (they run here again, over verbs)
    test_a_delayed_write_touches_nothing_that_was_given_to_another,  # noqa: F401 (they run here again, over verbs)
    test_quarantine_ends_when_the_writer_dies,  # noqa: F401 (they run here again, over verbs)
)
from tests.kv_transfer.ranks import Setup, hand_over

MOST_BYTES_A_PACKET = 1024  # RoCE's MTU on a link of 1,500 bytes


@pytest.fixture
def setup():
    return Setup(connector="nixl", require_rdma=True)


def packets_sent():
    (port,) = rdma_ports()
    device, number = port.split(":")
    return int(
        Path("/sys/class/infiniband", device, "ports", number, "hw_counters/sent_pkts").read_text()
    )


def test_verbs_carry_resharded_blocks(sides):
    layout = (StateLayout("target", 4, 2, 3, 64, "float32"),)
    two, three = sides.start(2, layout=layout), sides.start(3, layout=layout, block_size=32)
    for job, (sender, receiver) in enumerate([(two, three), (three, two)]):
        before = packets_sent()
        hand_over(sender, receiver, job, cuts=(0, 100, 333))
        packets = packets_sent() - before
        size = sum(each.size for rank in receiver.ranks for each in rank.seen(Arrived, job=job))
        print(f"\nTP {len(sender.ranks)} to {len(receiver.ranks)}: {size} bytes, {packets} packets")
        assert packets >= size / MOST_BYTES_A_PACKET > 0
        assert any("over nixl (RDMA on " in line for line in sender.first.log)
