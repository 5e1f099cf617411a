"""What every connector must do."""

import signal
import time

import pytest

from baton.proto.kv import StateLayout
from baton.proto.ranks import Arrived, Dropped, Forget, Released
from tests.kv_transfer.ranks import BLOCKS, changed_blocks, eventually, expected_contents, hand_over

GROUPS = (
    StateLayout("target", 2, 2, 3, 8, "bfloat16"),
    StateLayout("draft", 1, 2, 4, 16, "float8_e4m3fn"),
    StateLayout("hidden", 1, 1, 1, 24, "float32"),
)
TABLE = list(range(1, BLOCKS + 1))
X, Y = 11, 12


@pytest.fixture
def one_sided(setup):
    return setup.connector != "zmq"


def test_two_kv_heads_between_degrees(sides):
    one, two, four = (sides.start(tp) for tp in (1, 2, 4))
    for job, (sender, receiver) in enumerate([(one, four), (four, one), (two, four), (four, two)]):
        hand_over(sender, receiver, job, cuts=(0, 32, 77))


def test_uneven_splits_of_several_groups_between_block_sizes(sides):
    two = sides.start(2, layout=GROUPS, block_size=16)
    three = sides.start(3, layout=GROUPS, block_size=32)
    # After a cached prefix, in chunks that begin and end inside blocks.
    hand_over(two, three, 1, cuts=(32, 33, 70, 128, 161))
    hand_over(three, two, 2, cuts=(48, 63, 64, 65, 200))
    for rank, endpoint in zip(three.ranks, three.endpoints, strict=True):
        widths = zip((2 * 2 * 8 * 2, 2 * 16, 24 * 4), endpoint.parts, strict=True)
        token_bytes = sum(width * len(range(*part.heads)) for width, part in widths)
        assert sum(each.size for each in rank.seen(Arrived, job=1)) == (161 - 32) * token_bytes
        assert not rank.seen(Dropped)


def test_between_pipelines_with_checksums(sides):
    layout = (StateLayout("target", 7, 2, 3, 8, "bfloat16"),)
    one, other = sides.start(2, 2, layout=layout), sides.start(1, 3, layout=layout, block_size=32)
    token_bytes = 7 * 2 * 3 * 8 * 2

    def arrived(side, **fields):
        return sum(each.size for rank in side.ranks for each in rank.seen(Arrived, **fields))

    for job, (sender, receiver) in enumerate([(one, other), (other, one)]):
        hand_over(sender, receiver, job, cuts=(32, 33, 70, 161), checksum=True)
        assert arrived(receiver, job=job, intact=True) == 129 * token_bytes

    other.expect(X, TABLE, range(40))
    one.first.call("damage_next_piece")
    one.send(X, TABLE, range(40), other, checksum=True)
    eventually(lambda: arrived(other, job=X) == 40 * token_bytes)
    assert arrived(other, job=X, intact=False)
    for rank in other.ranks:
        assert rank.seen(Arrived, job=X)[-1].end == (0 if rank.seen(Arrived, intact=False) else 40)


def test_more_than_the_staging_buffers_hold(sides):
    large = {"layout": (StateLayout("target", 16, 2, 2, 256, "float32"),), "blocks": 14}
    hand_over(sides.start(**large), sides.start(**large), cuts=(0, 219), checksum=True)


def test_a_send_waits_for_its_step(sides, setup):
    if setup.device == "cpu":
        pytest.skip("a CPU's step has ended when it is launched")
    sender, receiver = sides.start(), sides.start()
    for job in (1, 2):  # the first also connects and loads kernels, which may outlast the step
        hand_over(sender, receiver, job, behind_step=True)


def send_the_first_layer(sides):
    """Of X, while the step that computes the others still runs."""
    sender, receiver = (sides.start(layout=GROUPS) for _ in range(2))
    hand_over(sender, receiver)  # connecting and loading kernels may outlast a step
    before = receiver.contents()
    receiver.expect(X, TABLE, range(40))
    sender.first.call("launch_step_by_layers")
    sender.send(X, TABLE, range(40), receiver)
    receiver.first.wait(Arrived, job=X, end=0, size=40 * 2 * 3 * 8 * 2)
    return sender, receiver, before


def test_early_layers_leave_while_the_step_runs(sides):
    sender, receiver, before = send_the_first_layer(sides)
    assert len(receiver.first.seen(Arrived, job=X)) == 2
    sender.first.call("end_step")
    assert sender.errors(X, 40) == []
    receiver.first.wait(Arrived, job=X, end=40)
    expected = expected_contents(sender, TABLE, receiver, TABLE, range(40), before)
    assert changed_blocks(expected, receiver.contents()) == set()
    assert not receiver.first.seen(Dropped)


def test_giving_up_between_layers_frees_the_blocks_when_the_step_ends(sides, one_sided):
    sender, receiver, _ = send_the_first_layer(sides)
    receiver.tell(Forget(X))
    assert receiver.first.wait(Released, job=X).unsafe == ([1, 2, 3] if one_sided else [])
    sender.first.call("end_step")
    sender.errors(X, 40)
    receiver.first.wait(Released, job=X, unsafe=[])
    assert receiver.first.seen(Arrived, job=X)[-1].end == 0
    hand_over(sender, receiver, Y)


def test_a_transfer_that_is_not_expected_is_refused(sides):
    sender, receiver = sides.start(), sides.start()
    receiver.expect(X, TABLE, range(16, 48))
    before = receiver.contents()
    for job, tokens in [(Y, range(16, 40)), (X, range(32)), (X, range(16, 49))]:
        sender.send(job, TABLE, tokens, receiver)
        assert sender.errors(job, tokens.stop) == ["the receiver has given up"]
    assert not changed_blocks(before, receiver.contents())
    hand_over(sender, receiver)


def test_a_refused_last_chunk_still_ends_its_grant(sides):
    """A sender that timed out on one chunk may reconnect, and bring the next."""
    sender, receiver = sides.start(timeout=1), sides.start()
    receiver.expect(X, TABLE, range(64))
    sender.send(X, TABLE, range(32, 64), receiver)
    receiver.first.wait(Dropped)
    receiver.tell(Forget(X))
    assert receiver.first.wait(Released, job=X).unsafe == []
    assert receiver.first.seen(Arrived, job=X)[-1].end == 0


def abandon_a_granted_write(sides):
    """X's first chunk arrives. Its sender freezes with the second granted, and X is cancelled."""
    late, receiver = sides.start(), sides.start()
    receiver.expect(X, TABLE, range(128))
    late.send(X, TABLE, range(32), receiver)
    assert late.errors(X, 32) == []
    late.first.call("stop_after_next_grant")
    late.send(X, TABLE, range(32, 70), receiver)
    late.first.wait_until_frozen()
    receiver.tell(Forget(X))
    return late, receiver, receiver.first.wait(Released, job=X).unsafe


def test_a_delayed_write_touches_nothing_that_was_given_to_another(sides, one_sided):
    late, receiver, unsafe = abandon_a_granted_write(sides)
    assert unsafe == ([3, 4, 5] if one_sided else [])
    free = [block for block in TABLE if block not in unsafe]
    hand_over(sides.start(), receiver, Y, cuts=(0, 16 * len(free)), table=free)
    with_y = receiver.contents()
    if one_sided:
        time.sleep(1.6)  # longer than it takes to write off a sender that has gone
        assert len(receiver.first.seen(Released, job=X)) == 1

    late.first.signal(signal.SIGCONT)
    late.errors(X, 70)
    receiver.first.wait(Released, job=X, unsafe=[])
    assert changed_blocks(with_y, receiver.contents()) == set(unsafe)  # the write did land
    assert receiver.first.seen(Arrived, job=X)[-1].end == 32
    hand_over(late, receiver)


def test_quarantine_ends_when_the_writer_dies(sides, one_sided):
    late, receiver, unsafe = abandon_a_granted_write(sides)
    assert bool(unsafe) == one_sided
    late.first.kill()
    receiver.first.wait(Released, job=X, unsafe=[])
    hand_over(sides.start(), receiver)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "freezes"])
def test_a_sender_outlives_its_receiver(sides, number):
    sender, lost, other = sides.start(timeout=1.5), sides.start(), sides.start()
    hand_over(sender, lost)
    lost.expect(X, TABLE, range(64))
    lost.first.signal(number)
    if number == signal.SIGSTOP:
        lost.first.wait_until_frozen()
    else:
        lost.first.process.join()
    sender.send(X, TABLE, range(32), lost)
    sender.send(X, TABLE, range(32, 64), lost)
    hand_over(sender, other)
    for end in (32, 64):
        (error,) = sender.errors(X, end)
        assert lost.endpoints[0].address in error
    if number == signal.SIGSTOP:
        lost.first.signal(signal.SIGCONT)
        lost.tell(Forget(X))
        lost.first.wait(Released, job=X, unsafe=[])
        hand_over(sender, lost, Y)


def test_the_log_names_the_connector(sides, setup):
    sender, receiver = sides.start(), sides.start()
    hand_over(sender, receiver)
    address = receiver.endpoints[0].address
    assert sum(f"{address} over {setup.connector} (" in line for line in sender.first.log) == 1
