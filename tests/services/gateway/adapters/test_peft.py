"""Adapters that peft saved, from each way to start Baton to what peft computes."""

import json

import httpx
import openai
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import baton
from baton.proto.errors import SetupError
from tests.models.lora.adapters import save_adapter
from tests.services.gateway.api.pooling.test_embeddings import EMBEDDINGS
from tests.services.gateway.support import COMPLETIONS
from tests.services.gateway.test_offline import FLAGS, PROMPT, SETTINGS, line, tokens
from tests.services.launcher.launcher import Launcher
from tests.support.checkpoints import EOS
from tests.support.mock_hub import MockHub
from tests.support.oracle import expected_embedding, greedy_tokens
from tests.support.scripted import baton as command

GREEDY = {"temperature": 0, "max_tokens": 6, "return_token_ids": True}
BEAMS = GREEDY | {"use_beam_search": True, "n": 3}


class Adapted:
    def __init__(self, model, folder, seed, **config):
        self.folder = folder
        save_adapter(model, folder, seed, **config)
        self.model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), folder)

    def tokens(self, beams=1):
        options = {"num_beams": beams, "num_return_sequences": beams, "pad_token_id": EOS}
        rows = self.model.generate(torch.tensor([PROMPT]), max_new_tokens=6, **options)
        return rows[:, len(PROMPT) :].tolist()


@pytest.fixture(scope="module")
def adapted(tiny_model, tmp_path_factory):
    one, two = (Adapted(tiny_model, tmp_path_factory.mktemp("lora"), seed) for seed in (1, 2))
    assert one.tokens() != two.tokens() != [greedy_tokens(tiny_model, PROMPT, 6)] != one.tokens()
    return one, two


def test_in_python(tiny_model, adapted):
    one, two = adapted
    with baton.LLM(tiny_model, lora_modules=f"a={one.folder},b={two.folder}", **SETTINGS) as llm:

        def ask(**fields):
            return tokens(llm.generate(PROMPT, **fields)[0].choices)

        assert ask(model="a", **GREEDY) == one.tokens()
        assert ask(**GREEDY) == [greedy_tokens(tiny_model, PROMPT, 6)]
        assert ask(model="b", **BEAMS) == two.tokens(beams=3)
        with pytest.raises(ValueError, match="'c' does not exist"):
            ask(model="c")


def test_in_a_batch_file(tiny_model, adapted, tmp_path):
    def run(folder, *flags):
        words = ["-i", source, "-o", target, "--lora-modules", f"a={folder}", *FLAGS, *flags]
        return command("run-batch", tiny_model, *words).exit_code

    (one, two), source, target = adapted, tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [line("text", COMPLETIONS, model="a", prompt=PROMPT, **GREEDY)]
    lines += [line("vector", EMBEDDINGS, model="a", input=PROMPT, max_tokens=None)]
    source.write_text("\n".join(lines))
    with pytest.raises(SetupError, match=r"--lora-modules: a: .*rank"):
        run(one.folder, "--max-lora-rank", 2)
    assert run(one.folder) == 0
    rows = map(json.loads, target.read_text().splitlines())
    bodies = {row["custom_id"]: row["response"]["body"] for row in rows}
    assert tokens(bodies["text"]["choices"]) == one.tokens()
    assert bodies["vector"]["data"][0]["embedding"] == expected_embedding(one.model, PROMPT)
    with pytest.raises(SetupError, match="these weights and settings"):
        run(two.folder)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_under_baton_up(tiny_model, adapted, tmp_path):
    (one, two), hub = adapted, MockHub(tmp_path / "hub")
    for each, branch in ((one, "v1"), (two, "main")):
        hub.publish("acme/sql", {p.name: p.read_bytes() for p in each.folder.iterdir()}, branch)
    flags = [tiny_model, "--lora-modules", "sql=acme/sql@v1", "--threads", 1]
    flags += ["--gateways", 2, "--local-prefill-below", 0]

    def ask(**fields):
        body = {"model": "sql", "prompt": PROMPT} | fields
        return tokens(httpx.post(url + COMPLETIONS, json=body, timeout=120).json()["choices"])

    def load(**fields):
        body = {"lora_name": "sql", "load_inplace": True} | fields
        return httpx.post(f"{url}/v1/load_lora_adapter", json=body, timeout=120)

    try:
        with Launcher(tmp_path / "good", *flags, env=hub.environment()) as up:
            url = up.wait_ready()
            assert ask(**GREEDY) == one.tokens()
            assert ask(**BEAMS) == one.tokens(beams=3)
            with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
                (item,) = client.embeddings.create(model="sql", input=PROMPT).data
            assert item.embedding == expected_embedding(one.model, PROMPT)
            refused = load(lora_path=save_adapter(tiny_model, tmp_path / "wide", r=32).source)
            assert refused.status_code == 400
            assert "--max-lora-rank" in refused.text
            load(lora_path="acme/sql").raise_for_status()
            # Each has a new connection, so both gateways answer some.
            assert [ask(**GREEDY) for _ in range(12)] == [two.tokens()] * 12
        flags = [tiny_model, "--lora-modules", f"sql={tmp_path / 'wide'}", "--both", 1]
        with Launcher(tmp_path / "bad", *flags) as up:
            assert up.wait_gone() == 1
            assert "--max-lora-rank" in up.log()
            assert "Baton is ready" not in up.log()
    finally:
        hub.close()
