"""Saves a tiny vision model, and asks transformers what it makes of a chat with pictures."""

import base64
import functools
import io
import json
import pkgutil
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast
from transformers.models.gemma4_unified import modeling_gemma4_unified as unified

from tests.models.support import save_random
from tests.models.towers.cases import CASES
from tests.support.checkpoints import VOCAB_SIZE

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] "
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}MARKER{% endif %}"
    "{% endfor %}{% endif %}\n{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
)
AS_IT_IS = {"add_special_tokens": False, "padding": False, "return_tensors": "pt"}


def class_of(name):
    if name == "PixtralProcessor":  # it imports one function from a module that needs torchvision
        package = "transformers.models.pixtral"
        stand_in = pkgutil.resolve_name(f"{package}.image_processing_pil_pixtral")
        with mock.patch.dict(sys.modules, {f"{package}.image_processing_pixtral": stand_in}):
            return pkgutil.resolve_name(f"{package}.processing_pixtral:{name}")
    return pkgutil.resolve_name(name) if ":" in name else getattr(transformers, name)


def save_vision_model(folder, name):
    case = CASES[name]
    ids = {key: VOCAB_SIZE + at for at, key in enumerate(case.tokens) if " " not in key}
    config = AutoConfig.for_model(name.split()[0], **json.loads(json.dumps(case.config)) | ids)
    save_random(folder, config, AutoModelForImageTextToText)
    tensors = load_file(path := Path(folder, "model.safetensors"))
    save_file(
        {_as_published(name, config): _bounding(name, t) for name, t in tensors.items()}, path
    )
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(list(case.tokens.values()), special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("MARKER", case.marker)
    tokenizer.save_pretrained(folder)
    saved = json.loads((path := Path(folder, "tokenizer_config.json")).read_text())
    path.write_text(json.dumps(saved | {"extra_special_tokens": case.tokenizer}))
    kind, settings = case.image_processor
    class_of(kind)(**settings).save_pretrained(folder)
    kind, settings = case.processor
    Path(folder, "processor_config.json").write_text(json.dumps(settings))
    Path(folder, "case").write_text(name)
    return folder


def _as_published(name, config):
    """Published CLIP and SigLIP towers lie a level deeper than transformers now has them."""
    if config.vision_config.model_type in ("clip_vision_model", "siglip_vision_model"):
        return re.sub(r"vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name)
    return name


def _bounding(name, tensor):
    """Gemma 4's bounds start infinite, so that leaving them out would change nothing."""
    return tensor.clamp(-1.5, 1.5) if name.endswith(("put_min", "put_max")) else tensor


def picture(seed, width=56, height=40):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else file_of(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def openai_messages(turns):
    """`turns` alternate between the user and the assistant. Each lists texts and pictures."""

    def part(each):
        if isinstance(each, str):
            return {"type": "text", "text": each}
        if isinstance(each, dict):
            return each
        return {"type": "image_url", "image_url": {"url": data_url(each)}}

    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": list(map(part, t))} for at, t in enumerate(turns)]


@functools.cache
def reference(folder):
    """The model and the processor of transformers."""
    case = CASES[Path(folder, "case").read_text()]
    kind = class_of(case.processor[0])
    parts = {
        "image_processor": class_of(case.image_processor[0]).from_pretrained(folder, **case.oracle),
        "tokenizer": PreTrainedTokenizerFast.from_pretrained(folder),
    }
    with mock.patch.object(kind, "check_argument_for_proper_class"):  # there is no video processor
        processor = kind(**dict.fromkeys(kind.get_attributes()) | parts, **case.processor[1])
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    return model.eval(), processor


def reference_inputs(folder, turns):
    processor = reference(folder)[1]
    text = processor.tokenizer.apply_chat_template(
        openai_messages(turns), tokenize=False, add_generation_prompt=True
    )
    images = [each for turn in turns for each in turn if isinstance(each, Image.Image)]
    return processor(text=[text], images=images or None, **AS_IT_IS)


# With its default cache, the unified Gemma 4 forgets to use its own mask, which is Google's.
@mock.patch.object(unified, "create_masks_for_generate", unified.create_masks_for_vision_model)
@torch.inference_mode()
def reference_answer(folder, turns, count):
    """The prompt's tokens, then the greedy ones and their log-probabilities, going on past EOS."""
    inputs = reference_inputs(folder, turns)
    options = {"do_sample": False, "eos_token_id": 2**30, "pad_token_id": 0}
    made = reference(folder)[0].generate(
        **inputs, **options, max_new_tokens=count, output_logits=True, return_dict_in_generate=True
    )
    values, tokens = torch.cat(made.logits).log_softmax(-1).max(-1)
    return inputs["input_ids"][0].tolist(), tokens.tolist(), values.tolist()


def asked(count=8):
    return {"max_tokens": count, "temperature": 0, "ignore_eos": True, "logprobs": True} | {
        "return_token_ids": True
    }


def assert_answer_matches(folder, turns, answer, tolerance=2e-4):
    """`answer` is a chat completion for `asked()`, as JSON or as a result of `baton.LLM`."""
    answer = answer if isinstance(answer, dict) else vars(answer)
    for choice in answer["choices"]:
        prompt, tokens, values = reference_answer(folder, turns, len(choice["token_ids"]))
        assert (answer["usage"]["prompt_tokens"], choice["token_ids"]) == (len(prompt), tokens)
        found = [each["logprob"] for each in choice["logprobs"]["content"]]
        torch.testing.assert_close(found, values, atol=tolerance, rtol=0)


def checked_chat(cluster, turns, count=8, tolerance=2e-4, **fields):
    """Asks a cluster, compares with transformers, and returns how many tokens were cached."""
    body = {"messages": openai_messages(turns)} | asked(count) | fields
    reply = cluster.http.post("/v1/chat/completions", json=body)
    assert reply.status_code == 200, reply.text
    assert_answer_matches(Path(cluster.model), turns, reply.json(), tolerance)
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@torch.inference_mode()
def reference_logits(folder, turns, output):
    """For each token of the prompt, and of `output` after it."""
    inputs, more = dict(reference_inputs(folder, turns)), torch.tensor([output], dtype=torch.long)
    shape = inputs["input_ids"].shape
    for name, tensor in inputs.items():
        if tensor.shape == shape:  # the ids, their mask and their types
            filler = torch.full_like(more, name == "attention_mask")
            inputs[name] = torch.cat((tensor, more if name == "input_ids" else filler), dim=1)
    return reference(folder)[0](**inputs).logits[0]
