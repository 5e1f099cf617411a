"""Admission against a modelled worker that runs `rows` jobs at once, each for `seconds`."""

import heapq
import random

import pytest

from baton.services.router.queue_delay import QueueDelay

LIMIT = 30


def waits(load, rows, seconds):
    """Of the jobs that arrive once the start is past: each one's wait, or None if refused."""
    rng, delay, free, starts, now, result = random.Random(0), QueueDelay(), [0] * rows, [], 0, []
    while now < 1500:
        now += rng.expovariate(load * rows / seconds)
        while starts and starts[0][0] <= now:
            start, job = heapq.heappop(starts)
            delay.remove(job, start)
            delay.note_start(len(starts) + sum(end > start for end in free))
        wait = None
        if not delay.exceeds(LIMIT, 0, now):
            delay.add(now, 0, now)
            start = max(free[0], now)
            heapq.heapreplace(free, start + seconds * rng.uniform(0.5, 1.5))
            heapq.heappush(starts, (start, now))
            wait = start - now
        result += [wait] * (now > 300)
    return result


@pytest.mark.parametrize(("rows", "seconds"), [(1, 0.5), (32, 10), (64, 40)])
def test_overload_leaves_waits_near_the_limit_and_the_worker_busy(rows, seconds):
    assert None not in waits(0.7, rows, seconds)
    offered = waits(5, rows, seconds)
    admitted = [wait for wait in offered if wait is not None]
    assert len(admitted) / len(offered) == pytest.approx(1 / 5, rel=0.05)
    assert max(admitted) < 1.5 * LIMIT
