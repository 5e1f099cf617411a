"""Speculation across a hand-over, with and without tensor parallelism."""

import psutil
import pytest

from tests.engine.speculation.test_speculation import NARROW
from tests.engine.support import generate, make_engine, random_prompt, request
from tests.services.worker.support import complete, growth, pair, tokens_of
from tests.support.cluster import wait_for

SAMPLED = {"temperature": 1.5, "seed": 4, "n": 2, **NARROW}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "prefill_tp", "decode_tp"),
    [
        ("eagle-3", 1, 2),
        slow("draft", 1, 1),
        slow("draft", 2, 3),
        slow("eagle", 4, 1),
        slow("mlp", 1, 2),
    ],
)
def test_a_drafts_cache_is_handed_over_too(deep_model, drafts, name, prefill_tp, decode_tp):
    kind, draft = drafts[name]
    prompt = random_prompt(70, 0)
    settings = {"speculate": kind, "draft_model": str(draft.folder), "decode_steps": 3}
    alone = make_engine(deep_model, ahead=False, **settings)
    (wanted,) = generate(alone, request(prompt, 60, **SAMPLED))

    flags = ("--speculate", kind, "--draft-model", draft.folder, "--decode-steps", 3)
    prefill = ("--tensor-parallel-size", prefill_tp, "--max-num-batched-tokens", 32)
    with pair(deep_model, prefill, ("--tensor-parallel-size", decode_tp), flags) as cluster:
        with growth(cluster, cluster.decode) as grown:
            choices = complete(cluster, prompt, 60, **SAMPLED)["choices"]
        assert {each["index"]: each["token_ids"] for each in choices} == wanted.choices
        assert grown["prefill_tokens"] == 0
        # With a wrong or missing cache, other drafts would have been made.
        assert grown["accepted_tokens"] == pytest.approx(alone.load().accepted_tokens, abs=2)
        assert grown["accepted_tokens"] > 10

        if decode_tp > 1:
            ranks = psutil.Process(cluster.decode.pid).children()
            cluster.decode.expected = False
            ranks[-1].kill()
            assert cluster.decode.process.wait(10) == 1
            assert f"rank {decode_tp - 1} has ended" in cluster.decode.log()
            wait_for(lambda: not any(map(is_alive, ranks)), 10)
            assert tokens_of(cluster, prompt, 60, **SAMPLED) == wanted.tokens


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
