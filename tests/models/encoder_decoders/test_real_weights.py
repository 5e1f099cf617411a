"""flan-t5-small through a prefill and a decode worker."""

import pytest
from transformers import AutoTokenizer

from baton.models.loading.hub import fetch_checkpoint
from tests.models.encoder_decoders.support import reference
from tests.services.worker.support import pair

pytestmark = pytest.mark.slow

MODEL = "google/flan-t5-small"
STORY = "The runner took the baton, and passed it to a friend at the end of the track. "


def test_flan_t5_gives_the_text_of_transformers_also_after_a_failover():
    folder = fetch_checkpoint(MODEL, weights=True).folder
    tokenizer, options = AutoTokenizer.from_pretrained(folder), {"model": MODEL, "temperature": 0}

    def expected(prompt, **limits):
        made = reference(folder).generate(**tokenizer(prompt, return_tensors="pt"), **limits)
        return tokenizer.decode(made[0], skip_special_tokens=True)

    prompts = ["translate English to German: How old are you?", f"summarize: {STORY * 9}"]
    with pair(MODEL) as cluster:
        create = cluster.openai.completions.create
        answer = create(prompt=prompts, max_tokens=40, **options)
        assert [each.text for each in answer.choices] == [
            expected(prompt, max_new_tokens=40) for prompt in prompts
        ]

        prompt, texts = f"translate English to French: {STORY * 3}", []
        least = {"extra_body": {"min_tokens": 100}}
        for chunk in create(prompt=prompt, max_tokens=100, stream=True, **options, **least):
            texts.append(chunk.choices[0].text)
            if len(texts) == 5:
                cluster.decode.kill()
        assert cluster.http.get("/admin/requests").json()["requests"][-1]["failovers"] == 1
    assert "".join(texts) == expected(prompt, min_new_tokens=100, max_new_tokens=100)
