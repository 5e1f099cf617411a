"""Eviction that knows conversations."""

import random

import pytest

from baton.engine.cache.block_table import BlockTable
from baton.engine.cache.conversations import RETURNING_SECONDS, Conversations, Turn
from baton.engine.cache.layout import CacheLayout, Policy
from baton.engine.cache.manager import CacheManager
from baton.proto.hashing import chain_hashes
from tests.engine.scheduling import test_scheduler
from tests.engine.support import generate, make_engine, random_prompt, request

PLAIN = CacheLayout(16)
WINDOWED = CacheLayout(16, (Policy(), Policy(window=32)), (2, 1))


class Cache:
    """A cache of 100 whole blocks, in either tier, through which prompts pass one by one."""

    def __init__(self, layout=PLAIN, on_host=False):
        sizes = (20, 100) if on_host else (100, 0)
        self.manager = CacheManager(layout, *map(layout.slabs_for, sizes))
        self.conversations, self.now, self._jobs = Conversations(self.manager), 0, 0
        self.manager.marks.clock = lambda: self.now

    def hit(self, prompt):
        return self.manager.find_prefix(chain_hashes(b"", prompt), len(prompt) // 16).length * 16

    def run(self, prompt, owner=None, seconds=300):
        manager, table, hashes = self.manager, BlockTable(), chain_hashes(b"", prompt)
        prefix = manager.find_prefix(hashes, len(hashes))
        assert manager.allocate(table, prefix, 0, len(prompt), "compute") is not None
        manager.publish(table, hashes, len(hashes))
        manager.truncate(table, 0)
        self._jobs += 1
        turn = Turn(hashes, len(prompt), prefix.length * 16)
        self.conversations.note(turn, "", self._jobs)
        if owner:
            self.conversations.mark(turn, owner, seconds)
        return prompt

    def flood(self, owner=None):
        for _ in range(40):
            self.run(random_prompt(160, f"flood {self._jobs}"), owner)


@pytest.fixture(params=[(PLAIN, False), (PLAIN, True), (WINDOWED, False), (WINDOWED, True)])
def cache(request):
    return Cache(*request.param)


def test_a_mark_outlasts_prompts_that_were_seen_once_until_its_deadline(cache):
    short = cache.run(random_prompt(160, 0), "a", 300)
    long = cache.run(random_prompt(160, 1), "a", 3600)
    cache.run(long, "a", 300)  # which does not shorten it
    unmarked = cache.run(random_prompt(160, 2))
    cache.flood()
    assert list(map(cache.hit, (short, long, unmarked))) == [160, 160, 0]
    cache.now = 301
    cache.flood()
    assert list(map(cache.hit, (short, long))) == [0, 160]
    cache.now = 3601
    cache.flood()
    assert cache.hit(long) == 0
    assert not any(cache.manager.num_held)


def test_one_owner_cannot_displace_another_or_fill_the_cache(cache):
    modest = cache.run(random_prompt(160, 0), "modest")
    cache.flood("greedy")
    unmarked = cache.run(random_prompt(160, 1))
    for seed in range(2):
        cache.run(random_prompt(160, 2 + seed), "greedy")
    assert (cache.hit(modest), cache.hit(unmarked)) == (160, 160)


def test_marks_give_way_to_a_large_prompt_from_the_owner_with_the_most():
    cache = Cache()
    modest = cache.run(random_prompt(160, 0), "modest")
    cache.flood("greedy")
    cache.run(random_prompt(16 * 78, 1))
    assert cache.hit(modest) == 160
    cache.run(random_prompt(16 * 100, 2))
    assert cache.hit(modest) == 0


def test_many_owners_leave_a_quarter_to_the_rest():
    cache = Cache()
    prompts = [cache.run(random_prompt(16 * 20, owner), owner) for owner in "abcdef"]
    cache.flood()
    kept = [cache.hit(prompt) // 16 for prompt in prompts]
    assert 60 <= sum(kept) <= 75
    assert max(kept) - min(kept) <= 3


def test_a_conversation_that_returns_is_marked_even_after_its_eviction(cache):
    first = cache.run(random_prompt(200, 0))
    cache.flood()
    assert cache.hit(first) == 0
    second = cache.run(first[:-10] + random_prompt(82, 1))  # the template has changed its end
    cache.flood()
    assert cache.hit(second) == len(second)
    cache.now = RETURNING_SECONDS + 1
    cache.flood()
    assert cache.hit(second) == 0


def test_a_shared_system_prompt_makes_no_conversation():
    cache, system = Cache(), random_prompt(160, 0)
    prompts = [cache.run(system + random_prompt(48, 1 + seed)) for seed in range(4)]
    cache.flood()
    assert not any(map(cache.hit, prompts))


def test_the_engine_marks_a_second_turn_but_not_the_choices_of_a_first(tiny_model):
    engine = make_engine(tiny_model, num_blocks=24, max_model_len=200)
    chat, other = random_prompt(60, 0), random_prompt(60, 1)

    def cached(*prompts, n=1):
        answers = generate(engine, *(request(prompt, 2, n=n) for prompt in prompts))
        return [answer.outputs[0].cached_tokens for answer in answers]

    cached(chat)
    cached(random_prompt(5, 0), chat := chat + random_prompt(30, 2))  # as another job
    cached(other, n=2)
    for seed in range(4):
        cached(random_prompt(150, 3 + seed))
    assert cached(chat, other) == [80, 0]


def test_marks_leak_no_block_and_change_no_token(monkeypatch):
    marked = []

    class World(test_scheduler.World):
        def __init__(self, seed):
            super().__init__(seed)
            rng, conversations = random.Random(seed), Conversations(self.cache)
            self.cache.marks.clock = lambda: len(self.wanted)

            def mark(seq):
                turn = Turn(seq.hashes, seq.prompt_length, seq.cached_tokens or 0)
                conversations.mark(turn, rng.choice("ab"), rng.choice([3, 50]))
                marked.append(any(g.pool.num_marked for g in self.cache.groups))

            self.queues.on_finished = mark

    monkeypatch.setattr(test_scheduler, "World", World)
    for seed in range(14):
        groups = test_scheduler.live(seed).cache.groups
        assert not any(group.pool.num_marked or group.host_pool.num_marked for group in groups)
    assert sum(marked) > 50
