"""The MTP head in a checkpoint drafts what its reference does, and changes no token."""

import asyncio
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.engine.execution.graphs import Graphs, bucket_sizes, prompt_bucket_sizes
from baton.engine.speculation.costs import Curve
from baton.engine.speculation.heads import EagleDrafter
from baton.engine.speculation.ngram import NgramProposer
from baton.proto.errors import SetupError
from tests.engine.mtp_heads import LAYOUTS, PROMPTS, REPLY, MtpCheckpoint
from tests.engine.support import (
    DEVICES,
    generate,
    make_engine,
    random_prompt,
    record_drafts,
    request,
)
from tests.models.support import assert_logprobs_match, config_of, edit_json, save_random
from tests.services.worker.support import Client, address_of, complete, growth, pair, run_job

slow = pytest.mark.slow
FIRST, *OTHERS = LAYOUTS
TP, PP = "--tensor-parallel-size", "--pipeline-parallel-size"


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    made = {}

    def checkpoint(case):
        if case not in made:
            made[case] = MtpCheckpoint(tmp_path_factory.mktemp(case), case)
        return made[case]

    return checkpoint


@pytest.fixture(scope="module")
def qwen(checkpoints):
    return checkpoints(FIRST)


def engine_for(folder, **settings):
    return make_engine(folder, **{"speculate": "mtp", "max_model_len": 128} | settings)


def replies(engine, checkpoint, prompts=PROMPTS, length=REPLY):
    answers = generate(engine, *(request(prompt, length, logprobs=0) for prompt in prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        values = [each.value for each in answer.logprobs]
        assert_logprobs_match(checkpoint.folder, prompt, answer.tokens, values)
    return answers


def first_drafts_accepted(engine):
    return engine.load().accepted_by_position[0] / engine.load().drafted_by_position[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", [FIRST, *(pytest.param(case, marks=slow) for case in OTHERS)])
def test_the_head_drafts_as_its_reference_and_is_mostly_right(checkpoints, case, device):
    checkpoint = checkpoints(case)
    engine = engine_for(checkpoint.folder, device=device, max_num_batched_tokens=32, draft_tokens=3)
    with torch.inference_mode():
        for buffer in engine.model.runner.rank.cache.buffers:
            buffer.fill_(255)  # NaN
    seen = record_drafts(engine)
    replies(engine, checkpoint)
    assert first_drafts_accepted(engine) > 0.8
    assert engine.load().accepted_by_position[-1]
    assert len(seen) > 10
    for tokens, drafted in seen:
        assert drafted == checkpoint.drafts(tokens, len(drafted))


@slow
def test_a_hybrid_s_prefix_hits_come_in_steps_of_one_block(qwen):
    engine, first = engine_for(qwen.folder), PROMPTS[2]
    other = first[:33] + random_prompt(20, 0)
    turn = qwen.texts[2] + random_prompt(3, 1)
    seen, found = record_drafts(engine), []
    for prompt in (first, other, first, turn):
        found.append(replies(engine, qwen, [prompt])[0].outputs[0].cached_tokens)
    assert found == [0, 16, 32, 48]
    for tokens, drafted in seen[-8:]:  # the head's own KV came from the cache too
        assert drafted == qwen.drafts(tokens, len(drafted))


@slow
def test_choices_and_preemption_change_no_token(qwen):
    requests = [request(prompt, 50, n=2, temperature=0.3, seed=1) for prompt in PROMPTS]
    tight = engine_for(qwen.folder, num_blocks=20, max_model_len=90, decode_steps=2)
    plain = generate(engine_for(qwen.folder, speculate="off"), *requests)
    assert [a.choices for a in generate(tight, *requests)] == [a.choices for a in plain]
    assert tight.load().preemptions > 0 < tight.load().accepted_tokens


@slow
@pytest.mark.parametrize("case", [FIRST, "nemotron_h"])
def test_padding_as_for_graphs_writes_to_no_state(checkpoints, case, monkeypatch):
    monkeypatch.setattr(Graphs, "stage", lambda self, function: function)
    checkpoint = checkpoints(case)
    engine = engine_for(checkpoint.folder, max_num_seqs=2, max_num_batched_tokens=64)
    graphs = engine.model.runner.rank.graphs
    graphs.buckets, graphs.prompt_buckets = bucket_sizes(64), prompt_bucket_sizes(64)
    replies(engine, checkpoint)
    assert first_drafts_accepted(engine) > 0.8


@slow
def test_it_is_the_default_and_drafts_only_where_that_pays(qwen):
    for seconds, drafts in ((1e3, False), (0.0, True)):
        engine = engine_for(qwen.folder, speculate="auto")
        assert isinstance(engine.scheduler.speculator.proposer, EagleDrafter)
        costs = engine.model.costs
        costs.forward, costs.draft_pass = Curve({1: 1e-9, 64: 1e-9}), Curve({1: seconds})
        costs.correct = lambda *_: None
        replies(engine, qwen)
        assert (engine.load().accepted_tokens > 0) == drafts


@slow
@pytest.mark.parametrize("lacking", ["mtp.", "mtp.layers.0.mlp.up_proj"])
def test_without_the_announced_head_only_the_default_starts(qwen, tmp_path, caplog, lacking):
    folder = shutil.copytree(qwen.folder, tmp_path / "model")
    tensors = load_file(qwen.folder / "model.safetensors")
    kept = {name: each for name, each in tensors.items() if not name.startswith(lacking)}
    save_file(kept, folder / "model.safetensors")
    with caplog.at_level(logging.WARNING):
        engine = engine_for(folder, speculate="auto")
    assert isinstance(engine.scheduler.speculator.proposer, NgramProposer)
    assert ("cannot draft" in caplog.text) == (lacking != "mtp.")
    with pytest.raises(SetupError, match=f"MTP head: the weights in .* lack {lacking}"):
        engine_for(folder)


def test_what_cannot_draft_with_a_head_is_refused(tiny_model):
    with pytest.raises(SetupError, match="its config announces none"):
        engine_for(tiny_model)
    with pytest.raises(SetupError, match="uses no --draft-model"):
        engine_for(tiny_model, draft_model=str(tiny_model))
    with pytest.raises(SetupError, match="mtp does not work with --pipeline-parallel-size"):
        engine_for(tiny_model, pipeline_parallel_size=2)


@slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", ["qwen3_next", "deepseek_v3"])
def test_dummy_weights_have_a_head(tmp_path, case, device):
    save_random(tmp_path, config_of(case, **LAYOUTS[case][0]))
    (tmp_path / "model.safetensors").unlink()
    engine = engine_for(tmp_path, load_format="dummy", device=device)
    plain = engine_for(tmp_path, load_format="dummy", device=device, speculate="off")
    tokens = [generate(each, request(PROMPTS[1], 8))[0].tokens for each in (engine, plain)]
    assert tokens[0] == tokens[1]
    assert engine.load().draft_tokens
    assert engine.model.fingerprint != plain.model.fingerprint


@slow
def test_the_head_of_an_fp8_checkpoint_drafts_well(qwen, tmp_path):
    """As published: the layer's matrices are in blocks of FP8, and the head's `fc` is not."""
    folder = shutil.copytree(qwen.folder, tmp_path / "model")
    tensors = load_file(qwen.folder / "model.safetensors")
    for name in [n for n in tensors if n.startswith("mtp.layers") and n.endswith("proj.weight")]:
        blocks = tensors[name].unflatten(1, (-1, 32)).unflatten(0, (-1, 32))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        tensors[name] = (blocks / scales).view_as(tensors[name]).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(tensors, folder / "model.safetensors")
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    edit_json(folder / "config.json", quantization_config=method)
    replies(engine := engine_for(folder), qwen)
    assert first_drafts_accepted(engine) > 0.8


@slow
@pytest.mark.parametrize(
    ("case", "prefill"), [(FIRST, (TP, 1)), (FIRST, (PP, 2)), ("deepseek_v3", (TP, 1))], ids=str
)
def test_the_head_s_state_is_handed_over(checkpoints, case, prefill):
    """The prefill worker has the default, as one with stages must."""
    checkpoint, flags = checkpoints(case), ("--dtype", "float32", "--max-model-len", 128)
    alone = engine_for(checkpoint.folder, draft_tokens=1)
    replies(alone, checkpoint)
    decode = (TP, 2, "--speculate", "mtp", "--draft-tokens", 1)
    workers = pair(checkpoint.folder, (*prefill, "--speculate", "auto"), decode, flags)
    with workers as cluster, growth(cluster, cluster.decode) as grown:
        for prompt in PROMPTS:
            (choice,) = complete(cluster, prompt, REPLY, logprobs=0)["choices"]
            values = choice["logprobs"]["token_logprobs"]
            assert_logprobs_match(checkpoint.folder, prompt, choice["token_ids"], values)
    assert grown["prefill_tokens"] <= 1  # a prompt of one token may not be worth a hand-over
    assert grown["accepted_tokens"] == alone.load().accepted_tokens > REPLY


@slow
def test_a_request_that_moves_in_mid_stream_keeps_its_text(qwen):
    """As on a drain: another worker borrows what it can, and goes on from the tokens so far."""
    prompt, flags = PROMPTS[2], ("--dtype", "float32", "--max-model-len", 400, "--speculate", "mtp")
    (whole,) = generate(make_engine(qwen.folder, max_model_len=400), request(prompt, 300))

    async def start(worker):
        async with Client(worker) as client:
            client.submit(request(prompt, 300))
            await client.until(lambda _: len(client.tokens) > REPLY)
            client.link.cancel(client.job)
            return client.tokens[:299]

    with pair(qwen.folder, both_get=flags) as cluster:
        first = asyncio.run(start(cluster.decode))
        fields = request(prompt, 300, output=first) | {"prefix_from": address_of(cluster.decode)}
        with growth(cluster, cluster.prefill) as grown:
            _, rest = run_job(cluster.prefill, fields)
    assert first + rest == whole.tokens
    assert grown["kv_bytes_received"] > 0 < grown["draft_tokens"]
