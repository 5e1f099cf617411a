"""`baton up` with a holder, as real processes on a stand-in for a card."""

import os
import signal

import psutil
import pytest

from baton.services.common.shared_weights.setup import OFFER_VARIABLE
from tests.engine.support import random_prompt
from tests.services.holder import stand_in
from tests.services.holder.support import Up, tokens_in
from tests.support.oracle import greedy_tokens

pytestmark = pytest.mark.slow
PROMPT = random_prompt(40, 0)


def up_on_a_card(model, folder, **env):
    env |= {stand_in.FOLDER_VARIABLE: str(folder), "CUDA_VISIBLE_DEVICES": ""}
    flags = ("--device", "auto", "--speculate", "off")
    return Up(folder, model, *flags, env=env, baton=(*stand_in.COMMAND, "baton"))


def test_a_worker_dies_and_then_the_holder(tiny_model, tmp_path):
    expected = greedy_tokens(tiny_model, PROMPT, 200)
    with up_on_a_card(tiny_model, tmp_path, PYTORCH_ALLOC_CONF="expandable_segments:True") as up:
        assert up.tokens(PROMPT, 200) == expected
        assert "PYTORCH_ALLOC_CONF" not in up.child("weights-0").environ()
        assert not any("libtorch" in m.path for m in psutil.Process(up.process.pid).memory_maps())

        up.kill("decode-0")
        up.wait_for_lives(prefill=1, decode=2)
        (holder,) = up.pids("weights-0")
        mapped = psutil.Process(up.pids("decode-0")[-1]).memory_maps()
        assert any(f"memory-{holder}-" in each.path for each in mapped)
        assert up.tokens(PROMPT, 200) == expected

        with up.stream(PROMPT, 200) as lines:
            up.kill("weights-0")
            assert tokens_in(lines) == expected
        assert up.tokens(PROMPT, 200) == expected
        up.wait_for_lives(prefill=1, decode=2)

        with up.stream(PROMPT, 200) as lines:
            up.kill("decode-0")
            assert tokens_in(lines) == expected
        up.wait_for_lives(prefill=2, decode=3)
        assert len(up.pids("weights-0")) == 2
        assert up.tokens(PROMPT, 200) == expected

        os.killpg(up.process.pid, signal.SIGINT)
        assert up.wait_gone() == 0
        assert "Traceback" not in up.log()


@pytest.mark.parametrize("call", ["export", "open"])
def test_without_ipc_each_worker_loads_its_own(tiny_model, tmp_path, call):
    with up_on_a_card(tiny_model, tmp_path, **{stand_in.REFUSAL_VARIABLE: call}) as up:
        assert up.tokens(PROMPT, 8) == greedy_tokens(tiny_model, PROMPT, 8)
        assert f"the weights cannot be shared: the card will not {call}" in up.log()
        assert "Traceback" not in up.log()
        assert not psutil.pid_exists(*up.pids("weights-0"))
        for row in up.workers():
            assert OFFER_VARIABLE not in psutil.Process(row["pid"]).environ()
