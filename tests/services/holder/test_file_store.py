"""CPU workers that share one copy of the weights, with no holder."""

import os
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from baton.engine.execution import startup
from baton.models.layers.loader import Loader
from baton.services.common.shared_weights.file_store import FileStore
from baton.services.common.shared_weights.setup import FILE_VARIABLE
from tests.engine import support
from tests.engine.support import generate, make_engine, random_prompt, request
from tests.engine.weights.test_reloader import SMALL, changed, retrained, scores, update
from tests.models.support import config_of, save_random
from tests.services.holder.support import Up
from tests.support.checkpoints import save_tiny_llama
from tests.support.oracle import greedy_tokens

PROMPT = random_prompt(40, 0)


@pytest.fixture
def opened(tmp_path):
    (path := tmp_path / "weights").touch()

    def opened(identity=""):
        (store := FileStore(str(path))).open(identity)
        return store

    return opened


def test_a_second_worker_reads_no_matrix(opened, tmp_path, monkeypatch):
    model = save_random(tmp_path / "model", config_of("mixtral"))

    def answer(store):
        monkeypatch.setattr(support, "load_model", partial(startup.load_model, store=store))
        (answer,) = generate(make_engine(model, quantization="fp8"), request(PROMPT, 4, logprobs=0))
        return answer.logprobs

    own, first = answer(None), answer(opened())
    monkeypatch.delattr(Loader, "matrix")
    assert answer(opened()) == first == own


def test_tied_embeddings_are_held_once(opened, tmp_path, monkeypatch):
    sizes = []
    for tied in (True, False):
        store = opened()
        monkeypatch.setattr(support, "load_model", partial(startup.load_model, store=store))
        make_engine(save_tiny_llama(tmp_path / str(tied), tie_word_embeddings=tied))
        sizes.append(store.loaded_bytes() - sum(sizes))
    assert sizes[0] < sizes[1] - 50_000


def test_a_write_stays_with_its_worker(opened):
    (ours,), (theirs,) = (opened().get("a", lambda: [torch.ones(5000)]) for _ in range(2))
    ours.zero_()
    assert theirs.all()
    assert opened().get("a", list)[0].all()


@pytest.mark.parametrize("tied", [False, True])
def test_an_update_stays_with_its_worker(opened, tmp_path, monkeypatch, tied):
    """The first update fits the shared panels of 16 bits, and the second does not."""

    def round_all(tensors):
        tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items()}

    def start(model, store=None):
        monkeypatch.setattr(support, "load_model", partial(startup.load_model, store=store))
        return make_engine(model, enable_prefix_caching=False, **SMALL)

    base = save_tiny_llama(tmp_path / "base", tie_word_embeddings=tied)
    wide = retrained(base, tmp_path / "wide")
    old, narrow = (changed(each, tmp_path / f"{each.name}16", round_all) for each in (base, wide))
    ours, theirs, before = start(old, opened()), start(old, opened()), scores(start(old))
    for new in (narrow, wide):
        update(ours, new)
        assert before != scores(ours) == scores(start(new))
        assert scores(theirs) == scores(start(old, opened())) == before


def test_other_weights_are_not_taken_for_these(opened):
    opened("old").get("a", lambda: [torch.ones(3)])
    assert not opened("new").get("a", lambda: [torch.zeros(3)])[0].any()


def test_a_record_that_was_left_unfinished_is_made_again(opened):
    with pytest.raises(TypeError):  # after its tensor has been written
        opened().get("a", lambda: [torch.full((5000,), 7.0), object()])
    opened().get("a", lambda: [torch.ones(3)])
    opened().get("b", lambda: [torch.zeros(2)])
    store = opened()
    assert [store.get(name, list)[0].tolist() for name in "ab"] == [[1, 1, 1], [0, 0]]


@pytest.mark.slow
def test_a_pair_and_a_restarted_worker_map_one_file(tiny_model, tmp_path):
    expected = greedy_tokens(tiny_model, PROMPT, 8)
    with Up(tmp_path, tiny_model, "--device", "cpu", "--speculate", "off") as up:
        assert up.tokens(PROMPT, 8) == expected
        workers = [psutil.Process(row["pid"]) for row in up.workers()]
        (path,) = {worker.environ()[FILE_VARIABLE] for worker in workers}
        before = os.stat(path)
        for worker in workers:
            assert f" {before.st_ino} " in Path(f"/proc/{worker.pid}/maps").read_text()
        up.kill("decode-0")
        up.wait_for_lives(prefill=1, decode=2)
        assert up.tokens(PROMPT, 8) == expected
        assert os.stat(path).st_size == before.st_size
