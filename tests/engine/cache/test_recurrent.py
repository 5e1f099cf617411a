"""Recurrent state, alone (Mamba-2) and beside attention (Bamba, Qwen3.5), against transformers."""

import pytest
import torch

from baton.engine.cache import recurrent
from baton.engine.guidance import guide
from baton.engine.guidance.factory import GuideFactory
from baton.proto.control import Generate
from baton.proto.errors import SetupError
from tests.engine.support import DEVICES, generate, make_engine, random_prompt, request
from tests.kv_transfer.ranks import needs_nixl
from tests.models.support import assert_logprobs_match, config_of, save_random
from tests.services.worker.support import address_of, complete, growth, pair, run_job

FAMILIES = ("mamba2", "bamba", "qwen3_5_text")
STATE_BYTES = 2 * 4 * (3 * (128 + 2 * 24) + 128 * 12)  # two layers of convolution and scan
SAMPLED = {"temperature": 0.9, "seed": 7}


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    return save_random(tmp_path_factory.mktemp(request.param), config_of(request.param))


def engine_for(model, **settings):
    return make_engine(model, **{"max_model_len": 400, "speculate": "auto"} | settings)


def checked(engine, model, *prompts, max_tokens=6, **params):
    """Greedy answers whose tokens and log-probabilities are those of transformers."""
    answers = generate(engine, *(request(p, max_tokens, logprobs=0, **params) for p in prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_logprobs_match(model, prompt, answer.tokens, [s.value for s in answer.logprobs])
    return answers


def cached(engine, model, prompt, **options):
    return checked(engine, model, prompt, **options)[0].outputs[0].cached_tokens


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "settings",
    [{}, {"max_num_batched_tokens": 2}, {"max_num_seqs": 2, "max_num_batched_tokens": 21}],
    ids=["whole", "chunks below the convolution", "rows are reused"],
)
def test_a_batch_gives_what_transformers_gives(model, settings, device):
    engine = engine_for(model, device=device, **settings)
    with torch.inference_mode():
        for buffer in engine.model.runner.rank.cache.buffers:
            buffer.fill_(255)  # NaN: no sequence may read what its blocks held before
    checked(engine, model, *(random_prompt(n, n) for n in (1, 3, 16, 33, 100)), max_tokens=9)


@pytest.mark.parametrize("length", [95, 96, 97])
def test_a_repeated_prompt_is_cached_but_for_its_last_blocks(model, length):
    engine, first = engine_for(model), random_prompt(length, 0)
    second = first[:85] + random_prompt(20, 1)
    found = [cached(engine, model, prompt, max_tokens=2) for prompt in (first, second, first)]
    assert found[0] == 0 < length - 32 < found[1] <= found[2] < length


def test_the_next_turn_reuses_the_reply_or_else_the_last_prompt(model):
    engine, prompt = engine_for(model), random_prompt(70, 0)
    (answer,) = checked(engine, model, prompt, max_tokens=50)
    assert cached(engine, model, prompt + answer.tokens + [1, 2]) == 112
    # A template may drop the reasoning, and with it the last tokens of the generation prompt.
    assert cached(engine, model, prompt[:-7] + random_prompt(30, 1)) == 48


def test_a_cancel_in_mid_flight_leaves_no_wrong_snapshot(model):
    engine, prompt, found = engine_for(model, decode_steps=1), random_prompt(28, 0), []
    whole = prompt + generate(engine, request(prompt, 30))[0].tokens
    for salt in map(str, range(6, 48, 3)):  # around two ends of blocks
        seq = engine.sequence_for(Generate(job=0, **request(prompt, 30, cache_salt=salt)))
        engine.submit(seq)
        for _ in range(int(salt)):
            engine.step()
        engine.cancel(seq.job)
        generate(engine)
        found.append(cached(engine, model, whole, max_tokens=1, cache_salt=salt))
    assert set(found) == {0, 32, 48}


def test_a_shared_system_prompt_is_cached_from_the_third_user_on(model):
    engine, system = engine_for(model), random_prompt(100, 0)
    found = [cached(engine, model, system + random_prompt(60, user)) for user in range(1, 5)]
    assert found == [0, 0, 96, 96]


def test_a_long_prompt_has_sparse_snapshots_which_the_index_lists(model, monkeypatch):
    monkeypatch.setattr(recurrent, "_SPARSE_TOKENS", 64)
    engine, prompt = engine_for(model), random_prompt(250, 0)
    checked(engine, model, prompt, max_tokens=1)
    listed = engine.cache.take_changes()
    assert set(listed.values()) == {"device"}
    assert len(listed) >= 224 // 16
    assert cached(engine, model, prompt[:150] + [0] * 20) == 128


def test_each_choice_has_its_own_state(model):
    engine, fields = engine_for(model), request(random_prompt(32, 1), 20, n=4, **SAMPLED)
    (together,) = generate(engine, fields)
    assert engine.load().prefill_tokens == 32
    for choice in range(4):
        (alone,) = generate(engine, fields | {"choices": (choice,)})
        assert alone.choices[choice] == together.choices[choice]
    assert len({tuple(tokens) for tokens in together.choices.values()}) == 4


def test_a_preempted_sequence_goes_on_from_its_snapshot(model):
    engine, prompt, tokens = engine_for(model, max_num_seqs=1), random_prompt(20, 0), []
    engine.submit(engine.sequence_for(Generate(job=0, **request(prompt, 60))))
    while (outputs := engine.step()) is not None:
        tokens += [token for output in outputs if not output.job for token in output.tokens]
        if len(tokens) == 32 and outputs:
            urgent = Generate(job=1, **request([1], 1, priority=-9))
            engine.submit(engine.sequence_for(urgent))
    assert engine.load().preemptions == 1
    assert engine.load().prefill_tokens < 20 + 1 + 16
    assert tokens == checked(engine, model, prompt, max_tokens=60)[0].tokens


@pytest.mark.parametrize("device", DEVICES)
def test_an_evicted_snapshot_comes_back_from_the_host(model, device):
    engine = engine_for(model, device=device, num_blocks=7, max_model_len=100, host_cache_gb=0.01)
    prompts = [random_prompt(70, seed) for seed in range(24)]
    for prompt in prompts:
        generate(engine, request(prompt, 1))
    assert cached(engine, model, prompts[0]) == 48
    assert engine.load().host_hit_tokens >= 48 // 4  # the snapshot, if not the 3 blocks of KV too


def test_a_late_mask_does_not_feed_a_token_twice(model, monkeypatch):
    engine, prompt = engine_for(model), random_prompt(9, 0)
    monkeypatch.setattr(guide.Guide, "begin", lambda *_: None)  # no mask is ever ready in time
    fields = request(prompt, 8, logprobs=0, allowed_token_ids=tuple(range(258)))
    (answer,) = generate(engine, fields, guides=GuideFactory(model, engine.model.spec))
    assert_logprobs_match(model, prompt, answer.tokens, [s.value for s in answer.logprobs])


def test_speculation_that_is_asked_for_is_refused(model, tiny_model):
    for target, draft in ((model, None), (model, tiny_model), (tiny_model, model)):
        settings = {"speculate": "draft", "draft_model": str(draft)} if draft else {}
        with pytest.raises(SetupError, match="speculation does not work with recurrent layers"):
            engine_for(target, **{"speculate": "ngram"} | settings)


TP, PP = "--tensor-parallel-size", "--pipeline-parallel-size"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefill", "decode", "connector"),
    [
        ((TP, 1), (TP, 2), "shm"),
        ((TP, 2), (TP, 3), "zmq"),
        ((PP, 2), (TP, 1), "zmq"),
        pytest.param((TP, 2), (TP, 1), "nixl", marks=needs_nixl),
    ],
    ids=["1 to 2", "2 to 3", "two stages to 1", "2 to 1"],
)
def test_a_hand_over_reshards_the_state_by_section(model, prefill, decode, connector):
    flags = ("--dtype", "float32", "--max-model-len", 400, "--kv-connector", connector)
    with pair(model, prefill, decode, flags) as cluster:
        prompt = random_prompt(70, 0)
        for turn in range(2):
            with growth(cluster, cluster.decode) as grown:
                reply = complete(cluster, prompt, 30, logprobs=0, n=2)
            assert grown["prefill_tokens"] == 0
            assert (reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0) == bool(turn)
            if "mamba2" in model.name and decode != (TP, 3):  # there, two ranks share a group
                assert grown["kv_bytes_received"] == STATE_BYTES
            for choice in reply["choices"]:
                values = choice["logprobs"]["token_logprobs"]
                assert_logprobs_match(model, prompt, choice["token_ids"], values)
            prompt = prompt + choice["token_ids"] + random_prompt(5, 1)

        # Only the decode worker has a snapshot of the last reply, and lends that.
        fields = request(prompt, 8) | {"prefix_from": address_of(cluster.decode)}
        with growth(cluster, cluster.prefill) as grown:
            _, tokens = run_job(cluster.prefill, fields)
        assert grown["prefill_tokens"] == len(prompt) - 128
        assert tokens == checked(engine_for(model), model, prompt, max_tokens=8)[0].tokens


@pytest.mark.slow
def test_a_state_larger_than_a_piece_is_cut_by_layers_and_heads(tmp_path):
    model = save_random(tmp_path, config_of("mamba2", state_size=8400, chunk_size=16))  # 4.3 MB
    flags = ("--dtype", "float32", "--num-blocks", 4, "--kv-connector", "zmq")
    with pair(model, both_get=(*flags, "--max-model-len", 64)) as cluster:
        with growth(cluster, cluster.decode) as grown:
            (choice,) = complete(cluster, prompt := random_prompt(9, 0), 4, logprobs=0)["choices"]
        assert grown["prefill_tokens"] == 0
    values = choice["logprobs"]["token_logprobs"]
    assert_logprobs_match(model, prompt, choice["token_ids"], values, tolerance=1e-3)
