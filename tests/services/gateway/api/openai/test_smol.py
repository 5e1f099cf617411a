"""A trained model, as a user of the openai client meets it."""

import pytest
from transformers import AutoTokenizer

from tests.services.gateway.support import both_ways, post
from tests.support.checkpoints import SMOL_135M
from tests.support.oracle import greedy_tokens


@pytest.fixture(scope="module")
def smol(smol_cluster):
    yield smol_cluster
    smol_cluster.wait_idle()


def test_a_streamed_chat_is_transformers_text(smol):
    tokenizer = AutoTokenizer.from_pretrained(SMOL_135M)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    *chunks, last = smol.openai.chat.completions.create(
        model=SMOL_135M,
        messages=messages,
        temperature=0,
        max_completion_tokens=6,
        stream=True,
        stream_options={"include_usage": True},
    )
    expected = tokenizer.decode(greedy_tokens(SMOL_135M, prompt, 6))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(prompt), 6)


def test_each_of_the_likeliest_tokens_has_an_entry(smol):
    (choice,) = post(smol, prompt="猫🦊猫🦊猫", temperature=0, max_tokens=3, logprobs=20)["choices"]
    assert [len(top) for top in choice["logprobs"]["top_logprobs"]] == [20, 20, 20]


def test_a_stop_string_over_several_tokens(smol):
    (choice,) = both_ways(smol, prompt="1, 2, 3,", temperature=0, stop=["5, 6"])
    assert (choice["text"], choice["finish_reason"]) == (" 4, ", "stop")
