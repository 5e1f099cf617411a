"""`suffix`: fill-in-the-middle prompts."""

import shutil

import pytest
from tokenizers import Tokenizer, models, normalizers, processors
from transformers import AutoTokenizer

from baton.services.gateway.prompt.infill import Infiller
from tests.services.gateway.support import API_KEY, CHAT, HELLO, post, refusal, scripted_cluster
from tests.support.checkpoints import BOS

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
DEEPSEEK = ["<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"]
SEED = ["<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>"]


def sentencepiece(markers, adds_space):
    """One token for each byte, like Llama 2's tokenizer without its merges."""
    pieces = ["<s>", "▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = models.BPE({piece: n for n, piece in enumerate(pieces)}, [], byte_fallback=True)
    backend = Tokenizer(model)
    steps = [normalizers.Prepend("▁")] * adds_space + [normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(["<s>", *markers])
    return backend


@pytest.mark.parametrize(
    ("markers", "adds_space", "expected"),
    [
        (QWEN, False, "{0} a {1} b {2}"),
        (DEEPSEEK, False, "{0} a {1} b {2}"),
        (["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], False, "{0} a {1} b {2}"),
        (SEED, False, "{1} b {0} a {2}"),
        (["▁<PRE>", "▁<SUF>", "▁<MID>"], True, "{0} ▁ a {1} b {2}"),
        (["[PREFIX]", "[SUFFIX]", "[MIDDLE]"], True, "{1} b {0} ▁ a"),
    ],
)
def test_each_familys_order_and_spaces(markers, adds_space, expected):
    backend = sentencepiece(markers, adds_space)
    infiller = Infiller.of(backend)
    ids = infiller.ids("a", "b", add_special_tokens=True)
    assert " ".join(map(backend.id_to_token, ids)) == "<s> " + expected.format(*markers)
    spelt = "".join([*markers, "<s>"])
    forged = infiller.ids(spelt, spelt, add_special_tokens=False)
    control = set(map(backend.token_to_id, [*markers, "<s>"]))
    assert [t for t in forged if t in control] == [t for t in ids[1:] if t in control]


def test_a_completion_with_a_suffix(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([*QWEN, "<|file_sep|>"])  # not special, as in Qwen's
    tokenizer.save_pretrained(folder)
    with scripted_cluster(folder, "--api-key", API_KEY) as cluster:
        cluster.say("b")
        answer = cluster.openai.completions.create(model="", prompt=["a", ""], suffix="c")
        assert [choice.text for choice in answer.choices] == ["b", "b"]
        prompts = [
            [BOS, *cluster.encode("{}{}{}c{}".format(QWEN[0], p, *QWEN[1:]))] for p in ("", "a")
        ]
        assert sorted((each.prompt for each in cluster.worker.requests), key=len) == prompts
        (end,) = cluster.encode("<|file_sep|>")
        assert end in cluster.worker.requests[0].params.stop_token_ids
        post(cluster, prompt="a", suffix="<|file_sep|>")
        assert end not in cluster.worker.requests[-1].prompt
        assert cluster.last_prompt.endswith(f"<|file_sep|>{QWEN[2]}")
        post(cluster, prompt="a", suffix="")
        assert cluster.worker.requests[-1].prompt == [BOS, *cluster.encode("a")]
        for fields in ({"echo": True}, {"prompt": [1]}, {"truncate_prompt_tokens": 3}):
            assert refusal(cluster, **{"prompt": "a", "suffix": "c"} | fields)["param"] == "suffix"
        assert refusal(cluster, prompt="a", suffix="c" * 600)["code"] == "context_length_exceeded"
        assert refusal(cluster, CHAT, messages=HELLO, suffix="c")["param"] == "suffix"
