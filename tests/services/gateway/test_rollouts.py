"""What trainers read of an answer, against `transformers`."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from baton import LLM
from baton.proto.errors import SetupError
from tests.engine.support import DEVICES, make_engine, random_prompt
from tests.models.support import config_of, save_random
from tests.services.worker.support import complete, growth, pair, row_of
from tests.support.cluster import wait_for
from tests.support.oracle import reference_logits, reference_model

FLAG = "--enable-return-routed-experts"
SMALL = {"max_num_batched_tokens": 40, "num_blocks": 200, "dtype": "float32", "threads": 1}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """A dense layer, then two with experts."""
    config = config_of("glm4_moe", num_hidden_layers=3, max_position_embeddings=2048)
    return save_random(tmp_path_factory.mktemp("mixture"), config)


def expected_experts(model, tokens):
    """`[tokens, layers, top_k]` as the experts of transformers get them, sorted."""
    layers, chosen = reference_model(str(model)).model.layers, []
    hooks = [
        layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1]))
        for layer in layers[1:]
    ]
    reference_logits(model, tokens)
    for hook in hooks:
        hook.remove()
    return torch.stack([chosen[0] * 0, *chosen], dim=1).sort().values.tolist()


def experts_of(choice):
    experts = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
    assert experts.dtype == np.uint8
    return np.sort(experts).tolist()


def assert_routed(model, prompt, choice, start=0):
    tokens = (prompt + choice["token_ids"])[:-1]
    assert experts_of(choice) == expected_experts(model, tokens)[start:]


@pytest.mark.parametrize("device", DEVICES)
def test_experts_across_chunks_hits_choices_and_drafts(mixture, device):
    flags = {"enable_return_routed_experts": True, "speculate": "ngram", "device": device}
    prompt, fields = random_prompt(90, 0), {"return_token_ids": True, "ignore_eos": True}
    with LLM(mixture, **SMALL, **flags) as llm:
        llm.generate(prompt[:70], max_tokens=1, return_routed_experts=False)
        (result,) = llm.generate(prompt, n=3, seed=1, max_tokens=9, **fields)
        assert result.usage["prompt_tokens_details"]["cached_tokens"] == 64
        for choice in result.choices:
            assert_routed(mixture, prompt, choice)

        # With two tokens to choose from, some drafts are right and some are wrong.
        fields |= {"logit_bias": {5: 50, 6: 50}, "temperature": 4, "seed": 0, "max_tokens": 60}
        for start in (7, 89, 90):
            (result,) = llm.generate(prompt, routed_experts_prompt_start=start, **fields)
            assert_routed(mixture, prompt, result.choices[0], start)
        load = llm._local.backend.engine.load()
        assert 0 < load.accepted_tokens < load.draft_tokens

        (stopped,) = llm.generate(prompt, stop=result.text[20:28], **fields)
        assert len(stopped.choices[0]["token_ids"]) < 60
        assert_routed(mixture, prompt, stopped.choices[0])
        (chat,) = llm.chat([{"role": "user", "content": "Hi"}], max_tokens=3)
        assert len(experts_of(chat.choices[0])) == chat.usage["total_tokens"] - 1
        (plain,) = llm.generate(prompt, return_routed_experts=False)
        assert "routed_experts" not in plain.choices[0]
        with pytest.raises(ValueError, match="beyond the prompt's 90 tokens"):
            llm.generate(prompt, routed_experts_prompt_start=91)


@pytest.mark.slow
def test_experts_across_a_hand_over_and_a_failover(mixture):
    prompt, flags = random_prompt(90, 1), (FLAG, "--max-num-batched-tokens", 40)
    with pair(mixture, decode=("--tensor-parallel-size", 2), both_get=flags) as cluster:
        with growth(cluster, cluster.decode) as grown:
            for _ in range(2):
                for choice in complete(cluster, prompt, n=2, temperature=1)["choices"]:
                    assert_routed(mixture, prompt, choice)
        assert grown["prefill_tokens"] == 0 < grown["kv_bytes_received"]

        before = row_of(cluster, cluster.decode)["generated_tokens"]
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(complete, cluster, prompt, 600, return_trace=True)
            wait_for(lambda: row_of(cluster, cluster.decode)["generated_tokens"] > before)
            cluster.decode.kill()
        assert answer.result()["trace"]["failovers"] == 1
        assert_routed(mixture, prompt, answer.result()["choices"][0])

        streamed = {"prompt": prompt, "stream": True, "return_routed_experts": True}
        assert cluster.http.post("/v1/completions", json=streamed).status_code == 400


def test_experts_are_refused_where_nobody_keeps_them(tiny_cluster, tiny_model):
    body = {"prompt": "Hi", "return_routed_experts": True}
    reply = tiny_cluster.http.post("/v1/completions", json=body)
    assert (reply.status_code, FLAG in reply.text) == (400, True)
    with pytest.raises(SetupError, match="needs a mixture of experts"):
        make_engine(tiny_model, enable_return_routed_experts=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["processed_logprobs", "raw_logits", "processed_logits"])
def test_logprobs_modes(tiny_model, mode, device):
    prompt, fields = random_prompt(20, 0), {"temperature": 0.7, "top_k": 4, "logit_bias": {9: 5}}
    fields |= {"return_token_ids": True, "return_tokens_as_token_ids": True, "ignore_eos": True}
    with LLM(tiny_model, logprobs_mode=mode, device=device, **SMALL) as llm:
        ((choice,),) = (r.choices for r in llm.generate(prompt, logprobs=5, echo=True, **fields))
    tokens = prompt + choice["token_ids"]
    expected = reference_logits(tiny_model, tokens)[:-1].clone()
    if mode.startswith("processed"):
        drawn = expected[len(prompt) - 1 :]
        drawn[:, 9] += 5
        drawn.div_(0.7).masked_fill_(drawn < drawn.topk(4).values[:, -1:], -torch.inf)
    expected = expected.log_softmax(-1) if mode.endswith("logprobs") else expected
    for row, token, top in zip(
        expected.clamp(min=-9999), tokens[1:], choice["logprobs"]["top_logprobs"][1:], strict=True
    ):
        assert f"token_id:{token}" in top
        ids = [int(name.removeprefix("token_id:")) for name in top]
        assert list(top.values()) == pytest.approx(row[ids].tolist(), abs=1e-3)


@pytest.mark.slow
def test_the_gateway_s_mode_reaches_both_workers(tiny_model):
    with pair(tiny_model, gateway=("--logprobs-mode", "processed_logprobs")) as cluster:
        (choice,) = complete(cluster, "Hello", temperature=1, top_p=1e-6, logprobs=0)["choices"]
    assert choice["logprobs"]["token_logprobs"] == [0] * 16


def test_the_route_for_token_ids_answers_as_a_completion_does(tiny_cluster):
    def post(**fields):
        body = {"token_ids": prompt, "sampling_params": sampling, "request_id": "mine"}
        return tiny_cluster.http.post("/inference/v1/generate", json=body | fields)

    prompt = random_prompt(9, 3)
    sampling = {"n": 2, "seed": 4, "temperature": 1, "max_tokens": 5, "logprobs": 2, "top_k": -1}
    sampling |= {"ignore_eos": True, "stop": None, "output_kind": 2, "prompt_logprobs": 0}
    answer, expected = post().json(), complete(tiny_cluster, prompt, **sampling)
    assert (answer["request_id"], len(answer["prompt_logprobs"])) == ("mine", len(prompt))
    for choice, other in zip(answer["choices"], expected["choices"], strict=True):
        content = choice["logprobs"]["content"]
        assert [each["token_id"] for each in content] == choice["token_ids"] == other["token_ids"]
        values = [each["top_logprobs"][0]["logprob"] for each in content]
        assert values == pytest.approx(other["logprobs"]["token_logprobs"], abs=1e-4)
    for name, value in {"token_ids": [9999], "stream": True, "features": {"a": 1}}.items():
        assert post(**{name: value}).json()["error"]["param"] == name
