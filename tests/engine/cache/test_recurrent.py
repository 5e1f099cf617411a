"""Recurrent state, alone (Mamba-2) and beside attention, against transformers."""

from itertools import count

import pytest
import torch
from msgspec.structs import replace

from baton.engine.cache import recurrent
from baton.engine.guidance import guide
from baton.engine.guidance.factory import GuideFactory
from baton.engine.speculation.policy import Speculator
from baton.engine.speculation.proposer import Offer, Proposer
from baton.proto.control import Generate
from baton.proto.errors import SetupError
from tests.engine.support import DEVICES, generate, make_engine, random_prompt, request
from tests.kv_transfer.ranks import needs_nixl
from tests.models.support import assert_logprobs_match, config_of, save_random
from tests.services.worker.support import address_of, complete, growth, pair, run_job

FAMILIES = ("mamba2", "nemotron_h", "jamba", "qwen3_5_text")
# Mamba-2's two layers of convolution and scan, and the history of B and C, which each rank gets.
STATE_BYTES, SHARED_BYTES = 2 * 4 * 128 * (3 + 12), 2 * 4 * 3 * 24
NARROW = {
    "logit_bias": {5: 12.0, 6: 12.0}
}  # with two tokens to choose from, drafts are often right
SAMPLED = {"temperature": 0.9, "seed": 7}


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    return save_random(tmp_path_factory.mktemp(request.param), config_of(request.param))


@pytest.fixture(params=["plain", pytest.param("drafts", marks=pytest.mark.slow)])
def engine_for(request):
    """Makes engines that run a scenario without speculation, or with good and bad drafts."""
    return plain_engine if request.param == "plain" else drafting_engine


def plain_engine(model, **settings):
    return make_engine(model, **{"max_model_len": 400} | settings)


class Prophet(Proposer):
    """Drafts what a plain engine answers, but for a mistake at the positions in `wrong`."""

    most_drafts = 4

    def __init__(self, model, wrong):
        self._plain, self._wrong, self.pauses = plain_engine(model), wrong, False

    def offer(self, seq, count, steps):
        if seq.draft_notes is None:
            prompt = seq.tokens[: seq.prompt_length]
            params = replace(seq.params, allowed_token_ids=None, logprobs=None)
            fields = {"prompt": prompt, "params": params, "choices": (seq.choice,)}
            whole = prompt + generate(self._plain, fields)[0].choices[seq.choice]
            seq.draft_notes = [token ^ (at in self._wrong) for at, token in enumerate(whole)]
        return None if self.pauses else Offer(count, tokens=seq.draft_notes[len(seq.tokens) :])


def drafting_engine(model, wrong=(*range(0, 400, 7), *range(0, 400, 11)), **settings):
    engine = plain_engine(model, **settings)
    engine.scheduler.speculator = Speculator(Prophet(model, wrong))
    return engine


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
def test_a_batch_gives_what_transformers_gives(model, engine_for, settings, device):
    engine = engine_for(model, device=device, **settings)
    with torch.inference_mode():
        for buffer in engine.model.runner.rank.cache.buffers:
            buffer.fill_(255)  # NaN: no sequence may read what its blocks held before
    checked(engine, model, *(random_prompt(n, n) for n in (1, 3, 16, 33, 100)), max_tokens=9)


@pytest.mark.parametrize("length", [95, 96, 97])
def test_a_repeated_prompt_is_cached_but_for_its_last_blocks(model, engine_for, length):
    engine, first = engine_for(model), random_prompt(length, 0)
    second = first[:85] + random_prompt(20, 1)
    found = [cached(engine, model, prompt, max_tokens=2) for prompt in (first, second, first)]
    assert found[0] == 0 < length - 32 < found[1] <= found[2] < length


def test_the_next_turn_reuses_the_reply_or_else_the_last_prompt(model, engine_for):
    engine, prompt = engine_for(model), random_prompt(70, 0)
    (answer,) = checked(engine, model, prompt, max_tokens=50)
    assert cached(engine, model, prompt + answer.tokens + [1, 2]) == 112
    # A template may drop the reasoning, and with it the last tokens of the generation prompt.
    assert cached(engine, model, prompt[:-7] + random_prompt(30, 1)) == 48


def test_a_cancel_in_mid_flight_leaves_no_wrong_snapshot(model, engine_for):
    engine, prompt, found = engine_for(model, decode_steps=1), random_prompt(28, 0), []
    whole = prompt + generate(engine, request(prompt, 30))[0].tokens
    steps = range(4, 22) if engine.load().draft_tokens else range(6, 48, 3)
    for salt in map(str, steps):  # around two ends of blocks
        seq = engine.sequence_for(Generate(job=0, **request(prompt, 30, cache_salt=salt)))
        engine.submit(seq)
        for _ in range(int(salt)):
            engine.step()
        engine.cancel(seq.job)
        generate(engine)
        found.append(cached(engine, model, whole, max_tokens=1, cache_salt=salt))
    assert set(found) == {0, 32, 48}


def test_a_shared_system_prompt_is_cached_from_the_third_user_on(model, engine_for):
    engine, system = engine_for(model), random_prompt(100, 0)
    found = [cached(engine, model, system + random_prompt(60, user)) for user in range(1, 5)]
    assert found == [0, 0, 96, 96]


def test_a_long_prompt_has_sparse_snapshots_which_the_index_lists(model, engine_for, monkeypatch):
    monkeypatch.setattr(recurrent, "_SPARSE_TOKENS", 64)
    engine, prompt = engine_for(model), random_prompt(250, 0)
    checked(engine, model, prompt, max_tokens=1)
    listed = engine.cache.take_changes()
    assert set(listed.values()) == {"device"}
    assert len(listed) >= 224 // 16
    assert cached(engine, model, prompt[:150] + [0] * 20) == 128


def test_each_choice_has_its_own_state(model, engine_for):
    engine, fields = engine_for(model), request(random_prompt(32, 1), 20, n=4, **SAMPLED)
    (together,) = generate(engine, fields)
    assert engine.load().prefill_tokens == 32
    for choice in range(4):
        (alone,) = generate(engine, fields | {"choices": (choice,)})
        assert alone.choices[choice] == together.choices[choice]
    assert len({tuple(tokens) for tokens in together.choices.values()}) == 4


def test_a_preempted_sequence_goes_on_from_its_snapshot(model, engine_for):
    # The pool has slabs to spare, or the urgent request could take those of the preempted one.
    engine = engine_for(model, max_num_seqs=1, num_blocks=300)
    prompt, tokens = random_prompt(20, 0), []
    engine.submit(engine.sequence_for(Generate(job=0, **request(prompt, 60))))
    urgent = None
    while (outputs := engine.step()) is not None:
        tokens += [token for output in outputs if not output.job for token in output.tokens]
        if len(tokens) >= 32 and not urgent:
            urgent = Generate(job=1, **request([1], 1, priority=-9))
            engine.submit(engine.sequence_for(urgent))
    assert engine.load().preemptions == 1
    assert (
        engine.load().prefill_tokens
        < 20 + 1 + 16 + engine.scheduler.speculator.proposer.most_drafts
    )
    assert tokens == checked(engine, model, prompt, max_tokens=60)[0].tokens


@pytest.mark.parametrize("device", DEVICES)
def test_an_evicted_snapshot_comes_back_from_the_host(model, engine_for, device):
    engine = engine_for(model, device=device, num_blocks=7, max_model_len=100, host_cache_gb=0.01)
    prompts = [random_prompt(70, seed) for seed in range(24)]
    for prompt in prompts:
        generate(engine, request(prompt, 1))
    assert cached(engine, model, prompts[0]) == 48
    assert engine.load().host_hit_tokens >= 48 // 4  # the snapshot, if not the 3 blocks of KV too


def test_a_sequence_with_a_late_mask_sits_steps_out(model, engine_for, monkeypatch):
    engine, prompt, calls, begin = (
        engine_for(model),
        random_prompt(9, 0),
        count(),
        guide.Guide.begin,
    )
    monkeypatch.setattr(guide.Guide, "begin", lambda *a: None if next(calls) % 3 else begin(*a))
    fields = request(prompt, 26, logprobs=0, allowed_token_ids=tuple(range(258)))
    guides = GuideFactory(model, engine.model.spec)
    answer, _ = generate(engine, fields, request([1], 40), guides=guides)
    assert_logprobs_match(model, prompt, answer.tokens, [s.value for s in answer.logprobs])
    assert next(calls) > 2 * len(answer.outputs)
    assert cached(engine, model, prompt + answer.tokens, max_tokens=1) in (0, 32)


def test_accepted_drafts_are_taken_in_by_a_step_without_drafts(model):
    engine, prompt = drafting_engine(model, wrong=[18], ahead=False), random_prompt(14, 0)
    speculator = engine.scheduler.speculator
    speculator.note_outcome = lambda *_: setattr(speculator.proposer, "pauses", True)
    (answer,) = checked(engine, model, prompt, max_tokens=8)
    assert [len(output.tokens) for output in answer.outputs] == [1, 4, 1, 1, 1]
    assert cached(engine, model, prompt + answer.tokens) == 16  # a block ended among the drafts


@pytest.mark.slow
def test_no_snapshot_holds_drafts_past_a_stop(model):
    engine, prompt, found = drafting_engine(model, wrong=()), random_prompt(10, 0), set()
    reply = checked(engine, model, prompt, max_tokens=16)[0].tokens
    for at in (at for at in range(2, 14) if reply[at] not in reply[:at]):
        fields = request(prompt, 16, stop_token_ids=(reply[at],), cache_salt=str(at))
        engine.scheduler.speculator.proposer.offer = lambda seq, count, _: Offer(
            count, tokens=(prompt + reply)[len(seq.tokens) :]
        )
        assert generate(engine, fields)[0].tokens == reply[: at + 1]
        turn = prompt + reply[: at + 1] + random_prompt(9, 1)
        found.add(cached(engine, model, turn, max_tokens=1, cache_salt=str(at)))
    assert found == {0, 16}


@pytest.mark.slow
def test_a_long_prompt_is_cached_with_speculation_on(tmp_path):
    model = save_random(tmp_path, config_of("qwen3_5_text", max_position_embeddings=4096))
    engine, prompt = plain_engine(model, speculate="ngram", max_model_len=3100), [5, 6, 7] * 1000
    first, second = (generate(engine, request(prompt, 8, **NARROW))[0] for _ in range(2))
    assert (second.tokens, second.outputs[0].cached_tokens) == (first.tokens, 3000 // 16 * 16 - 16)
    assert engine.load().draft_tokens


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("steps", [1, 3])
def test_a_draft_model_changes_no_token(model, tiny_model, device, steps):
    settings = {"speculate": "draft", "draft_model": str(tiny_model), "decode_steps": steps}
    engines = plain_engine(model), plain_engine(model, device=device, **settings)
    requests = [request(random_prompt(n, n), 40, logprobs=0, **NARROW) for n in (1, 30, 50)]
    requests.append(request(random_prompt(20, 0), 30, n=3, **SAMPLED | NARROW))
    for plain, drafted in zip(*(generate(engine, *requests) for engine in engines), strict=True):
        assert plain.choices == drafted.choices
        values = [[each.value for each in answer.logprobs] for answer in (plain, drafted)]
        assert values[0] == pytest.approx(values[1], abs=1e-3)
    assert 0 < engines[1].load().accepted_tokens < engines[1].load().draft_tokens
    turn = requests[2]["prompt"] + generate(engines[0], requests[2])[0].tokens + [1]
    assert cached(engines[1], model, turn) == 80


def test_a_draft_model_with_recurrent_layers_is_refused(model, tiny_model):
    with pytest.raises(SetupError, match="a draft model cannot have recurrent layers"):
        plain_engine(tiny_model, speculate="draft", draft_model=str(model))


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
    speculate = "off" if PP in prefill else "ngram"  # a pipeline takes no drafts
    flags = ("--dtype", "float32", "--max-model-len", 400, "--speculate", speculate)
    flags += ("--kv-connector", connector)
    with pair(model, prefill, decode, flags) as cluster:
        prompt = random_prompt(70, 0)
        for turn in range(2):
            with growth(cluster, cluster.decode) as grown:
                reply = complete(cluster, prompt, 30, logprobs=0, n=2)
            assert grown["prefill_tokens"] == 0
            assert (reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0) == bool(turn)
            if "mamba2" in model.name:
                assert grown["kv_bytes_received"] == STATE_BYTES + decode[1] * SHARED_BYTES
            for choice in reply["choices"]:
                values = choice["logprobs"]["token_logprobs"]
                assert_logprobs_match(model, prompt, choice["token_ids"], values)
            prompt = prompt + choice["token_ids"] + random_prompt(5, 1)

        # Only the decode worker has a snapshot of the last reply, and lends that.
        fields = request(prompt, 8) | {"prefix_from": address_of(cluster.decode)}
        with growth(cluster, cluster.prefill) as grown:
            _, tokens = run_job(cluster.prefill, fields)
        assert grown["prefill_tokens"] == len(prompt) - 128
        assert tokens == checked(plain_engine(model), model, prompt, max_tokens=8)[0].tokens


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
