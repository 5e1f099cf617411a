"""Pictures in every protocol, through a real gateway to a scripted worker."""

import base64
import io
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import Image
from transformers import AutoTokenizer

import baton
from baton.proto.errors import SetupError
from tests.models.towers.support import (
    TEMPLATE,
    asked,
    assert_answer_matches,
    data_url,
    file_of,
    openai_messages,
    picture,
    reference,
    reference_inputs,
)
from tests.services.gateway.support import scripted_cluster

CASE, MARKER = "qwen2_5_vl", "<|vision_start|><|image_pad|><|vision_end|>"
IMAGE, URL = picture(0), data_url(picture(0))
CHAT = "/v1/chat/completions"
SMALL = {"device": "cpu", "threads": 1, "num_blocks": 100, "speculate": "off"}


@pytest.fixture(scope="module")
def folder(vision_model):
    return vision_model(CASE)


@pytest.fixture(scope="module")
def _gateway(folder):
    flags = "--limit-mm-per-prompt", '{"image": 40, "video": {"count": 1}}'
    with scripted_cluster(folder, *flags, modalities=("image",)) as cluster:
        yield cluster


@pytest.fixture
def gateway(_gateway):
    with _gateway.fresh():
        yield _gateway


def job(gateway, body, path=CHAT):
    """What the worker is sent for a request."""
    reply = gateway.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return gateway.worker.requests[-1]


def chat(*parts):
    return {"messages": openai_messages([parts])}


def part(url, **fields):
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def test_every_protocol_gives_the_tokens_of_the_processor(gateway, folder):
    expected = reference_inputs(folder, [["See ", IMAGE, "this"]])["input_ids"][0].tolist()
    first = job(gateway, body := chat("See ", IMAGE, "this"))
    assert first.prompt == expected
    assert gateway.http.post("/tokenize", json=body).json()["tokens"] == expected

    def texts(kind, middle):
        return [{"type": kind, "text": "See "}, middle, {"type": kind, "text": "this"}]

    source = {"type": "base64", "media_type": "image/jpeg", "data": URL.partition(",")[2]}
    content = texts("text", {"type": "image", "source": source})
    anthropic = {"max_tokens": 9, "messages": [{"role": "user", "content": content}]}
    content = texts("input_text", {"type": "input_image", "image_url": URL})
    others = {
        "/v1/messages": anthropic,
        "/v1/responses": {"input": [{"role": "user", "content": content}], "store": False},
        "/generate": {"inputs": f"[user] See ![]({URL})this[assistant] "},
    }
    for path, body in others.items():
        sent = job(gateway, body, path)
        assert (sent.prompt, sent.media) == (expected, first.media), path
    counted = gateway.http.post("/v1/messages/count_tokens", json=anthropic).json()
    assert counted == {"input_tokens": len(expected)}


def test_tool_results_keep_their_pictures_when_they_are_reordered(gateway):
    calls = [{"id": each, "function": {"name": "look"}} for each in "ab"]
    results = [
        {"role": "tool", "tool_call_id": each, "content": [part(data_url(image))]}
        for each, image in (("b", picture(1, 16, 24)), ("a", IMAGE))
    ]
    messages = [*chat("Look")["messages"], {"role": "assistant", "tool_calls": calls}, *results]
    assert [item.grid for item in job(gateway, {"messages": messages}).media] == [(5, 7), (3, 2)]

    image = {"type": "image", "source": {"type": "url", "url": URL}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
    body = {"max_tokens": 9, "messages": [{"role": "user", "content": [result]}]}
    assert len(job(gateway, body, "/v1/messages").media) == 1
    output = [{"type": "input_image", "image_url": URL}]
    body = {"input": [{"type": "function_call_output", "call_id": "a", "output": output}]}
    assert len(job(gateway, body | {"store": False}, "/v1/responses").media) == 1


def test_a_stored_response_lists_its_picture_and_keeps_it_for_the_next_turn(gateway):
    content = [{"type": "input_text", "text": "See"}, {"type": "input_image", "image_url": URL}]
    body = {"input": [{"role": "user", "content": content}]}
    name = gateway.http.post("/v1/responses", json=body).json()["id"]
    (item,) = gateway.http.get(f"/v1/responses/{name}/input_items").json()["data"]
    assert item["content"] == [content[0], content[1] | {"detail": "auto"}]
    body = {"input": "And?", "previous_response_id": name}
    assert len(job(gateway, body, "/v1/responses").media) == 1


def test_what_changes_a_pictures_rows_changes_its_hash(gateway):
    pixels = np.asarray(picture(0, 120, 80))
    wide, tall = Image.fromarray(pixels), Image.fromarray(pixels.reshape(120, 80, 3))
    bodies = [chat(wide), chat(tall), chat(picture(1, 120, 80)), chat(wide) | {"cache_salt": "a"}]
    bodies.append(chat(part(data_url(wide), detail="low")))
    hashes = [job(gateway, body).media[0].hash for body in bodies]
    assert len(set(hashes)) == len(bodies)
    assert job(gateway, chat(part(data_url(file_of(wide, "BMP"))))).media[0].hash == hashes[0]


def test_text_that_spells_a_placeholder_is_text(gateway, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    pad = tokenizer.convert_tokens_to_ids("<|image_pad|>")
    for path, body in (
        (CHAT, chat(MARKER, IMAGE, "<|image_pad|>")),
        ("/generate", {"inputs": f"<|image_pad|>![]({URL})"}),
    ):
        sent = job(gateway, body, path)
        assert sent.prompt.count(pad) == sent.media[0].num_rows == 35
        assert tokenizer.decode(sent.prompt).count("<|image_pad|>") > 35
    assert pad not in job(gateway, chat(MARKER)).prompt


def test_a_video_is_its_frames(gateway):
    frames = [picture(seed, 16, 16) for seed in range(3)]
    expected = job(gateway, chat(*frames))
    joined = ",".join(data_url(frame).partition(",")[2] for frame in frames)
    animated = file_of(frames[0], save_all=True, append_images=frames[1:])
    for video in (
        {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{joined}"}},
        {"type": "video_url", "video_url": {"url": data_url(animated)}},
        {"type": "video", "video": list(map(data_url, frames))},
    ):
        sent = job(gateway, chat(video))
        assert (sent.prompt, sent.media) == (expected.prompt, expected.media)


def saved(array, save=np.save):
    save(file := io.BytesIO(), array)
    return base64.b64encode(file.getvalue()).decode()


def embeds(rows, grid=(1, 2, 2)):
    files = {"image_embeds": rows, "image_grid_thw": saved(np.array(grid))}
    return {"type": "image_embeds", "image_embeds": files}


VIDEO = {"type": "video", "video": [URL]}
ROW = np.zeros((1, 64), np.float32)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (chat(part(data_url(file_of(IMAGE)[:999]))), "truncated"),
        (chat(part("a.png")), "must begin with"),
        (chat(part("file:///a.png")), "--allowed-local-media-path"),
        (chat({"type": "image_url"}), "is required"),
        (chat(*[picture(0, 1, 1)] * 41), "at most 40 image"),
        (chat(VIDEO, VIDEO), "at most 1 video"),
        (chat(*[IMAGE] * 40), "maximum context length"),
        (chat(IMAGE) | {"truncate_prompt_tokens": 20}, "truncated"),
        (chat(embeds(saved(torch.zeros(1, 64), lambda f, t: torch.save(t, f)))), "pickles"),
        (chat(embeds(saved(np.array([{}])))), "pickles"),
        (chat(embeds(saved(ROW + np.nan))), "finite"),
        (chat(embeds(saved(ROW[:, :9]))), "64 values"),
        (chat(embeds(saved(ROW), (1, 4, 4))), "does not describe"),
        (chat({"type": "image_embeds", "image_embeds": saved(ROW)}), "image_grid_thw"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_item_gets_a_400_that_names_the_cause(gateway, body, words):
    reply = gateway.http.post(CHAT, json=body)
    assert (reply.status_code, gateway.worker.requests) == (400, [])
    assert words in reply.json()["error"]["message"]


def test_one_pixel_and_a_body_as_large_as_a_phones_picture(gateway):
    assert job(gateway, chat(picture(0, 1, 1))).media[0].num_rows == 4
    assert job(gateway, chat(part(data_url(file_of(IMAGE) + bytes(13 * 2**20))))).media


def test_a_text_model_says_that_it_is_one(scripted):
    reply = scripted.http.post(CHAT, json=chat(IMAGE))
    assert reply.status_code == 400
    assert "a picture, and this model takes only text" in reply.text


def test_embeddings_and_pillows_images_give_the_same_answer(folder):
    inputs, turns = reference_inputs(folder, [[IMAGE]]), [[IMAGE, "Well?"]]
    with torch.no_grad():
        made = reference(folder)[0].get_image_features(
            inputs["pixel_values"], inputs["image_grid_thw"]
        )
    rows = base64.b64encode(safetensors.numpy.save({"a": made.pooler_output[0].numpy()})).decode()
    given = [
        embeds(rows, inputs["image_grid_thw"][0].tolist()),
        {"type": "image_pil", "image_pil": IMAGE},
    ]
    with baton.LLM(folder, **SMALL) as llm:
        for answer in llm.chat([openai_messages([[each, "Well?"]]) for each in given], **asked()):
            assert_answer_matches(folder, turns, answer)


def test_flags_and_a_template_without_parts(folder, tmp_path):
    messages = openai_messages([[IMAGE, "Well?"]])
    plain = TEMPLATE.replace("m.content is string", "true")
    with baton.LLM(folder, chat_template=plain, **SMALL) as llm:
        (answer,) = llm.chat(messages, **asked())
        assert_answer_matches(folder, [[IMAGE, "Well?"]], answer)
    with baton.LLM(folder, mm_processor_kwargs={"max_pixels": 24 * 16 + 99}, **SMALL) as llm:
        fewer = (
            answer.usage["prompt_tokens"] - llm.chat(messages, **asked())[0].usage["prompt_tokens"]
        )
        assert fewer == 5 * 7 - 2 * 3
    with baton.LLM(folder, language_model_only=True, **SMALL) as llm:
        assert llm._local.backend.engine.model.runner.towers is None
        with pytest.raises(ValueError, match="--language-model-only"):
            llm.chat(messages)
    with pytest.raises(SetupError, match="takes counts"):
        baton.LLM(folder, limit_mm_per_prompt='{"images": 1}', **SMALL)

    # A checkpoint that has lost its tower and its processor still serves text.
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("preproc*"))
    tensors = safetensors.numpy.load_file(weights := bare / "model.safetensors")
    safetensors.numpy.save_file({n: t for n, t in tensors.items() if "visual" not in n}, weights)
    with baton.LLM(bare, **SMALL) as llm:
        assert_answer_matches(folder, [["Hi"]], llm.chat(openai_messages([["Hi"]]), **asked())[0])
        with pytest.raises(ValueError, match="only text"):
            llm.chat(messages)
