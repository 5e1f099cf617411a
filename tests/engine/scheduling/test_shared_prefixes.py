"""Sequences that decode after one prefix, through the GPU's attention kernel."""

from dataclasses import replace
from itertools import chain

import pytest
import torch

from baton.engine.execution import device
from baton.kernels.attention.shared_prefix import plan_shared_work
from baton.kernels.backend import kernels_for
from tests.engine.support import generate, make_engine, random_prompt, request
from tests.kernels.interpreter import speed_up_interpreter
from tests.support.checkpoints import save_tiny_llama
from tests.support.oracle import greedy_tokens

ONE, OTHER = random_prompt(650, 1), random_prompt(520, 2)
# Two families of prompts take turns. The fifth has too little in common with the first.
PROMPTS = [[*ONE, 1], [*OTHER, 2], [*ONE, 3, 4], [*OTHER, 5], ONE[:500], [*ONE[:600], 6]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("long"), max_position_embeddings=1024)


def record_sharing(engine, note=lambda span, job: (job, span.shared)):
    """Fills the returned list with a note on each step's decodes."""
    runner, steps = engine.model.runner, []
    launch = runner.launch

    def recording(plan):
        jobs = {seq.row: seq.job for seq in engine.queues.running}
        steps.append([note(span, jobs[span.row]) for span in plan.spans if not span.is_prompt])
        return launch(plan)

    runner.launch = recording
    return steps


def test_sequences_with_the_same_blocks_become_neighbours(model):
    engine = make_engine(model)
    generate(engine, request(ONE, 1), request(OTHER, 1))
    steps = record_sharing(engine)
    generate(engine, *(request(prompt, 4) for prompt in PROMPTS))
    assert max(steps, key=len) == [(4, 0), (0, 0), (2, 640), (5, 592), (1, 0), (3, 512)]


def test_equal_tokens_in_other_blocks_are_not_shared(model):
    engine = make_engine(model, enable_prefix_caching=False)
    steps = record_sharing(engine)
    generate(engine, request(ONE, 8), request(ONE, 8))
    assert max(steps, key=len) == [(0, 0), (1, 0)]
    generate(engine, request(ONE, 4, n=2))  # the choices of one request hold the prompt's blocks
    assert [(0, 0), (0, 640)] in steps


@pytest.mark.parametrize("drafts", [False, True])
def test_the_text_is_that_of_transformers(model, monkeypatch, drafts):
    pytest.importorskip("triton")
    from baton.kernels.attention import paged_triton

    def attend(queries, cache, batch, scoring):
        """The interpreter takes only the steps that it must, since it is slow."""
        is_shared = batch.short[:, 6].any()
        return (paged_triton if is_shared else own).paged_attention(queries, cache, batch, scoring)

    if not (on_gpu := torch.cuda.is_available()):
        speed_up_interpreter()
        own = kernels_for(torch.device("cpu"))
        mixed = replace(own, plan_attention=plan_shared_work, paged_attention=attend)
        monkeypatch.setattr(device, "kernels_for", lambda _: mixed)
    settings = {"speculate": "draft", "draft_model": str(model)} if drafts else {}
    engine = make_engine(model, device="cuda" if on_gpu else "cpu", max_num_seqs=8, **settings)
    generate(engine, request(ONE, 1), request(OTHER, 1))
    steps = record_sharing(engine, lambda span, _: span.count if span.shared else 0)
    counts = [2, 4, 4, 3, 4, 4]  # the first ends before the others
    answers = generate(engine, *map(request, PROMPTS, counts))
    assert max(chain(*steps)) > drafts
    for prompt, count, answer in zip(PROMPTS, counts, answers, strict=True):
        assert answer.tokens == greedy_tokens(model, prompt, count)
