"""Each family through separate processes, from one rank to two."""

import base64
import contextlib
from types import SimpleNamespace

import pytest
import torch
from transformers import PreTrainedTokenizerFast
from transformers.generation.logits_process import WhisperTimeStampLogitsProcessor

from tests.engine.support import DEVICES, random_prompt
from tests.models.encoder_decoders.support import (
    WHISPER,
    WINDOW,
    assert_greedy,
    mllama_inputs,
    noise,
    reference,
    reference_logprobs,
    spectrogram,
)
from tests.models.towers.support import openai_messages, picture
from tests.services.worker.support import complete, growth, pair
from tests.support.checkpoints import BOS, EOS, VOCAB_SIZE
from tests.support.sound import wav_of

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("device", DEVICES)]

SMALL = ("--dtype", "float32", "--max-num-seqs", 2, "--speculate", "off", "--kv-connector", "zmq")
SMALL += ("--max-num-batched-tokens", 64, "--num-blocks", 256, "--block-size", 16)


@contextlib.contextmanager
def handing_over(folder, device):
    """A cluster, whose decode worker must have computed no prompt by the end."""
    ranks = ("--tensor-parallel-size", 2, "--block-size", 32, "--num-blocks", 128)
    with pair(folder, SMALL, (*SMALL, *ranks), ("--device", device)) as cluster:
        with growth(cluster, cluster.decode) as grown:
            yield cluster
        assert (grown["prefill_tokens"], grown["tower_runs"]) == (0, 0)


def chat(cluster, messages):
    """The prompt's tokens, the reply's, and their log-probabilities."""
    body = {"messages": messages, "max_tokens": 10, "temperature": 0, "logprobs": True}
    body |= {"ignore_eos": True, "return_token_ids": True}
    reply = cluster.http.post("/v1/chat/completions", json=body)
    assert reply.status_code == 200, reply.text
    (choice,) = reply.json()["choices"]
    values = [each["logprob"] for each in choice["logprobs"]["content"]]
    return reply.json()["prompt_token_ids"], choice["token_ids"], values


@pytest.mark.parametrize("case", ["t5 gated", "bart"])
def test_text(case_folder, case, device):
    folder = case_folder(case)
    start = [reference(folder).config.decoder_start_token_id]
    with handing_over(folder, device) as cluster:
        for seed, length in enumerate((70, 70, 3)):
            answer = complete(cluster, source := random_prompt(length, seed), 20, logprobs=0)
            (choice,) = answer["choices"]
            values, ids = choice["logprobs"]["token_logprobs"], torch.tensor([source])
            assert_greedy(folder, start, choice["token_ids"], values, device, input_ids=ids)
            assert answer["usage"]["prompt_tokens"] == length

        with growth(cluster, cluster.prefill) as grown:
            source = random_prompt(20, 5)
            fields = {"use_beam_search": True, "n": 3, "ignore_eos": False}
            beams = complete(cluster, source, 6, **fields)["choices"]
        options = {"num_beams": 3, "max_new_tokens": 6, "forced_eos_token_id": None}
        options["use_cache"] = False  # it would be sized by the layers of T5's encoder
        best = reference(folder).generate(torch.tensor([source]), **options)[0, 1:].tolist()
        assert (beams[0]["token_ids"], grown["tower_runs"]) == (best, 1)

        for body, param in (
            ({"prompt": [1] * 2049}, "prompt"),
            ({"prompt": [1], "max_tokens": 2048}, "max_tokens"),
            ({"prompt": [1], "prompt_logprobs": 1}, "prompt_logprobs"),
        ):
            reply = cluster.http.post("/v1/completions", json=body)
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
        assert cluster.http.post("/v1/embeddings", json={"input": "a"}).status_code == 400


def test_whisper(case_folder, device):
    pytest.importorskip("av")
    folder, samples = case_folder("whisper"), noise(0, 15_000)
    with handing_over(folder, device) as cluster:
        heard = cluster.openai.audio.transcriptions.create(
            model="", file=wav_of(samples), language="de", response_format="verbose_json"
        )

    prompt = [WHISPER[name] for name in ("startoftranscript", "de", "transcribe")]
    settings = {"no_timestamps_token_id": WHISPER["notimestamps"], "max_initial_timestamp_index": 5}
    rules = WhisperTimeStampLogitsProcessor(
        SimpleNamespace(eos_token_id=(end := WHISPER["endoftext"]), **settings), len(prompt)
    )
    tokens, values, features = [], [], spectrogram(samples).input_features
    while len(prompt + tokens) < 32 and end not in tokens:
        scores = reference_logprobs(folder, prompt + tokens, [0], input_features=features)
        allowed = scores.index_fill(1, torch.tensor([5, BOS, EOS, *WHISPER.values()]), -torch.inf)
        allowed[0, end] = scores[0, end]
        tokens.append(int(rules(torch.tensor([prompt + tokens]), allowed).argmax()))
        values.append(scores[0, tokens[-1]].item())
    text = [token for segment in heard.segments for token in segment.tokens]
    assert text == [token for token in tokens if token < end][: len(text)]
    assert heard.segments[0].avg_logprob == pytest.approx(sum(values) / len(values), abs=1e-3)


def test_mllama(case_folder, device):
    folder = case_folder("mllama")
    one_tile, two_tiles, four_tiles = picture(0, 28, 28), picture(1, 56, 20), picture(2, 56, 56)
    with handing_over(folder, device) as cluster:
        for turns in (
            [["What is ", two_tiles, " here? " * 12]],
            [["What is ", picture(3, 56, 20), " here? " * 12]],
            [[one_tile, two_tiles, "These,"], ["Yes."], ["and", four_tiles, "this"]],
            [["No picture."]],
        ):
            prompt, tokens, values = chat(cluster, openai_messages(turns))
            pictures = [each for turn in turns for each in turn if not isinstance(each, str)]
            inputs = mllama_inputs(folder, prompt, pictures)
            assert_greedy(folder, prompt, tokens, values, device, **inputs)


def test_qwen2_audio(case_folder, device):
    pytest.importorskip("av")
    folder, samples = case_folder("qwen2_audio"), noise(0, WINDOW + 9_001)
    sound = {"data": base64.b64encode(wav_of(samples)).decode(), "format": "wav"}
    with handing_over(folder, device) as cluster:
        turns = [["Say <|AUDIO|>: ", {"type": "input_audio", "input_audio": sound}]]
        prompt, tokens, values = chat(cluster, openai_messages(turns))
        for part, problem in (
            ({"type": "input_audio", "input_audio": {"data": "AAAA"}}, "is not sound"),
            (picture(0), "this is a picture"),
        ):
            body = {"messages": openai_messages([[part]])}
            reply = cluster.http.post("/v1/chat/completions", json=body)
            assert (reply.status_code, problem in reply.text) == (400, True), reply.text

    assert prompt.count(VOCAB_SIZE) == 50 + 14
    assert "Say <|AUDIO|>: <|audio_bos|>" in PreTrainedTokenizerFast.from_pretrained(folder).decode(
        prompt
    )
    clips = spectrogram(samples[:WINDOW]), spectrogram(samples[WINDOW:])
    features, mask = (
        torch.cat([clip[name] for clip in clips]) for name in ("input_features", "attention_mask")
    )
    inputs = {"input_features": features, "feature_attention_mask": mask}
    assert_greedy(folder, prompt, tokens, values, device, **inputs)
