"""Every family that reads pictures, against transformers, from the request to the logits."""

import pytest
from transformers import AutoTokenizer

import baton
from baton.models.loading.hub import fetch_checkpoint
from baton.models.towers.registry import TOWERS
from tests.engine.support import DEVICES
from tests.models.encoder_decoders.support import CONFIGS as ENCODER_CASES
from tests.models.towers.cases import CASES
from tests.models.towers.support import (
    asked,
    assert_answer_matches,
    checked_chat,
    data_url,
    openai_messages,
    picture,
    reference,
    reference_inputs,
)
from tests.services.worker.support import growth, pair, row_of

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TP = "--tensor-parallel-size"
# Steps are smaller than a picture, so that chunks end inside one.
SMALL = {"dtype": "float32", "max_num_batched_tokens": 24, "max_num_seqs": 4, "num_blocks": 200}
FLAGS = [word for name, value in SMALL.items() for word in (f"--{name.replace('_', '-')}", value)]
ONE = [["Look at this: ", picture(0), " What is it?"]]
TWO = [*ONE, ["A cat."], [picture(1, 40, 72), picture(2), "And these two?"]]
QUICK = ("idefics3", "qwen2_5_vl", "qwen3_vl", "gemma3")
EACH = [pytest.param(case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES]


def test_every_tower_has_a_case():
    assert {case.split()[0] for case in [*CASES, *ENCODER_CASES]} == TOWERS.keys()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", EACH)
def test_chats_with_pictures(vision_model, case, device):
    folder, tolerance = vision_model(case), 2e-4 if device == "cpu" else 2e-3
    with baton.LLM(folder, device=device, threads=1, speculate="ngram", **SMALL) as llm:
        engine = llm._local.backend.engine

        def check(*chats, **fields):
            """How many tokens of each were cached, and how often the tower ran."""
            runs = engine.load().tower_runs
            answers = llm.chat(list(map(openai_messages, chats)), **asked(), **fields)
            for turns, answer in zip(chats, answers, strict=True):
                assert_answer_matches(folder, turns, answer, tolerance)
            cached = [each.usage["prompt_tokens_details"]["cached_tokens"] for each in answers]
            return cached, engine.load().tower_runs - runs

        assert check(ONE, n=2) == ([0], 1)
        ids = reference_inputs(folder, ONE)["input_ids"][0].tolist()
        rows = [
            at for at, each in enumerate(ids) if each == reference(folder)[0].config.image_token_id
        ]

        # A later turn reuses the first picture's KV, beside text that takes the same rows.
        (cached, _), runs = check(TWO, [["Only text, which no picture shifts."]])
        # Recurrent layers go on only from a snapshot, which lies up to a block earlier.
        is_recurrent = engine.queues.cache.writes_in_place
        assert (cached > rows[-1] - 16 * (1 + is_recurrent), runs) == (True, 2)
        # Another picture of that size shares nothing from its first token on.
        assert check([[ONE[0][0], picture(3), ONE[0][2]]]) == (
            [0 if is_recurrent else rows[0] // 16 * 16],
            1,
        )
        # A hit that ends inside the picture, whose rows are still there.
        (cached,), runs = check([[ONE[0][0], ONE[0][1], "?"]])
        assert runs == 0 < cached
        # Without any KV, and twice in one prompt.
        assert check([[picture(0), picture(0)]]) == ([0], 0)
        # A video is its frames.
        frames = [picture(4), picture(5)]
        video = {"type": "video", "video": list(map(data_url, frames))}
        (answer,) = llm.chat([openai_messages([[video, "What moves?"]])], **asked())
        assert_answer_matches(folder, [[*frames, "What moves?"]], answer, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_from_one_rank_to_two_without_and_with_an_encoder(vision_model, case, device):
    flags, tolerance = (*FLAGS, "--device", device), 2e-4 if device == "cpu" else 2e-3
    with pair(vision_model(case), (TP, 1), (TP, 2), flags) as cluster:
        with growth(cluster, cluster.prefill) as grown:
            assert checked_chat(cluster, ONE, 20, tolerance) == 0
        assert (grown["tower_runs"], grown["media_received"]) == (1, 0)

        encoder = cluster.add_worker("encode", *flags)
        cluster.wait_ready()
        with growth(cluster, cluster.prefill) as grown:
            assert checked_chat(cluster, TWO, 20, tolerance, n=2) > 0
        assert (grown["tower_runs"], grown["media_received"]) == (0, 2)
        assert row_of(cluster, encoder)["tower_runs"] == 2
        decode = row_of(cluster, cluster.decode)
        assert decode["prefill_tokens"] == decode["tower_runs"] == decode["media_received"] == 0
        assert "loaded the tower" not in cluster.decode.log()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_smolvlm_gives_the_greedy_text_of_transformers():
    import torch
    from PIL import Image, ImageDraw
    from transformers import AutoModelForImageTextToText, AutoProcessor

    folder = fetch_checkpoint(SMOL_VLM, weights=True).folder
    image = Image.new("RGB", (640, 300), "white")
    ImageDraw.Draw(image).ellipse((220, 50, 420, 250), "red")
    # Two tiles and the whole, in place of nine: a CPU takes seconds for each.
    size = {"longest_edge": 1024}
    turns = [[image, "What colour and shape is this?"]]
    options = ("--mm-processor-kwargs", '{"size": {"longest_edge": 1024}}')
    with pair(SMOL_VLM, gateway=options) as cluster:
        body = {"messages": openai_messages(turns), "max_tokens": 16, "temperature": 0}
        reply = cluster.http.post("/v1/chat/completions", json=body | {"return_token_ids": True})
        (choice,) = reply.raise_for_status().json()["choices"]
        assert cluster.wait_idle()[0]["prefill_tokens"] == 0  # the decode worker's

    processor = AutoProcessor.from_pretrained(folder, backend="pil", size=size)
    parts = [{"type": "image"}, {"type": "text", "text": turns[0][1]}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[image], return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    made = model.generate(**inputs, max_new_tokens=16, do_sample=False)
    expected = made[0, inputs["input_ids"].shape[1] :].tolist()
    assert choice["token_ids"] == expected
    words = AutoTokenizer.from_pretrained(folder).decode(expected, skip_special_tokens=True)
    assert choice["message"]["content"].strip() == words.strip()
    assert "red" in words.lower()
    print(words)
