"""The scheduler and the cache manager under random events, against a device made of Python lists.

The device's KV of a token is a hash of the token and of all before it. So a block that is stale,
or was given to two sequences, shows as soon as anything attends to it. A recurrent state is the
same hash, for the last token that it has taken in.
"""

import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

import pytest

from baton.engine.cache.layout import CacheLayout, Policy
from baton.engine.cache.manager import CacheManager
from baton.engine.scheduling.budget import Budget
from baton.engine.scheduling.queues import RequestQueues
from baton.engine.scheduling.scheduler import Scheduler
from baton.engine.scheduling.sequence import Sequence
from baton.engine.speculation.ngram import NgramProposer
from baton.engine.speculation.policy import Speculator
from baton.engine.speculation.proposer import Proposer
from baton.proto.sampling import SamplingParams
from baton.proto.steps import StepResult

BLOCK, STOP = 16, 9
FULL, RECURRENT = Policy(), Policy(is_recurrent=True)
LAYOUTS = [
    CacheLayout(BLOCK),
    CacheLayout(BLOCK, (Policy(window=21),)),
    CacheLayout(BLOCK, (FULL, Policy(window=16)), (1, 1)),
    CacheLayout(BLOCK, (FULL, Policy(window=5), Policy(window=40)), (5, 2, 1)),
    CacheLayout(BLOCK, (FULL, Policy(window=24, chunked=True)), (3, 1)),
    CacheLayout(BLOCK, (RECURRENT,)),
    CacheLayout(BLOCK, (FULL, RECURRENT), (3, 1)),
    CacheLayout(BLOCK, (FULL, Policy(window=21), RECURRENT), (2, 3, 2)),
]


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


class Memory:
    """A write to a slab destroys whatever another group had there."""

    def __init__(self, layout):
        self.layout, self.slabs = layout, defaultdict(dict)

    def read(self, group, block):
        slab = self.slabs[block // self.layout.blocks_per_slab[group]]
        return slab.get(group, {}).get(block, {})

    def write(self, group, block, values):
        index = block // self.layout.blocks_per_slab[group]
        assert index
        blocks = self.slabs[index].get(group, {})
        self.slabs[index] = {group: blocks | {block: self.read(group, block) | values}}


class Device:
    def __init__(self, layout):
        self.rows, self.kv, self.host = {}, Memory(layout), Memory(layout)
        self.policies, self.records, self.half = layout.policies, [{}, {}], 0

    def move(self, moves):
        for to_host, group, source, target in moves.copies:
            old, new = (self.kv, self.host) if to_host else (self.host, self.kv)
            new.write(group, target, old.read(group, source))

    def run(self, plan):
        for new in plan.rows:
            self.rows[new.row] = Row(len(new.tokens), new.limit, dict(enumerate(new.tokens)))
        for patch in plan.blocks:
            self.rows[patch.row].tables[patch.group].update(enumerate(patch.values, patch.start))
        for patch in plan.drafts:
            row = self.rows[patch.row]
            row.tokens.update(e for e in enumerate(patch.values, patch.start) if e[0] >= row.length)
        for group, source, target in plan.copies:
            self.kv.write(group, target, self.kv.read(group, source))
        self.spans = plan.spans or self.spans
        if any(span.tentative for span in self.spans):
            self.half = 1 - self.half
            self.records[self.half] = {}
        result = StepResult([], [], 0.01)
        for span in self.spans:
            drawn, count = self._feed(self.rows[span.row], span)
            result.tokens += drawn
            result.counts += [count, *[0] * len(drawn)][: len(drawn)]
        return result

    def _advance_state(self, group, table, span, first, states):
        """As the recurrent kernels do. `table` has a `RowState`, and then the entries."""
        start, end = table[1] or first, first + span.count - span.tentative
        assert not start or self.kv.read(group, table[0])[0] == states[start - 1]
        for position in range(start, first):
            assert self.records[table[2]][span.row, position] == states[position]
        self.kv.write(group, table[0], {0: states[end - 1]})
        if (boundary := end - end % BLOCK) > start and (snapshot := table[2 + end // BLOCK]):
            self.kv.write(group, snapshot, {0: states[boundary - 1]})
        table[1], table[2] = end * bool(span.tentative), self.half
        self.records[self.half] |= {(span.row, at): states[at] for at in range(end, len(states))}

    def _feed(self, row, span):
        first = row.length + span.offset
        states = kv_of(row.tokens.get(at, 0) for at in range(first + span.count))
        end = min(first + span.count, row.limit - 1)
        for group, (is_recurrent, window, chunked) in enumerate(
            self.policies if first < end else ()
        ):
            table = row.tables[group]
            if is_recurrent:
                self._advance_state(group, table, span, first, states)
                continue
            seen = first % window if chunked else (window or end) - 1  # before the first token
            for at in range(max(first - seen, 0), end):
                if at < first:
                    assert self.kv.read(group, table[at // BLOCK])[at % BLOCK] == states[at]
                else:
                    self.kv.write(group, table[at // BLOCK], {at % BLOCK: states[at]})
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
        self.arrived, self.next_tokens = self.seq.num_computed_tokens, None
        self.end = len(self.seq.tokens) - (not self.computes)

    def advance(self):
        seq, world = self.seq, self.world
        if self.computes and self.next_tokens is None and world.rng.random() < 0.4:
            state = kv_of(seq.tokens)[-1]
            outputs = [seq.output(c, [draw(state, c)], None) for c in (seq.choice, *seq.forks)]
            world.record(outputs)
            self.next_tokens = {o.choice: o.tokens[0] for o in outputs if not o.finish}
        end = min(self.arrived + world.rng.randrange(40), self.end)
        states = kv_of(seq.tokens)
        starts = world.cache.transfers.starts(seq.num_computed_tokens, self.end)
        for group, start in zip(world.cache.groups, starts, strict=True):
            for at in range(max(self.arrived, start), end):
                (block,) = group.blocks_between(seq.block_table, at, at + 1)
                world.device.kv.write(group.index, block, {at % BLOCK * group.grows: states[at]})
        self.arrived = end
        if (end == len(seq.tokens) and self.next_tokens is not None) or world.rng.random() < 0.05:
            self.give_up()

    def give_up(self):
        if self.arrived < self.end and self.world.cache.transfers.is_all_or_nothing(
            self.seq.num_computed_tokens, self.end
        ):
            self.arrived = self.seq.num_computed_tokens
        self.world.queues.stop_receiving(self.seq, self.arrived, self.next_tokens)


class World:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        layout = LAYOUTS[seed % len(LAYOUTS)]
        self.capacity = rng.choice([6, 10, 40])
        slabs = layout.slabs_for(self.capacity, 1 + self.capacity // 4)
        caching = rng.random() < 0.8
        self.cache = CacheManager(layout, slabs, rng.choice([0, 2, 20]), caching=caching)
        self.queues = RequestQueues(self.cache, rng.choice([1, 3, 8]))
        self.budget = Budget(
            tokens=rng.choice([8, 24, 200]),
            samples=12,
            tokens_beside_decodes=rng.choice([6, 64]),
            attention_parity=100,
            decode_steps=rng.choice([None, 1, 5]),
        )
        proposer = rng.choice([Proposer(), NgramProposer(4)])
        self.scheduler = Scheduler(self.queues, self.budget, Speculator(proposer))
        self.device, self.stems = Device(layout), [rng.choices([1, 2, 3], k=60) for _ in range(3)]
        self.queued, self.ran = deque(), deque()  # steps before and after the device ran them
        self.sequences, self.cancelled, self.chats = set(), set(), []
        self.wanted, self.outputs, self.tiers, self.restored = {}, defaultdict(list), {}, 0

    def arrive(self):
        rng, job = self.rng, len({job for job, _ in self.wanted})
        prompt = [
            *rng.choice(self.stems)[: rng.randrange(60)],
            *rng.choices([1, 2, 3], k=rng.randint(1, 20)),
        ]
        if self.wanted and rng.random() < 0.3:  # the next turn of a chat
            prompt = [*rng.choice(self.chats)[:80], 1]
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
            queue_order=job + 4 * priority,
            request_id=rng.choice([0, job + 1]),
            tokens=prompt.copy(),
            prompt_length=len(prompt),
            stop_ids=(STOP,),
            hash_root=b"root",
        )
        if rng.random() < 0.4:
            seq.source = FarWorker(self, seq)
        self.wanted |= {(job, c): continuation(prompt, c, max_tokens) for c in (0, *seq.forks)}
        self.chats.append(prompt + self.wanted[job, 0])
        self.queues.add(seq)

    def cancel(self):
        if jobs := [seq.job for seq in self.queues]:
            self.cancelled.add(job := self.rng.choice(jobs))
            for seq in [seq for seq in self.queues if seq.job == job]:
                self.queues.finish(seq)

    def schedule(self):
        if len(self.queued) + len(self.ran) < 2 and (step := self.scheduler.schedule()):
            assert sum(span.count for span in step.spans) <= self.budget.tokens
            assert sum(span.samples for span in step.spans) <= self.budget.samples
            self.move()
            self.queued.append(step)
            self.scheduler.note_launched(step)

    def move(self):
        """At once, ahead of the steps that are queued, as on a stream of its own."""
        if moves := self.cache.take_moves():
            self.restored += sum(not move.to_host for move in moves.copies)
            self.device.move(moves)

    def run(self):
        if self.queued:
            self.ran.append((step := self.queued.popleft(), self.device.run(step.plan)))

    def commit(self):
        if self.ran:
            self.record(self.scheduler.commit(*self.ran.popleft()))

    def receive(self):
        if self.queues.receiving:
            self.rng.choice(list(self.queues.receiving)).source.advance()

    def record(self, outputs):
        for output in outputs:
            key = output.job, output.choice
            assert output.position == len(self.outputs[key])
            self.outputs[key] += output.tokens
            assert (output.finish is not None) == (self.outputs[key] == self.wanted[key])

    def audit(self):
        self.sequences |= set(self.queues)
        steps = [*self.queued, *(step for step, _ in self.ran)]
        for group, policy in zip(self.cache.groups, self.device.policies, strict=True):
            tables = [seq.block_table for seq in self.sequences if seq.block_table]
            held = Counter(block for table in tables for block in group.held(table))
            copies = [c for step in steps for c in step.plan.copies if c.group == group.index]
            held += Counter(block for copy in copies for block in copy[1:])
            assert all(group.pool.num_holders(block) == count for block, count in held.items())
            assert group.pool.num_held == len(held)
            for seq in self.queues.running if policy.window else ():
                table, position = seq.block_table, seq.num_computed_tokens
                if seq.started and table.freed_at == position:
                    behind = max(position - policy.window, 0) // BLOCK
                    if policy.chunked:
                        behind = max(position - 1, 0) // policy.window * policy.window // BLOCK
                    assert not any(table.groups[group.index][:behind])
        rows = [seq.row for seq in self.sequences if seq.row is not None]
        assert len(rows) == len(set(rows))
        self.tiers |= self.cache.take_changes()
        listed = self.cache.groups[0]
        for digest, tier in self.tiers.items():
            if listed.grows:
                assert (tier == "device") == ((digest,) in listed.pool)
                assert (tier == "host") == ((digest,) in listed.host_pool)
            elif listed.has((digest,)):
                assert tier


def live(seed):
    world = World(seed)
    work = [world.schedule, world.run, world.commit, world.receive]
    for event in world.rng.choices(
        [*work, world.arrive, world.cancel], [30, 30, 30, 10, 2, 0.4], k=900
    ):
        event()
        world.audit()
    for _ in range(5000):
        if not (list(world.queues) or world.queued or world.ran):
            break
        for event in work:
            event()
            world.audit()
    assert not any(world.cache.num_held)
    world.cache.reset()
    assert not any((world.tiers | world.cache.take_changes()).values())
    for key, wanted in world.wanted.items():
        got = world.outputs[key]
        assert got == (wanted[: len(got)] if key[0] in world.cancelled else wanted)
    return world


def test_an_urgent_hand_over_takes_the_blocks_of_waiting_sequences():
    assert live(703).queues.preemptions < 1000  # else it preempts one sequence for ever


@pytest.mark.parametrize(
    "seeds",
    [range(42), pytest.param(range(42, 1000), marks=[pytest.mark.slow, pytest.mark.timeout(900)])],
    ids=str,
)
def test_no_block_leaks_or_has_two_owners_and_no_token_changes(seeds):
    worlds = [live(seed) for seed in seeds]
    # What the events are meant to provoke did happen.
    assert sum(world.queues.preemptions for world in worlds) > len(worlds)
    assert sum(world.restored for world in worlds) > len(worlds)
    for layout in LAYOUTS:
        assert any(w.queues.device_hit_tokens for w in worlds if w.cache.layout == layout)
    assert sum(len(world.cancelled) for world in worlds) > len(worlds)
    assert any(sum(world.scheduler.speculator.accepted_by_position[3:]) for world in worlds)
