"""Prompts that hold more media than the pool of towers' outputs does, and items that come late."""

import asyncio
import random

import pytest

from baton.engine.execution.graphs import Graphs
from baton.engine.media.cache import MediaCache, MediaUse
from baton.proto.control import Generate
from baton.proto.hashing import LazyChain, chain_hashes
from baton.proto.media import MediaItem
from baton.services.common.settings import GatewaySettings
from baton.services.gateway.api.openai.chat import read_chat
from baton.services.gateway.prompt.media.loader import MediaLoader
from baton.services.gateway.prompt.media.placement import place
from tests.engine.support import Answer, make_engine, request
from tests.models.towers.support import (
    openai_messages,
    picture,
    reference,
    reference_answer,
    reference_inputs,
)


@pytest.fixture(scope="module")
def folder(vision_model):
    return vision_model("qwen2_5_vl")


def prepared(folder, turns):
    """A prompt's tokens, and its media."""
    loader = MediaLoader(folder, reference(folder)[1].tokenizer, GatewaySettings())
    chat = asyncio.run(loader.load(read_chat({"messages": openai_messages(turns)}), "", 10**6))
    tokens = reference_inputs(folder, turns)["input_ids"][0].tolist()
    return tokens, place("messages", list(chat.media.values()), tokens)


def test_a_small_pool_late_inputs_preemption_and_cancels(folder):
    # Each picture takes three of the seven blocks, and the KV pool holds two prompts.
    sizes = {"mm_cache_tokens": 112, "num_blocks": 22, "max_num_batched_tokens": 48}
    engine, rng = make_engine(folder, **sizes), random.Random(0)
    chats = [[[*map(picture, rng.sample(range(5), 3)), "?"]] for _ in range(6)]
    answers, inputs, wanted = [Answer() for _ in chats], {}, []
    for job, turns in enumerate(chats):
        tokens, media = prepared(folder, turns)
        inputs |= media.inputs
        fields = request(tokens, 90 if job < 2 else 8, n=1 + job % 2)
        engine.submit(engine.sequence_for(Generate(job=job, media=media.items, **fields)))

    while (outputs := engine.step()) is not None or engine.load().running:
        for output in outputs or ():
            answers[output.job].add(output)
        wanted += engine.media.take_wanted()
        if any(use.job == 5 for entry in wanted for use in entry.users):
            engine.cancel(5)
        if wanted and rng.random() < 0.3:
            entry = wanted.pop(rng.randrange(len(wanted)))
            engine.media.provide(entry, inputs[entry.item.hash])

    for turns, answer in zip(chats[:5], answers, strict=False):
        expected = reference_answer(folder, turns, len(answer.tokens))[1]
        assert len(expected) >= 8
        assert all(tokens == expected for tokens in answer.choices.values())
    load = engine.load()
    assert (load.waiting, load.blocks_held, answers[5].outputs) == (0, 0, [])
    assert load.preemptions
    engine.media.clear()
    assert len(engine.media._free) == 7


def test_positions_lag_in_steps_that_are_padded_as_for_graphs(folder, monkeypatch):
    monkeypatch.setattr(Graphs, "stage", lambda self, function: function)
    engine = make_engine(folder, num_blocks=50, max_num_batched_tokens=48)
    runner, answers, buckets = engine.model.runner, [Answer(), Answer()], set()
    runner.rank.graphs.buckets, runner.rank.graphs.prompt_buckets = [4], [48]
    chats = [[[picture(0), "Text after it, for a chunk of its own. " * 2]], [["No picture"]]]
    for job, turns in enumerate(chats):
        tokens, media = prepared(folder, turns)
        fields = request(tokens, 12, logprobs=0)
        engine.submit(
            engine.sequence_for(Generate(job=job, media=media.items, **fields), media.inputs)
        )
    while (outputs := engine.step()) is not None:
        for output in outputs:
            answers[output.job].add(output)
        if runner._batch.bucket:
            buckets.add(runner._batch.bucket.tokens)
    assert buckets == {4, 48}
    for turns, answer in zip(chats, answers, strict=True):
        _, tokens, values = reference_answer(folder, turns, 12)
        assert answer.tokens == tokens
        assert [each.value for each in answer.logprobs] == pytest.approx(values, abs=2e-4)


def test_an_item_that_the_tower_refuses_ends_only_its_job(folder):
    engine, answer = make_engine(folder, num_blocks=50), Answer()
    tokens, media = prepared(folder, [[picture(0)]])
    job = Generate(job=0, media=media.items, **request(tokens, 4))
    engine.submit(engine.sequence_for(job, dict.fromkeys(media.inputs, b"\x80")))
    while engine.step() is not None:
        pass
    assert "the tower refused" in engine.failures.pop(0)
    engine.submit(engine.sequence_for(job, media.inputs))
    while (outputs := engine.step()) is not None:
        list(map(answer.add, outputs))
    assert answer.tokens == reference_answer(folder, [[picture(0)]], 4)[1]
    with pytest.raises(ValueError, match="does not fit"):
        engine.sequence_for(Generate(job=1, media=media.items, **request(tokens[:20])))


@pytest.mark.parametrize("start", [0, 15, 16, 300, 511])
def test_an_items_hash_is_in_every_block_hash_from_its_start_on(start):
    tokens, before = [7] * 600, start // 16
    items = [
        (MediaItem(modality="image", hash=h * 16, start=start, num_rows=1),) for h in (b"a", b"b")
    ]
    plain, one, other = (chain_hashes(b"", tokens, media=each) for each in ((), *items))
    assert plain[:before] == one[:before] == other[:before]
    assert len({*plain[before:], *one[before:], *other[before:]}) == 3 * (len(plain) - before)
    assert list(LazyChain(b"", tokens, items[0])) == one
    assert all(chain_hashes(b"", tokens, one[:n], items[0]) == one[n:] for n in (1, 17, 20, 33))


def test_rows_that_a_dead_sender_pins_are_forgotten_too():
    """Or an update of the weights would leave the old tower's rows in use."""
    cache = MediaCache(2, lambda _: None)

    def entry_for(key):
        use = MediaUse(
            0, (MediaItem(modality="image", hash=key, start=0, num_rows=5),), inputs={key: b""}
        )
        cache.reserve(use, 0)
        while cache.has_work:
            cache.run_next()
        return use.held.get(0)

    old = entry_for(b"a")
    old.pins += 1
    old.users[0].release()
    cache.clear()
    new = entry_for(b"a")
    assert (cache.tower_runs, new.blocks == old.blocks, entry_for(b"b")) == (2, False, None)
    old.pins -= 1
    assert entry_for(b"b").blocks == old.blocks
