"""The items that tell recurrent kernels what to replay, store and record."""

from baton.kernels.recurrent.plan import NEVER, SpanItem
from tests.kernels.recurrent.support import SLOTS, Sequences, make_batch
from tests.kernels.support import randn


def test_a_row_replays_the_records_that_its_length_has_passed(kernels):
    sequences = Sequences([1, 2, 3, 4], [5, 0, 6, 7])
    sequences.step([4, 3, 2, 17], [13, 13, 30, 0], [3, 3, 1, 0], kernels.locate_spans)
    sequences.rows.limit[2] = 0  # it has ended
    batch = sequences.step([2, 1, 1, 31], [17, 13, 32, 17], [1, 0, 0, 0], kernels.locate_spans)

    accepting, sitting_out, ended, padding = (SpanItem(*item) for item in batch.short.tolist())
    assert accepting == (0, 2, 1, 1, 3, SLOTS // 2 + 3, 1, -1, -1, 5, 0)
    assert (sitting_out.replayed, sitting_out.snapshot_at) == (0, NEVER)
    for idle in (ended, padding):
        assert (idle.count, idle.replayed, idle.block, idle.snapshot_block) == (0, 0, 0, 0)
    long = SpanItem(*batch.long[0].tolist())
    assert (long.certain, long.snapshot_at, long.snapshot_block) == (31, NEVER, 7)
    assert sequences.states[:2, :2].tolist() == [[1, 18], [2, 0]]


def test_a_snapshot_is_copied_only_where_it_has_a_block(kernels):
    states = randn(5, 2, 3, 3000).transpose(0, 1)
    expected = states.clone()
    expected[:, 4] = states[:, 1]
    kernels.save_snapshots(states, make_batch([32], [0], [2]).long)
    kernels.save_snapshots(states, Sequences([3, 1], [0, 4]).step([32, 32], [0, 0]).long)
    assert states.equal(expected)
