"""The host tier, and KV in fp8."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.proto.control import AdminJob, Generate
from baton.services.worker.admin import run_admin_job
from tests.engine.support import DEVICES, generate, make_engine, random_prompt, request
from tests.support.checkpoints import save_tiny_llama
from tests.support.oracle import greedy_tokens, reference_logits

BLOCK_GB = 16 * 2 * 2 * 2 * 16 * 4 / 1e9  # tokens, layers, planes, heads, head_dim, float32


@pytest.mark.parametrize("device", DEVICES)
def test_evicted_blocks_come_back_from_the_host_until_it_is_full(tiny_model, device):
    engine = make_engine(tiny_model, device=device, num_blocks=3, host_cache_gb=4.5 * BLOCK_GB)
    prompts = [random_prompt(33, seed) for seed in range(4)]

    def cached(index):
        (answer,) = generate(engine, request(prompts[index], 6))
        assert answer.tokens == greedy_tokens(tiny_model, prompts[index], 6)
        return answer.outputs[0].cached_tokens

    assert [cached(index) for index in (0, 1, 0, 1)] == [0, 0, 32, 32]
    assert sorted(engine.cache.take_changes().values()) == ["device"] * 2 + ["host"] * 2
    assert [cached(index) for index in (2, 3, 0)] == [0, 0, 0]


@pytest.mark.parametrize("device", DEVICES)
def test_a_preempted_request_resumes_from_the_host(tiny_model, device):
    prompts = [random_prompt(10, seed) for seed in range(2)]

    def computed(host_cache_gb):
        engine = make_engine(tiny_model, device=device, num_blocks=14, host_cache_gb=host_cache_gb)
        answers = generate(engine, *(request(prompt, 210) for prompt in prompts))
        assert [a.tokens for a in answers] == [greedy_tokens(tiny_model, p, 210) for p in prompts]
        assert engine.load().preemptions == 1
        return engine.load().prefill_tokens - 20

    assert computed(0.01) <= 16 < 100 < computed(0)


def test_lending_brings_back_only_what_running_requests_can_spare(tiny_model):
    engine = make_engine(tiny_model, num_blocks=8, host_cache_gb=0.01)
    lent = random_prompt(97, 0)
    generate(engine, request(lent, 1))
    generate(engine, request(random_prompt(120, 1), 1))
    engine.submit(engine.sequence_for(Generate(job=0, **request(random_prompt(40, 2), 30))))
    while not engine.step():
        pass
    assert engine.find_kv(lent, "")[1] == 16 * (8 - 5)
    while engine.step() is not None:
        pass
    assert engine.find_kv(lent, "")[1] == 96
    assert (engine.load().preemptions, engine.load().blocks_held) == (0, 0)


def test_blocks_that_are_in_use_anyway_do_not_count_against_lending(tiny_model):
    engine = make_engine(tiny_model, num_blocks=10, host_cache_gb=0.01)
    lent = random_prompt(129, 0)
    generate(engine, request(lent, 1))
    generate(engine, request(random_prompt(150, 1), 1))
    engine.submit(engine.sequence_for(Generate(job=0, **request(lent[:100], 8))))
    while not engine.step():
        pass
    assert (engine.cache.groups[0].pool.num_free, engine.find_kv(lent, "")[1]) == (3, 128)


def logprob_error(model, device, **settings):
    prompt = random_prompt(200, 0)
    engine = make_engine(model, device=device, num_blocks=32, max_num_batched_tokens=64, **settings)
    scores = generate(engine, request(prompt, 1, prompt_logprobs=0))[0].outputs[0].prompt_logprobs
    exact = reference_logits(model, prompt).log_softmax(-1)[range(199), prompt[1:]]
    error = (torch.tensor([score.value for score in scores]) - exact).abs().mean().item()
    return error, engine.model.runner.rank.cache.layout.slab_bytes


@pytest.mark.parametrize("device", DEVICES)
def test_fp8_halves_the_memory_and_rounds_a_little(tiny_model, device):
    _, full = logprob_error(tiny_model, device, dtype="float16")
    error, half = logprob_error(tiny_model, device, dtype="float16", kv_cache_dtype="fp8")
    assert half * 2 == full
    assert 0.005 < error < 0.1


@pytest.mark.parametrize(
    "names", [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale"), ("kv_scale",)], ids=str
)
def test_fp8_uses_the_checkpoints_scales(tmp_path, names):
    """The same model as ever, but with keys and values far beyond what fp8 holds."""
    file = save_tiny_llama(tmp_path) / "model.safetensors"
    weights = load_file(file)
    for name in weights:
        if "self_attn" in name:
            weights[name] *= 1000 if "k_proj" in name or "v_proj" in name else 1 / 1000
    save_file(weights, file, {"format": "pt"})
    assert logprob_error(tmp_path, "cpu", kv_cache_dtype="fp8")[0] > 0.3

    for layer in range(2):
        weights |= {f"model.layers.{layer}.self_attn.{n}": torch.tensor(13.7) for n in names}
    save_file(weights, file, {"format": "pt"})
    assert logprob_error(tmp_path, "cpu", kv_cache_dtype="fp8")[0] < 0.1


@pytest.mark.parametrize("choices", [1, 3])
def test_after_a_reset_no_block_of_a_running_request_is_a_hit(tiny_model, choices):
    engine = make_engine(tiny_model, num_blocks=16, host_cache_gb=0.01)
    prompt, tokens, listed = random_prompt(50, 0), [], {}
    engine.submit(engine.sequence_for(Generate(job=0, **request(prompt, 40, n=choices))))
    while (outputs := engine.step()) is not None:
        if outputs and not tokens:
            assert engine.find_kv(prompt, "")[1] == 50
            run_admin_job(AdminJob(1, "reset-prefix-cache"), engine, None, lambda ended: None)
        tokens += [token for each in outputs if each.choice == 0 for token in each.tokens]
        listed |= engine.cache.take_changes()
        if tokens:
            assert engine.find_kv(prompt + tokens, "")[1] == 0  # what another worker would get
            assert not any(listed.values())
    assert tokens == greedy_tokens(tiny_model, prompt, 40)

    generate(engine, request(random_prompt(250, 1), 1))  # evicts all that is cached to the host
    again = [generate(engine, request(prompt + tokens, 1))[0] for _ in range(2)]
    assert [answer.outputs[0].cached_tokens for answer in again] == [0, 80]
