"""The Triton kernels, CUDA graphs and real running ahead, on random weights."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from baton.engine.execution.graphs import Graphs
from baton.engine.execution.scatter import Scatter
from tests.engine.execution.test_padding import assert_same_with_padded_prompts
from tests.engine.speculation.test_speculation import REQUESTS, WITH_WEIGHTS, engine_with
from tests.engine.support import generate, make_engine, random_prompt, record_drafts, request
from tests.support.checkpoints import save_tiny_llama

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_GPU = {"device": "cuda", "ahead": False, "num_blocks": 200, "max_num_seqs": 8}


def test_bfloat16_logits_are_as_near_to_float32_as_those_of_transformers(tmp_path):
    """Two layers of Llama-3-8B's shape, so that the tuned kernels are the ones that run."""
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "max_position_embeddings": 4096}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("cuda"):
        save_tiny_llama(tmp_path, initializer_range=0.02, vocab_size=4096, **shape, **heads)
    engine = make_engine(tmp_path, **ON_GPU | {"dtype": "bfloat16", "num_blocks": 400})
    prompts = [random_prompt(length, length) for length in (2500, 300, 7)]
    answers = generate(engine, *(request(p, 40, logprobs=0, prompt_logprobs=0) for p in prompts))
    answers += generate(engine, request(prompts[1], 40, logprobs=0, prompt_logprobs=0))

    @torch.inference_mode()
    def reference(dtype):
        model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype).cuda()
        for prompt, answer in zip([*prompts, prompts[1]], answers, strict=True):
            ids = torch.tensor(prompt + answer.tokens, device="cuda")
            logprobs = model(ids[None]).logits[0, :-1].float().log_softmax(-1)
            yield logprobs.gather(1, ids[1:, None]).flatten().cpu()

    for answer, exact, theirs in zip(
        answers, reference(torch.float32), reference(torch.bfloat16), strict=True
    ):
        ours = torch.tensor([s.value for s in answer.outputs[0].prompt_logprobs + answer.logprobs])
        errors = [(each - exact).abs().mean().item() for each in (ours, theirs)]
        print(f"mean error of a logprob: ours {errors[0]:.4f}, transformers' {errors[1]:.4f}")
        assert errors[0] < 1.5 * errors[1]


@pytest.fixture(scope="module")
def on_cpu(deep_model):
    return generate(make_engine(deep_model), *REQUESTS)


@pytest.mark.parametrize("name", ["off", "auto", "ngram", *WITH_WEIGHTS])
def test_float32_text_is_that_of_the_cpu(deep_model, drafts, on_cpu, name):
    engine = engine_with(name, deep_model, drafts, **ON_GPU, max_num_batched_tokens=64)
    assert engine.model.runner.rank.graphs.buckets
    assert [a.choices for a in generate(engine, *REQUESTS)] == [a.choices for a in on_cpu]
    if name in WITH_WEIGHTS:
        seen = record_drafts(engine)
        generate(engine, request(random_prompt(35, 6), 12), request([1, 2], 12))
        assert len(seen) > 3
        for tokens, drafted in seen:
            assert drafted == drafts[name][1].drafts(tokens, len(drafted))


@pytest.mark.parametrize("name", ["off", "ngram", *WITH_WEIGHTS])
def test_prompts_in_graphs_give_the_text_of_eager_steps(deep_model, drafts, name):
    settings = ON_GPU | {"max_num_batched_tokens": 256, "max_num_seqs": 24, "num_blocks": 400}
    graphed, eager = (
        engine_with(name, deep_model, drafts, **settings, enforce_eager=each)
        for each in (False, True)
    )
    assert_same_with_padded_prompts(graphed, eager)


def test_small_writes_keep_their_order_while_the_device_lags():
    table = torch.zeros(4, 1500, dtype=torch.int32, device="cuda")
    scatter, seen = Scatter(table), []
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        scatter.record(Graphs())
        for first, count, lags in [(5, 900, 0), (7, 3, 1), (6, 2, 0), (0, 3000, 0), (9, 1, 1)] * 2:
            if lags:
                torch.cuda.synchronize()
                torch.cuda._sleep(50_000_000)
            values = torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32)
            scatter.write([(first, values.numpy().tobytes())])
            seen.append((first, values, table.clone()))
    torch.cuda.synchronize()
    wanted = torch.zeros(table.numel(), dtype=torch.int32)
    for first, values, snapshot in seen:
        wanted[first : first + len(values)] = values
        assert snapshot.flatten().cpu().equal(wanted)
