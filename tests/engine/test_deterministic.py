"""--deterministic: tokens and log-probabilities are equal bit for bit, whatever else happens."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton.proto.errors import SetupError
from tests.engine.support import DEVICES, generate, make_engine, random_prompt, request
from tests.models.support import CONFIGS, assert_matches_transformers, config_of, save_random
from tests.services.worker.support import complete, growth, pair
from tests.support.checkpoints import save_tiny_llama
from tests.support.cluster import Cluster
from tests.support.oracle import reference_logits

PROMPT = random_prompt(150, 0)
# With two likely tokens, some drafts are right and some are wrong.
SAMPLING = {
    "temperature": 4,
    "seed": 7,
    "logit_bias": {5: 40, 6: 40},
    "top_p": 0.99,
    "logprobs": 20,
}
COVERED = ["gpt_oss", "glm4_moe", "qwen2_moe"]


def scores(engine, *others, max_tokens=30):
    """The answer to `PROMPT`, which the engine gets after the other requests."""
    answer = generate(engine, *others, request(PROMPT, max_tokens, **SAMPLING))[-1]
    return answer.tokens, answer.logprobs


def traffic():
    return [request(random_prompt(7 + 23 * n, n), 5 + 9 * n, temperature=1) for n in range(1, 5)]


def assert_invariant(model, **settings):
    def engine(**more):
        return make_engine(model, **{"deterministic": True, "num_blocks": 200} | settings | more)

    tokens, logprobs = expected = scores(first := engine())
    assert scores(first) == expected, "from the prefix cache"
    assert first.load().device_hit_tokens
    (scored,) = generate(first, request(PROMPT + tokens, 1, prompt_logprobs=20))
    assert scored.outputs[0].prompt_logprobs[-len(tokens) :] == logprobs, "as a prompt"
    busy = engine(max_num_batched_tokens=37, speculate="ngram", threads=3, block_size=32)
    assert scores(busy, *traffic()) == expected, "in a batch, in chunks, with drafts"
    assert busy.load().draft_tokens


@pytest.mark.parametrize("device", DEVICES)
def test_a_dense_model(tiny_model, device):
    assert_invariant(tiny_model, dtype="bfloat16", device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_the_comparison_fails_without_the_flag(tmp_path, device):
    model = save_random(tmp_path, config_of("glm4_moe"))
    with pytest.raises(AssertionError):
        assert_invariant(model, deterministic=False, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CONFIGS)
def test_a_family_is_invariant_and_right_or_else_refused(tmp_path, case, device):
    """In float32 on a CPU, since rounding to 16 bits would hide most differences."""
    model = save_random(tmp_path, config_of(case))
    try:
        engine = make_engine(model, deterministic=True, device=device, num_blocks=200)
    except SetupError as error:
        assert case not in COVERED
        assert "--deterministic does not cover" in str(error)  # noqa: PT017
        return
    assert_matches_transformers(engine, model)
    dtype = "float32" if device == "cpu" else "bfloat16"
    # Phi-3's default context is that of its short RoPE, which the prompt exceeds.
    assert_invariant(model, device=device, dtype=dtype, max_model_len=200)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quantization": "fp8"}, "quantised weights"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype fp8"),
        ({"enable_lora": True}, "LoRA"),
        ({"model_impl": "transformers"}, "Baton's own"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(tiny_model, settings, named):
    with pytest.raises(SetupError, match=f"--deterministic does not cover .*{named}"):
        make_engine(tiny_model, deterministic=True, **settings)


def test_the_sampler_treats_every_row_alike_on_any_threads():
    """It is not run token by token, so this holds PyTorch's own functions to that."""
    x = torch.rand(9, 40_003) * 8
    for function in (
        torch.exp,
        torch.log,
        torch.tanh,
        lambda x: x.log_softmax(-1),
        lambda x: x.cumsum(-1),
    ):
        torch.set_num_threads(3)
        together = function(x)
        torch.set_num_threads(1)
        assert torch.equal(together, torch.cat([function(row.clone()) for row in x.split(1)]))


FLAGS = ("--deterministic", "--dtype", "bfloat16")


def answer(cluster, max_tokens=30, **fields):
    reply = complete(cluster, PROMPT, max_tokens, return_trace=True, **SAMPLING | fields)
    return reply["choices"][0], reply["trace"]


def among_traffic(cluster, **fields):
    with ThreadPoolExecutor(5) as pool:
        others = [pool.submit(complete, cluster, each["prompt"], 40) for each in traffic()]
        result = answer(cluster, **fields)
        assert all(other.result() for other in others)
    return result


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llama", "glm4_moe"])
def test_servers_give_one_answer(tiny_model, tmp_path, case):
    config = config_of("glm4_moe", max_position_embeddings=512)
    model = tiny_model if case == "llama" else save_random(tmp_path, config)
    with Cluster(model) as cluster:
        alone = cluster.add_worker("both", *FLAGS, "--speculate", "off")
        cluster.wait_ready()
        expected, longer = answer(cluster)[0], answer(cluster, 350)[0]
        alone.stop()

        chunked = ("--max-num-batched-tokens", 37, "--threads", 2, "--speculate", "ngram")
        cluster.add_worker("prefill", *FLAGS, *chunked)
        decode = cluster.add_worker("decode", *FLAGS, "--speculate", "ngram", "--block-size", 32)
        cluster.wait_ready()
        with growth(cluster, decode) as grown:
            for is_cached in (False, True):
                choice, trace = among_traffic(cluster)
                assert choice == expected
                assert (bool(trace["cached_tokens"]), bool(trace["source"])) == (is_cached, True)
        assert grown["prefill_tokens"] == 0 < grown["accepted_tokens"] < grown["draft_tokens"]

        body = {"prompt": PROMPT, "max_tokens": 350, "ignore_eos": True, "stream": True}
        body |= SAMPLING | {"return_trace": True}
        tops = []
        with cluster.http.stream("POST", "/v1/completions", json=body) as reply:
            for line in reply.iter_lines():
                event = json.loads(line[6:]) if line.startswith("data: {") else {"choices": []}
                trace = event.get("trace", trace)
                for choice in event["choices"]:
                    tops += choice["logprobs"]["top_logprobs"]
                if len(tops) > 10 and decode.expected:
                    decode.kill()
        assert trace["failovers"] == 1
        assert tops == longer["logprobs"]["top_logprobs"]


@pytest.mark.slow
def test_a_hand_over_between_workers_of_three_ranks(tmp_path):
    """Long chunks are summed in slices, and short ones whole. Float32 shows any other order."""
    model = save_tiny_llama(tmp_path, hidden_size=480, num_attention_heads=6, num_key_value_heads=3)
    flags = ("--deterministic", "--tensor-parallel-size", 3, "--speculate", "off")
    with pair(model, both_get=flags) as cluster:
        with growth(cluster, cluster.decode) as grown:
            first = answer(cluster, 8)[0]
            assert among_traffic(cluster, max_tokens=8, cache_salt="cold")[0] == first
        assert grown["prefill_tokens"] == 0
        scored = complete(cluster, PROMPT + first["token_ids"], 0, echo=True, logprobs=0)
    values = first["logprobs"]["token_logprobs"]
    assert scored["choices"][0]["logprobs"]["token_logprobs"][-8:] == values
    exact = reference_logits(model, PROMPT + first["token_ids"]).log_softmax(-1)[-9:-1]
    assert values == pytest.approx(exact[range(8), first["token_ids"]].tolist(), abs=2e-3)


@pytest.mark.slow
def test_other_workers_get_no_kv_from_a_deterministic_one(tiny_model):
    with pair(tiny_model, prefill=["--deterministic"]) as cluster:
        for _ in range(2):
            answer(cluster)
        rows = cluster.wait_idle()
    assert len({row["fingerprint"] for row in rows}) == 2
    assert not any(row["kv_bytes_received"] for row in rows)
