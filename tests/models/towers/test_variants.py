"""What sets some families' pictures apart, and what their checkpoints may lack."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

import baton
from baton.models.registry import load_spec
from tests.engine.support import DEVICES
from tests.models.support import edit_json
from tests.models.towers.support import (
    asked,
    assert_answer_matches,
    checked_chat,
    openai_messages,
    picture,
    reference,
    reference_inputs,
)
from tests.models.towers.test_towers import FLAGS, ONE, SMALL, TWO
from tests.services.worker.support import pair

TEXT = [["Only text."]]


def cpu_llm(folder, **flags):
    return baton.LLM(folder, device="cpu", threads=1, **SMALL | flags)


def answer_of(llm, turns, count=8):
    return llm.chat([openai_messages(turns)], **asked(count))[0]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", ["gemma3", "gemma4"])
def test_a_hit_or_a_step_that_would_end_inside_a_bidirectional_picture(vision_model, case, device):
    folder, tolerance = vision_model(case), 2e-4 if device == "cpu" else 2e-3
    row = reference(folder)[0].config.image_token_id
    with baton.LLM(folder, device=device, threads=1, **SMALL) as llm:
        inside = 0
        for lead in ("a", "b" * 6, "c" * 11):
            answer_of(llm, [[lead, picture(0), "One question"]])
            answer = answer_of(llm, turns := [[lead, picture(0), "Another"]])
            assert_answer_matches(folder, turns, answer, tolerance)
            cached = answer.usage["prompt_tokens_details"]["cached_tokens"]
            inside += reference_inputs(folder, turns)["input_ids"][0, cached] == row
        assert inside

        # Each step has less room than a picture needs, and other prompts and decodes beside it.
        chats = [TEXT, *([["-" * 7 * seed, picture(seed), picture(9)]] for seed in range(1, 5))]
        answers = llm.chat(list(map(openai_messages, chats)), **asked(30))
        for turns, answer in zip(chats, answers, strict=True):
            assert_answer_matches(folder, turns, answer, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["qwen3_vl", "gemma4 per-layer"])
def test_later_stages_of_a_pipeline_get_the_rows_too(vision_model, case):
    with pair(vision_model(case), ("--pipeline-parallel-size", 2), (), FLAGS) as cluster:
        checked_chat(cluster, TWO)


def test_only_steps_with_a_picture_s_sequence_look_up_shifted_positions(vision_model, monkeypatch):
    with cpu_llm(vision_model("qwen3_5")) as llm:
        model, seen = llm._local.backend.engine.model.runner._model, []
        forward = model.forward
        monkeypatch.setattr(model, "forward", lambda step: seen.append(step) or forward(step))
        for turns, is_shifted in (TEXT, False), (ONE, True), ([["Other text."]], False):
            seen.clear()
            answer_of(llm, turns)
            assert (seen[-1].rope_positions is not None) == is_shifted


@pytest.mark.slow
def test_experts_as_qwen_publishes_them(vision_model, tmp_path):
    folder = vision_model("qwen3_vl_moe")
    tensors = load_file(file := shutil.copytree(folder, tmp_path / "m") / "model.safetensors")
    shapes = {"gate_up_proj": (5, 64, 48), "down_proj": (5, 24, 64)}
    for name, tensor in tensors.items():
        if shape := shapes.get(name.rpartition("experts.")[2]):
            tensors[name] = tensor.mT.contiguous()
            assert tensors[name].shape == shape
    save_file(tensors, file)
    with cpu_llm(file.parent) as llm:
        assert_answer_matches(folder, ONE, answer_of(llm, ONE))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llava", "mistral3", "gemma3"])
def test_the_config_says_how_many_tokens_a_picture_takes(vision_model, case, tmp_path):
    """Older conversions have no processor_config.json, or one without the merge size."""
    copy = shutil.copytree(vision_model(case), tmp_path / "m")
    (copy / "processor_config.json").unlink()
    with cpu_llm(copy) as llm:
        assert_answer_matches(vision_model(case), ONE, answer_of(llm, ONE))


@pytest.mark.slow
def test_pan_and_scan(vision_model, monkeypatch):
    options = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}
    folder, turns = vision_model("gemma3"), [[picture(0, 90, 40), "?"]]
    model, processor = reference(folder)
    with cpu_llm(folder, mm_processor_kwargs=options) as llm:
        answer = answer_of(llm, turns)
    call = type(processor).__call__
    monkeypatch.setattr(type(processor), "__call__", lambda s, **kw: call(s, **kw, **options))
    assert (reference_inputs(folder, turns)["input_ids"] == model.config.image_token_id).sum() > 36
    assert_answer_matches(folder, turns, answer)


def without_processor_files(folder):
    for name in ("preprocessor_config.json", "processor_config.json"):
        (folder / name).unlink()


def without_token_names(folder):
    edit_json(folder / "tokenizer_config.json", without=["extra_special_tokens"])


def without_tower_weights(folder):
    tensors = load_file(file := folder / "model.safetensors")
    save_file({n: t for n, t in tensors.items() if "vision" not in n and "visual" not in n}, file)


def without_vision_config(folder):
    edit_json(folder / "config.json", vision_config=None)


def with_a_tower_that_cannot_be_built(folder):
    vision = json.loads((folder / "config.json").read_text())["vision_config"]
    edit_json(folder / "config.json", vision_config=vision | {"hidden_act": "unheard of"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "damage"),
    [
        ("qwen3_5", without_processor_files),
        ("llama4", without_processor_files),
        ("gemma3", without_token_names),
        ("gemma4", without_vision_config),
        ("mistral3", without_tower_weights),
        ("qwen3_5", with_a_tower_that_cannot_be_built),
    ],
)
def test_text_is_answered_whatever_pictures_lack(vision_model, case, damage, tmp_path):
    damage(copy := shutil.copytree(vision_model(case), tmp_path / "m"))
    with cpu_llm(copy) as llm:
        assert_answer_matches(vision_model(case), TEXT, answer_of(llm, TEXT))
        with pytest.raises(Exception, match=r"only text|image"):
            answer_of(llm, ONE)


@pytest.mark.parametrize(
    ("case", "part", "switch"),
    [
        ("qwen3_5", "vision_config", {"deepstack_visual_indexes": [0]}),
        ("llava", "vision_config", {"model_type": "dinov2"}),
    ],
)
def test_a_tower_is_refused_by_name(vision_model, case, part, switch, tmp_path, caplog):
    config = json.loads((vision_model(case) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {part: config[part] | switch}))
    assert load_spec(tmp_path).tower is None
    ((name, value),) = switch.items()
    assert (value if name == "model_type" else name) in caplog.text
