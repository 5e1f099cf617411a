"""Batches for recurrent kernels, and a check of what they do with tentative tokens."""

import numpy as np
import torch

from baton.kernels.attention.plan import Spans
from baton.kernels.recurrent.plan import RecurrentBatch, plan_recurrent
from baton.kernels.recurrent.spans import locate_spans
from tests.kernels.support import DEVICE, ints, make_rows

BLOCK, SLOTS = 16, 64  # tokens of a block, and the records that a layer needs here


def randn(*shape, dtype=torch.float32):
    """Drawn on the CPU, so that a GPU gets the same numbers."""
    return torch.randn(shape).to(DEVICE, dtype)


class Sequences:
    """Rows whose states lie in `blocks`. A row with a `snapshots` block saves every block's end."""

    def __init__(self, blocks, snapshots=0):
        table = np.zeros((len(blocks), 67), np.int32)
        table[:, 0], table[:, 3:] = blocks, np.reshape(snapshots, (-1, 1))
        rows = make_rows(len(blocks), blocks=67, limit=1000, block_table=table)
        self.states, self.record_base = rows.block_table[:, :3], ints([0])
        self.rows = rows._replace(block_table=rows.block_table[:, 3:])

    def step(self, counts, starts, tentative=None, locate=locate_spans):
        """The batch of spans from the positions `starts` on, with a padding item in each list."""
        counts, rows = np.array(counts, np.int32), np.arange(len(counts), dtype=np.int32)
        self.rows.length.copy_(ints(counts + starts))
        self.record_base ^= SLOTS // 2
        planned = plan_recurrent(Spans(rows, -counts, counts, counts), tentative or 0 * counts)
        *spans, chunks = (ints(np.pad(items, ((0, 1), (0, 0)))) for items in planned)
        located = (locate(each, self.rows, self.states, self.record_base, BLOCK) for each in spans)
        return RecurrentBatch(*located, chunks)


def make_batch(counts, starts, blocks):
    return Sequences(blocks).step(counts, starts)


# For each step and row: its tokens, how many are tentative, and how many it keeps.
_STEPS = [
    [(13, 0, 13), (14, 0, 14), (15, 0, 15)],
    [(4, 3, 4), (3, 2, 1), (1, 1, 0)],  # all drafts are accepted; none is; the row sits out
    [(1, 0, 1), (3, 2, 2), (3, 3, 1)],  # a block ends in a replay; at the first token; not yet
    [(2, 1, 1), (1, 0, 1), (1, 1, 1)],  # the third row stores a state and its snapshot in a replay
    [(1, 0, 1), (1, 0, 1), (1, 0, 1)],
]


def assert_tentative_tokens_leave_no_trace(run, inputs, states, tolerance):
    """Feeds three rows in steps with rejected tokens, and compares with feeding only the kept ones.

    run(inputs, batch): the kernel's outputs, with its records and `states` (7 blocks or more)
    inputs: `[at least 120, width]`, all different
    """

    def assert_near(actual, exact):
        assert (actual.double() - exact).norm() / exact.double().norm() < tolerance

    for state in states:
        state.fill_(torch.nan)
    sequences, lengths, fresh = Sequences([1, 2, 3], [4, 5, 6]), np.zeros(3, int), 0
    kept_inputs, kept_outputs = [[], [], []], [[], [], []]
    for step in _STEPS:
        counts, tentative, kept = zip(*step, strict=True)
        x, fresh = inputs[fresh : fresh + sum(counts)], fresh + sum(counts)
        y = run(x, sequences.step(counts, lengths, tentative))
        for tensor, lists in ((x, kept_inputs), (y, kept_outputs)):
            for own, part, count in zip(lists, tensor.split(counts), kept, strict=True):
                own.append(part[:count])
        lengths += kept
    found = [state[:7].clone() for state in states]

    x = [torch.cat(own) for own in kept_inputs]
    first = run(torch.cat([own[:BLOCK] for own in x]), make_batch([BLOCK] * 3, 0, [1, 2, 3]))
    for state, old in zip(states, found, strict=True):
        assert_near(old[4:], state[1:4])
    rest = list(lengths - BLOCK)
    second = run(torch.cat([own[BLOCK:] for own in x]), make_batch(rest, BLOCK, [1, 2, 3]))
    for state, old in zip(states, found, strict=True):
        assert_near(old[1:4], state[1:4])
        assert old[0].isnan().all()
    for own, *exact in zip(kept_outputs, first.split(BLOCK), second.split(rest), strict=True):
        assert_near(torch.cat(own), torch.cat(exact))
