"""The scheduler and the block pool under random events, against a device made of Python lists.

The device's KV of a token is a hash of the token and of all before it. So a block that is stale,
or was given to two sequences, shows as soon as anything attends to it.
"""

import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

import pytest

from baton.engine.block_pool import BlockPool
from baton.engine.budget import Budget
from baton.engine.roster import Roster
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Sequence
from baton.engine.speculation.ngram import NgramProposer
from baton.engine.speculation.policy import Speculator
from baton.engine.speculation.proposer import Proposer
from baton.proto.sampling import SamplingParams
from baton.proto.steps import StepResult

BLOCK, STOP = 16, 9


def kv_of(tokens):
    states = [0]
    for token in tokens:
        states.append(hash((states[-1], token)))
    return states[1:]


def draw(state, choice):
    """Mostly from three tokens, so that n-gram drafts are often right and often wrong."""
    value = hash((state, choice)) % 150
    return STOP if value == 0 else 1 + (value > 110) + (value > 135)


def continuation(prompt, choice, max_tokens):
    output, state = [], kv_of(prompt)[-1]
    while len(output) < max_tokens and STOP not in output[-1:]:
        output.append(draw(state, choice))
        state = hash((state, output[-1]))
    return output


@dataclass
class Row:
    length: int
    limit: int
    tokens: dict
    tables: dict = field(default_factory=lambda: defaultdict(dict))

    def slot(self, lane, position):
        return self.tables[lane][position // BLOCK] * BLOCK + position % BLOCK


class Device:
    def __init__(self, windows):
        self.rows, self.kv, self.host, self.windows = {}, {}, {}, windows

    def move(self, moves):
        for to_host, source, target in moves.copies:
            old, new = (self.kv, self.host) if to_host else (self.host, self.kv)
            new |= {target * BLOCK + i: old[source * BLOCK + i] for i in range(BLOCK)}

    def run(self, plan):
        for new in plan.rows:
            self.rows[new.row] = Row(len(new.tokens), new.limit, dict(enumerate(new.tokens)))
        for patch in plan.blocks:
            self.rows[patch.row].tables[patch.lane].update(enumerate(patch.values, patch.start))
        for patch in plan.drafts:
            row = self.rows[patch.row]
            row.tokens.update(e for e in enumerate(patch.values, patch.start) if e[0] >= row.length)
        for source, target in plan.copies:
            self.kv |= {target * BLOCK + i: self.kv.get(source * BLOCK + i) for i in range(BLOCK)}
        self.spans = plan.spans or self.spans
        result = StepResult([], [], 0.01)
        for span in self.spans:
            drawn, count = self._feed(self.rows[span.row], span)
            result.tokens += drawn
            result.counts += [count, *[0] * len(drawn)][: len(drawn)]
        return result

    def _feed(self, row, span):
        first = row.length + span.offset
        states = kv_of(row.tokens.get(at, 0) for at in range(first + span.count))
        for lane, window in enumerate(self.windows):
            earliest = max(first + 1 - window, 0) if window else 0
            for position in range(earliest, min(first + span.count, row.limit - 1)):
                if position < first:
                    assert self.kv[row.slot(lane, position)] == (lane, states[position])
                else:
                    self.kv[row.slot(lane, position)] = lane, states[position]
        drawn = [draw(s, choice) for choice in span.choices for s in states[-1 - span.drafts :]]
        count = 0
        for token in drawn[: 1 + span.drafts] if row.limit else ():
            draft, row.tokens[row.length] = row.tokens.get(row.length, 0), token
            row.length, count = row.length + 1, count + 1
            if token == STOP or row.length == row.limit:
                row.limit = 0
            if not row.limit or token != draft:
                break
        return drawn, count


class FarWorker:
    """Writes a prompt's KV into the reserved blocks, a few tokens at a time."""

    def __init__(self, world, seq):
        self.world, self.seq, self.computes = world, seq, world.rng.random() < 0.7

    def begin(self):
        self.world.move()
        self.arrived, self.next_tokens = self.seq.computed, None
        self.end = len(self.seq.tokens) - (not self.computes)

    def advance(self):
        seq, world = self.seq, self.world
        if self.computes and self.next_tokens is None and world.rng.random() < 0.4:
            state = kv_of(seq.tokens)[-1]
            outputs = [seq.output(c, [draw(state, c)], None) for c in (seq.choice, *seq.forks)]
            world.record(outputs)
            self.next_tokens = {o.choice: o.tokens[0] for o in outputs if not o.finish}
        end = min(self.arrived + world.rng.randrange(40), self.end)
        states, starts = kv_of(seq.tokens), world.roster.lanes.starts(seq.computed, self.end)
        for lane, (blocks, start) in enumerate(zip(seq.blocks.lanes, starts, strict=True)):
            for at in range(max(self.arrived, start), end):
                world.device.kv[blocks[at // BLOCK] * BLOCK + at % BLOCK] = lane, states[at]
        self.arrived = end
        if (end == len(seq.tokens) and self.next_tokens is not None) or world.rng.random() < 0.05:
            self.give_up()

    def give_up(self):
        if self.arrived < self.end and self.world.roster.lanes.leaves_out(
            self.seq.computed, self.end
        ):
            self.arrived = self.seq.computed
        self.world.roster.stop_receiving(self.seq, self.arrived, self.next_tokens)


class World:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        windows = rng.choice([(0,), (0,), (21,), (16, 0), (5, 40, 0)])
        self.capacity = rng.choice([6, 10, 40])
        self.pool = BlockPool(
            self.capacity * len(windows), BLOCK, rng.random() < 0.8, rng.choice([0, 2, 20])
        )
        self.roster = Roster(self.pool, rng.choice([1, 3, 8]), windows)
        self.budget = Budget(
            tokens=rng.choice([8, 24, 200]),
            samples=12,
            tokens_beside_decodes=rng.choice([6, 64]),
            attention_parity=100,
            decode_steps=rng.choice([None, 1, 5]),
        )
        proposer = rng.choice([Proposer(), NgramProposer(4)])
        self.scheduler = Scheduler(self.roster, self.budget, Speculator(proposer))
        self.device, self.stems = Device(windows), [rng.choices([1, 2, 3], k=60) for _ in range(3)]
        self.queued, self.ran = deque(), deque()  # steps before and after the device ran them
        self.sequences, self.cancelled = set(), set()
        self.wanted, self.outputs, self.tiers, self.restored = {}, defaultdict(list), {}, 0

    def arrive(self):
        rng, job = self.rng, len({job for job, _ in self.wanted})
        prompt = [
            *rng.choice(self.stems)[: rng.randrange(60)],
            *rng.choices([1, 2, 3], k=rng.randint(1, 20)),
        ]
        max_tokens = rng.randint(1, min(self.capacity * BLOCK - len(prompt), 70))
        seq = Sequence(
            job=job,
            choice=0,
            forks=rng.choice([(), (), (1, 2)]),
            params=SamplingParams(
                presence_penalty=1,  # so that the device gets all tokens, to check the KV by
                max_tokens=max_tokens,
                priority=(priority := rng.choice([0, 0, -1, 1])),
            ),
            turn=job + 4 * priority,
            tokens=prompt.copy(),
            prompt_length=len(prompt),
            stop_ids=(STOP,),
            hash_root=b"root",
        )
        if rng.random() < 0.4:
            seq.source = FarWorker(self, seq)
        self.wanted |= {(job, c): continuation(prompt, c, max_tokens) for c in (0, *seq.forks)}
        self.roster.add(seq)

    def cancel(self):
        if jobs := [seq.job for seq in self.roster]:
            self.cancelled.add(job := self.rng.choice(jobs))
            for seq in [seq for seq in self.roster if seq.job == job]:
                self.roster.finish(seq)

    def schedule(self):
        if len(self.queued) + len(self.ran) < 2 and (step := self.scheduler.schedule()):
            assert sum(span.count for span in step.spans) <= self.budget.tokens
            assert sum(span.samples for span in step.spans) <= self.budget.samples
            self.move()
            self.queued.append(step)
            self.scheduler.note_launched(step)

    def move(self):
        """At once, ahead of the steps that are queued, as on a stream of its own."""
        if moves := self.pool.take_moves():
            self.restored += sum(not to_host for to_host, _, _ in moves.copies)
            self.device.move(moves)

    def run(self):
        if self.queued:
            self.ran.append((step := self.queued.popleft(), self.device.run(step.plan)))

    def commit(self):
        if self.ran:
            self.record(self.scheduler.commit(*self.ran.popleft()))

    def receive(self):
        if self.roster.receiving:
            self.rng.choice(list(self.roster.receiving)).source.advance()

    def record(self, outputs):
        for output in outputs:
            key = output.job, output.choice
            assert output.position == len(self.outputs[key])
            self.outputs[key] += output.tokens
            assert (output.finish is not None) == (self.outputs[key] == self.wanted[key])

    def audit(self):
        self.sequences |= set(self.roster)
        steps = [*self.queued, *(step for step, _ in self.ran)]
        held = Counter(block for seq in self.sequences for block in seq.blocks.held())
        held += Counter(block for step in steps for pair in step.plan.copies for block in pair)
        assert all(self.pool.holders(block) == held[block] for block in range(self.pool.size + 1))
        assert self.pool.free == self.pool.size - len(held)
        for seq in self.roster.running:
            for blocks, window in zip(seq.blocks.lanes, self.device.windows, strict=True):
                if window and seq.started and seq.blocks.slid == seq.computed:
                    assert not any(blocks[: max(seq.computed - window, 0) // BLOCK])
        rows = [seq.row for seq in self.sequences if seq.row is not None]
        assert len(rows) == len(set(rows))
        self.tiers |= self.pool.take_changes()
        for digest, tier in self.tiers.items():
            assert (tier == "device") == bool(self.pool.block_of((b"", digest)))


def live(seed):
    world = World(seed)
    work = [world.schedule, world.run, world.commit, world.receive]
    for event in world.rng.choices(
        [*work, world.arrive, world.cancel], [30, 30, 30, 10, 2, 0.4], k=900
    ):
        event()
        world.audit()
    for _ in range(5000):
        if not (list(world.roster) or world.queued or world.ran):
            break
        for event in work:
            event()
            world.audit()
    assert world.pool.free == world.pool.size
    for key, wanted in world.wanted.items():
        got = world.outputs[key]
        assert got == (wanted[: len(got)] if key[0] in world.cancelled else wanted)
    return world


@pytest.mark.parametrize(
    "seeds",
    [range(40), pytest.param(range(40, 1000), marks=[pytest.mark.slow, pytest.mark.timeout(900)])],
    ids=str,
)
def test_no_block_leaks_or_has_two_owners_and_no_token_changes(seeds):
    worlds = [live(seed) for seed in seeds]
    # What the events are meant to provoke did happen.
    assert sum(world.roster.preemptions for world in worlds) > len(worlds)
    assert sum(world.restored for world in worlds) > len(worlds)
    assert sum(len(world.cancelled) for world in worlds) > len(worlds)
    assert any(sum(world.scheduler.speculator.accepted_by_position[3:]) for world in worlds)
