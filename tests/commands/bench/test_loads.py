import base64
import io
import json
import statistics
from itertools import pairwise

import pytest
from PIL import Image
from tokenizers import Tokenizer

from baton.bench.loads import Load
from baton.bench.settings import Level, LoadSettings
from baton.bench.words import COMMON_WORDS, words_of
from baton.models.loading.hub import fetch_checkpoint
from tests.support.checkpoints import SMOL_135M


def prompts(load, seed="0"):
    made = load.conversations(Level("concurrency", 1), COMMON_WORDS, seed)
    return [c.turns[0][0]["content"].split() for c in made]


def test_pictures_are_new_in_each_conversation_and_only_in_its_first_turn():
    load = Load(LoadSettings(load="multi-turn", requests=3, images=2, image_size=40))
    made = list(load.conversations(Level("concurrency", 1), COMMON_WORDS, "0"))
    urls = {part["image_url"]["url"] for c in made for part in c.turns[0][0]["content"][:-1]}
    assert len(urls) == 6
    files = (io.BytesIO(base64.b64decode(url.partition(",")[2])) for url in urls)
    assert {Image.open(file).size for file in files} == {(40, 40)}
    assert all(isinstance(c.turns[1][0]["content"], str) for c in made)


def test_the_default_count_grows_with_the_level():
    levels = [
        Level("concurrency", 1),
        Level("concurrency", 64),
        Level("rate", 0.5),
        Level("rate", 8),
    ]
    assert [Load(LoadSettings()).count(level) for level in levels] == [32, 256, 32, 240]
    assert {Load(LoadSettings(requests=5)).count(level) for level in levels} == {5}


@pytest.mark.parametrize("count", [1, 2, 32, 500])
def test_the_mean_gap_is_exact(count):
    load = Load(LoadSettings(requests=count, input_tokens=1))
    times = [c.arrival for c in load.conversations(Level("rate", 8), COMMON_WORDS, "0")]
    assert (len(times), times[0], times[-1]) == (count, 0, (count - 1) / 8)
    if count > 100:  # exponential gaps deviate by as much as their mean
        gaps = [later - earlier for earlier, later in pairwise(times)]
        assert statistics.stdev(gaps) == pytest.approx(1 / 8, rel=0.15)


def test_random_prompts_repeat_only_with_their_seed():
    load = Load(LoadSettings(requests=20, input_tokens=16))
    first = prompts(load)
    assert first == prompts(load)
    assert {len(prompt) for prompt in first} == {16}
    assert len({tuple(prompt[:8]) for prompt in first + prompts(load, "1")}) == 40


def test_shared_prefixes():
    settings = LoadSettings(load="shared-prefix", prefixes=3, prefix_tokens=20, input_tokens=8)
    made = prompts(Load(settings))
    assert {len(prompt) for prompt in made} == {28}
    assert len({tuple(prompt[:20]) for prompt in made}) == 3
    assert len({tuple(prompt[20:]) for prompt in made}) == len(made)


def test_each_run_goes_on_in_a_prompt_file(tmp_path):
    (path := tmp_path / "a.txt").write_text("a\nb\nc\n")
    load = Load(LoadSettings(prompts=path, requests=2))
    assert prompts(load) + prompts(load) == [["a"], ["b"], ["c"], ["a"]]


@pytest.mark.parametrize("scale", [1, 1 / 8])
def test_a_scaled_trace_keeps_its_sharing(tmp_path, scale):
    shapes = [(1000, 1200, [0, 1, 2]), (1500, 1104, [0, 1, 3]), (4000, 800, [0]), (4000, 800, [0])]
    rows = [
        {"timestamp": time, "input_length": length, "output_length": 40, "hash_ids": ids}
        for time, length, ids in shapes
    ]
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    load = Load(LoadSettings(trace=path, trace_scale=scale))
    a, b, c, d = made = prompts(load)
    assert [len(prompt) for prompt in made] == [length * scale for _, length, _ in shapes]
    block = int(512 * scale)
    for one, other, shared in [(a, b, 2 * block), (a, c, block), (c, d, block)]:
        assert one[:shared] == other[:shared]
        assert one[shared : shared + 4] != other[shared : shared + 4]
    replayed = load.conversations(Level("speed", 1), COMMON_WORDS, "0")
    timing = [(c.arrival, c.output_tokens) for c in replayed]
    assert timing == [(seconds, 40 * scale) for seconds in (0, 0.5, 3, 3)]


def test_each_word_is_one_token(tiny_model):
    smol = fetch_checkpoint(SMOL_135M, weights=False).folder
    for folder, words in [
        (smol, COMMON_WORDS),
        (smol, words_of(str(smol))),
        (tiny_model, words_of(str(tiny_model))),
    ]:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        assert len(tokenizer.encode("".join(words), add_special_tokens=False)) == len(words) > 50
