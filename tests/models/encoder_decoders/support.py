"""Tiny random checkpoints that read an encoder's output, and what transformers makes of them."""

import functools
import json

import numpy as np
import torch
import transformers
from transformers import AutoConfig, PreTrainedTokenizerFast

from tests.models.support import edit_json, save_random
from tests.support.checkpoints import BOS, EOS, VOCAB_SIZE

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] "
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}MARKER{% endif %}"
    "{% endfor %}{% endif %}\n{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
)
_WHISPER_NAMES = "endoftext startoftranscript en de translate transcribe startofprev nospeech"
WHISPER = {
    name: at for at, name in enumerate([*_WHISPER_NAMES.split(), "notimestamps"], VOCAB_SIZE)
}
WINDOW = 100 * 320  # samples, for 100 positions

_TOKENS = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": 0}
# Encoders and decoders differ in size, so that a mix-up shows.
_T5 = _TOKENS | {"d_model": 48, "d_kv": 16, "d_ff": 64, "num_heads": 4, "num_layers": 1}
_T5 |= {"num_decoder_layers": 2, "decoder_start_token_id": 0}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
_SOUND = {"d_model": 64, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
_BART = (
    _TOKENS | _SOUND | {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 96}
)
_TEXT = _TOKENS | {"hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 1024}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_VISION = {"hidden_size": 16, "intermediate_size": 24, "attention_heads": 2, "image_size": 28}
_VISION |= {"num_hidden_layers": 2, "num_global_layers": 1, "intermediate_layers_indices": [0]}
CONFIGS = {
    "t5": _T5,
    "t5 gated": _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "bart": _BART | {"max_position_embeddings": 120, "scale_embedding": True},
    "whisper": _BART
    | {"vocab_size": WHISPER["notimestamps"] + 102, "max_source_positions": 100}
    | {"max_target_positions": 32, "decoder_start_token_id": WHISPER["startoftranscript"]}
    | {"eos_token_id": WHISPER["endoftext"], "begin_suppress_tokens": [220]},
    "mllama": {
        "text_config": _TEXT | {"num_hidden_layers": 4, "cross_attention_layers": [1, 3]},
        "vision_config": _VISION | {"vision_output_dim": 32},
        "image_token_index": VOCAB_SIZE,
    },
    "qwen2_audio": {
        "text_config": _TEXT | {"model_type": "qwen2", "num_hidden_layers": 2, "vocab_size": 264},
        "audio_config": _SOUND | {"max_source_positions": 100, "num_mel_bins": 80},
        "audio_token_index": VOCAB_SIZE,
    },
}
_ADDED_TOKENS = {
    "whisper": [f"<|{name}|>" for name in WHISPER],
    "mllama": ["<|image|>"],
    "qwen2_audio": ["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"],
}
_MARKERS = {"mllama": "<|image|>", "qwen2_audio": "<|audio_bos|><|AUDIO|><|audio_eos|>"}
_AUTO = {"whisper": "AutoModelForSpeechSeq2Seq", "mllama": "AutoModelForImageTextToText"}


def _auto_class(model_type):
    return getattr(transformers, _AUTO.get(model_type, "AutoModelForSeq2SeqLM"))


def save_case(folder, case):
    kind = case.split()[0]
    config = AutoConfig.for_model(kind, **json.loads(json.dumps(CONFIGS[case])))
    save_random(folder, config, _auto_class(kind))
    model = _auto_class(kind).from_pretrained(folder)
    for name, tensor in model.state_dict().items():
        if name == "final_logits_bias":
            tensor.normal_(std=0.3)
        elif tensor.ndim == 1 and "norm" in name:  # or a tied head would mostly echo its input
            tensor *= torch.randn_like(tensor).sign()
        elif name.endswith("gate"):
            tensor += 0.7
    model.save_pretrained(folder)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(_ADDED_TOKENS.get(kind, []), special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("MARKER", _MARKERS.get(kind, ""))
    tokenizer.save_pretrained(folder)
    if kind == "whisper":
        settings = {"is_multilingual": True, "suppress_tokens": [5, BOS, EOS]}
        edit_json(folder / "generation_config.json", **settings, max_initial_timestamp_index=5)
    if kind == "mllama":
        size = {"height": 28, "width": 28}
        transformers.MllamaImageProcessorPil(size=size).save_pretrained(folder)
    return folder


@functools.cache
def reference(folder):
    kind = AutoConfig.from_pretrained(folder).model_type
    return _auto_class(kind).from_pretrained(folder, dtype=torch.float32).eval()


def noise(seed, count):
    return np.random.default_rng(seed).normal(0, 3000, count).astype(np.int16)


def spectrogram(samples, window=WINDOW):
    """The extractor's outputs, with the mask of frames that are not padding."""
    options = {"sampling_rate": 16_000, "return_attention_mask": True, "return_tensors": "pt"}
    return transformers.WhisperFeatureExtractor()(samples / 2**15, max_length=window, **options)


def mllama_inputs(folder, prompt, pictures):
    """What the model takes besides tokens, for the prompt and all that follows it."""
    if not pictures:
        return {}
    parts = transformers.MllamaImageProcessorPil, PreTrainedTokenizerFast
    processor = transformers.MllamaProcessor(*(each.from_pretrained(folder) for each in parts))
    text = processor.tokenizer.decode(prompt, clean_up_tokenization_spaces=False)
    made = processor(images=[pictures], text=[text], add_special_tokens=False, return_tensors="pt")
    assert made.pop("input_ids")[0].tolist() == prompt
    del made["attention_mask"]
    return dict(made)


@torch.inference_mode()
def reference_logprobs(folder, prompt, tokens, **inputs):
    """For each of `tokens`, which follow the decoder's `prompt`, those of the whole vocabulary."""
    model, ids = reference(folder), torch.tensor([prompt + tokens[:-1]])
    if (mask := inputs.get("cross_attention_mask")) is not None:  # as `generate` extends it
        inputs["cross_attention_mask"] = mask[
            :, torch.arange(ids.shape[1]).clamp(max=len(prompt) - 1)
        ]
    inputs["decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"] = ids
    return model(**inputs).logits[0, -len(tokens) :].log_softmax(-1)


def assert_greedy(folder, prompt, tokens, values, device="cpu", **inputs):
    best = reference_logprobs(folder, prompt, tokens, **inputs).max(-1)
    assert tokens == best.indices.tolist()
    tolerance = 2e-4 if device == "cpu" else 5e-3  # on a GPU, convolutions round to TF32
    torch.testing.assert_close(torch.tensor(values), best.values, atol=tolerance, rtol=0)
