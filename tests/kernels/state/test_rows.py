"""Reading a step's inputs from the rows, and extending the rows with its samples."""

import random

from baton.kernels.state.rows import MAX_RUN, TRASH_SLOT
from tests.kernels.support import ints, make_rows, make_samples


def test_prepare_inputs(kernels):
    rows = make_rows(
        3,
        length=[6, 9, 0],
        limit=[30, 11, 0],
        block_table=[[7, 3, 5], [2, 9, 4], [0, 0, 0]],
        tokens=[range(100, 112), range(200, 212), [0] * 12],
    )
    cases = [  # row, offset: id, position, slot
        (0, -6, 100, 0, 28),
        (0, -1, 105, 5, 13),
        (0, 2, 108, 8, 20),  # a draft
        (0, -7, 100, 0, TRASH_SLOT),
        (1, 0, 209, 9, 17),
        (1, 1, 209, 9, TRASH_SLOT),  # the sequence's last token, which is never fed
        (2, -1, 0, 0, TRASH_SLOT),  # padding
        (2, 0, 0, 0, TRASH_SLOT),
    ] * 40
    token_rows, offsets, *expected = map(list, zip(*cases, strict=True))
    prepared = kernels.prepare_inputs(rows, ints(token_rows), ints(offsets), 4)
    assert [vector.tolist() for vector in prepared] == expected


def accept_one_by_one(tokens, length, limit, stops, drawn):
    """The sequence and its limit after a run."""
    sequence = tokens[:length]
    for token in drawn if length < limit else []:
        sequence.append(token)
        if token in stops or len(sequence) == limit:
            return sequence, 0
        if token != tokens[len(sequence) - 1]:
            break
    return sequence, limit


def test_accept_equals_taking_tokens_one_by_one(kernels):
    rng, count = random.Random(0), 48
    tokens = [rng.choices(range(30), k=40) for _ in range(count)]
    lengths = [rng.randint(1, 20) for _ in range(count)]
    limits = [rng.choice([0, length + 1, length + 3, 64, 64, 64]) for length in lengths]
    stops = [rng.choice([[-1, -1], rng.sample(range(30), 2)]) for _ in range(count)]
    rows = make_rows(count + 1, length=[*lengths, 0], limit=[*limits, 0])
    rows.tokens[:count, :40], rows.stop_ids[:count, :2] = ints(tokens), ints(stops)

    drawn, owners, runs, counts, expected = [], [], [], [], {}
    for row in rng.sample(range(count), count):
        drafts = tokens[row][lengths[row] :][: rng.choice([1, 2, 5, MAX_RUN])]
        run = [token if rng.random() < 0.9 else 31 for token in drafts]
        expected[row] = accept_one_by_one(tokens[row], lengths[row], limits[row], stops[row], run)
        drawn, owners, rest = drawn + run, owners + [row] * len(run), [0] * (len(run) - 1)
        runs += [len(run), *rest]
        counts += [len(expected[row][0]) - lengths[row], *rest]
    # Padding names the unused row, with or without a run.
    samples = make_samples([*owners, count, count], runs=[*runs, 1, 0])

    assert kernels.accept(ints([*drawn, 5, 5]), rows, samples).tolist() == [*counts, 0, 0]
    assert {0, 1, 2, 5} <= set(counts)
    assert rows.length[count] == 0
    for row, outcome in expected.items():
        assert (rows.tokens[row, : rows.length[row]].tolist(), rows.limit[row]) == outcome


def test_a_step_that_finds_every_row_ended_changes_nothing(kernels):
    rows = make_rows(2, length=[4, 0])
    assert kernels.accept(ints([5, 6]), rows, make_samples([0, 1])).tolist() == [0, 0]
    assert rows.length.tolist() == [4, 0]
    assert not rows.tokens.any()
