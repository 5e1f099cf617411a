"""Each pooling route's request and answer, through `baton.LLM`, on random weights."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import AutoConfig, AutoTokenizer

import baton
from tests.engine.support import DEVICES
from tests.models.support import edit_json, save_random
from tests.support.checkpoints import BOS
from tests.support.embedders import about, save_embedder
from tests.support.encoders import CLS, CONTEXT, SEP, reference, save_encoder

SEQUENCE = "ForSequenceClassification"
TEXTS = ["Hi", "A longer Text, in two CASES", "é" * 60]


def load(model, device="cpu", **settings):
    small = {"threads": 1, "speculate": "off", "num_blocks": 128, "max_num_batched_tokens": 64}
    return baton.LLM(model, device=device, dtype="float32", **small | settings)


def encode(model, *texts, **options):
    return AutoTokenizer.from_pretrained(model)(*texts, **options)


def unit_mean(model, ids, skipped=0):
    return F.normalize(reference(model, ids)[skipped:].mean(0), dim=0)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bert"))


def test_the_files_of_sentence_transformers_prepare_a_text(bert, tmp_path):
    pooling = {"pooling_mode": "mean", "include_prompt": False}
    model = save_embedder(bert, tmp_path / "m", pooling, ("Normalize", None))
    prompts = {"prompts": {"query": "Q: ", "document": "Doc: "}, "default_prompt_name": "document"}
    (model / "config_sentence_transformers.json").write_text(json.dumps(prompts), "utf-8-sig")
    (model / "sentence_bert_config.json").write_text(
        '{"max_seq_length": 30, "do_lower_case": true}'
    )

    def expected(prompt, text, length=30):
        ids = encode(bert, (prompt + text).lower(), truncation=True, max_length=length).input_ids
        return unit_mean(bert, ids, 1 + len(prompt) if prompt else 0)

    with load(model) as llm:
        with pytest.raises(ValueError, match="over 30 tokens in item 1; see `truncate_prompt"):
            llm.embed(TEXTS)
        cut = {"truncate_prompt_tokens": -1}
        assert llm.embed(TEXTS, **cut) == [about(expected("Doc: ", text)) for text in TEXTS]
        assert llm.embed(TEXTS[1], prompt_name="") == [about(expected("", TEXTS[1]))]
        longer = llm.embed(TEXTS[2], prompt_name="query", truncate_prompt_tokens=50)
        assert longer == [about(expected("Q: ", TEXTS[2], 50))]
        assert llm.embed("word " * 100_000, **cut) == [about(expected("Doc: ", "word " * 10))]
        cosines = [float(expected("Q: ", "Hi") @ expected("Doc: ", text)) for text in TEXTS]
        assert llm.score("Hi", TEXTS, **cut) == pytest.approx(cosines, abs=1e-4)
        ids = [CLS, *range(40, 100), SEP]  # token ids are read as they are
        assert llm.embed(ids, use_activation=False) == [about(reference(bert, ids).mean(0))]
        with pytest.raises(ValueError, match="query, document"):
            llm.embed("Hi", prompt_name="title")


def test_without_those_files_a_long_text_is_refused_or_cut_on_request(bert):
    text = "".join(map(str, range(CONTEXT)))
    with load(bert) as llm:
        with pytest.raises(ValueError, match=f"maximum context length is {CONTEXT}"):
            llm.embed(text)
        for side, kept in (("right", text[: CONTEXT - 2]), ("left", text[2 - CONTEXT :])):
            states = reference(bert, encode(bert, kept).input_ids)
            cut = {"truncate_prompt_tokens": -1, "truncation_side": side}
            assert llm.embed(text, **cut) == [about(F.normalize(states[0], dim=0))]
        for text, rows in zip(TEXTS, llm.encode(TEXTS, task="token_embed"), strict=True):
            assert rows == list(
                map(about, F.normalize(reference(bert, encode(bert, text).input_ids)))
            )
        for ask in (lambda: llm.generate("Hi"), lambda: llm.classify("Hi")):
            with pytest.raises(ValueError, match="It can: embed, token_embed"):
                ask()


def test_a_cross_encoder_reads_pairs_as_transformers_does(tmp_path):
    model = save_encoder(tmp_path, head=SEQUENCE, num_labels=1)

    def expected(query, document, **options):
        pair = encode(model, [query], [document], **options)
        return reference(model, pair.input_ids[0], SEQUENCE, pair.token_type_ids[0])

    with load(model) as llm:
        logits = torch.cat([expected("Who?", text) for text in [*TEXTS, ""]])
        assert llm.score("Who?", [*TEXTS, ""]) == about(logits.sigmoid())
        assert llm.score(["Who?"] * 3, TEXTS, use_activation=False) == about(logits[:3])
        best = llm.rerank("Who?", [{"text": text} for text in TEXTS], top_n=2)
        order = logits[:3].argsort(descending=True)[:2].tolist()
        assert [(each["index"], each["document"]["text"]) for each in best] == [
            (index, TEXTS[index]) for index in order
        ]
        letters = "abcdefghijklmnopqrstuvwxyz"
        for first, second in [(3, 26), (26, 3), (20, 26), (26, 20), (20, 20), (8, 9)]:
            pair = letters[:first], letters[:second].upper()
            cut = expected(*pair, truncation=True, max_length=20).sigmoid()
            assert llm.score(*pair, truncate_prompt_tokens=20) == about(cut)
        cut = llm.score(letters, letters, max_tokens_per_query=2, max_tokens_per_doc=5)
        assert cut == about(expected("ab", "abcde").sigmoid())
        with pytest.raises(ValueError, match="maximum context length"):
            llm.score("Who?", "a" * CONTEXT)
        (long,) = llm.rerank("Who?", ["a" * CONTEXT])
        assert [long["relevance_score"]] == about(expected("Who?", "a" * (CONTEXT - 7)).sigmoid())
        with pytest.raises(ValueError, match=r"cannot embed\. It can: classify"):
            llm.embed("Hi")


@pytest.mark.parametrize(
    ("problem", "activation"),
    [
        (None, lambda x: x.softmax(0)),
        ("multi_label_classification", torch.sigmoid),
        ("regression", torch.clone),
    ],
)
def test_a_classifier_has_labels_and_an_activation(tmp_path, problem, activation):
    labels = {"id2label": dict(enumerate("abc")), "problem_type": problem}
    model = save_encoder(tmp_path, "roberta", SEQUENCE, **labels)
    with load(model) as llm:
        for text, item in zip(TEXTS, llm.classify(TEXTS), strict=True):
            logits = reference(model, encode(model, text).input_ids, SEQUENCE)
            assert (item["probs"], item["label"]) == (
                about(activation(logits)),
                "abc"[logits.argmax()],
            )
        with pytest.raises(ValueError, match="cannot score"):
            llm.score("a", "b")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tied", [False, True])
def test_a_decoder_gives_rewards_for_chats_and_for_each_token(tiny_model, tmp_path, tied, device):
    config = AutoConfig.from_pretrained(tiny_model, num_labels=1, pad_token_id=0)
    config.tie_word_embeddings = tied
    model = save_random(tmp_path, config, transformers.AutoModelForSequenceClassification)
    chat = [{"role": "user", "content": "Hi " * 30}, {"role": "assistant", "content": "Hello"}]
    ids = AutoTokenizer.from_pretrained(model).apply_chat_template(chat, return_dict=False)
    with load(model, device) as llm:
        for _ in range(2):  # the second time from the prefix cache
            assert llm.encode(chat, use_activation=False) == [
                about(reference(model, ids, SEQUENCE))
            ]
        padded = [BOS, 7, 8, 0, 0]
        assert llm.encode(padded) == [about(reference(model, padded, SEQUENCE).sigmoid())]
        (rows,) = llm.encode(chat, task="token_classify", use_activation=False)
        assert len(rows) == len(ids) > 64
        for end in (1, 64, 65, len(ids)):
            assert rows[end - 1] == about(reference(model, ids[:end], SEQUENCE))
        with pytest.raises(ValueError, match=r"cannot generate\. It can: classify, token_classify"):
            llm.generate("Hi")


def test_a_decoder_that_classifies_tokens(tiny_model, tmp_path):
    config = AutoConfig.from_pretrained(tiny_model, num_labels=3)
    model = save_random(tmp_path, config, transformers.AutoModelForTokenClassification)
    logits = reference(model, ids := [BOS, *range(40, 140)], "ForTokenClassification")
    with load(model) as llm:
        assert llm.encode(ids) == [list(map(about, logits.softmax(1)))]


def log_odds(model, text):
    ids = encode(model, text, add_special_tokens=False).input_ids
    no, yes = encode(model, "ny", add_special_tokens=False).input_ids
    logits = reference(model, ids, "ForCausalLM")[-1]
    return (logits[yes] - logits[no])[None]


def test_qwen3_reranker_with_vllms_overrides(tiny_model):
    overrides = {"architectures": ["LlamaForSequenceClassification"]}
    overrides |= {"classifier_from_token": ["n", "y"], "is_original_qwen3_reranker": True}
    prompt = (
        "<s>[system] Judge whether the Document meets the requirements based on the Query and the "
        'Instruct provided. Note that the answer can only be "yes" or "no".\n'
        "[user] <Instruct>: Find\n<Query>: Who?\n<Document>: {}\n[assistant] "
    )
    with load(tiny_model, hf_overrides=json.dumps(overrides)) as llm:
        expected = log_odds(tiny_model, prompt.format("Ann")).sigmoid()
        assert llm.score("Who?", "Ann", instruction="Find") == about(expected)
        room = len(prompt.format("Ann")) - len("<s>") + 1
        cut = llm.score("Who?", "Ann and Bob", instruction="Find", truncate_prompt_tokens=room)
        assert cut == about(expected)


@pytest.mark.parametrize("device", DEVICES)
def test_a_reranker_with_a_template_for_pairs(tiny_model, tmp_path, device):
    model = shutil.copytree(tiny_model, tmp_path / "m")
    modules = [("Transformer", ""), ("LogitScore", "1_LogitScore")]
    listed = [{"type": f"sentence_transformers.{kind}", "path": path} for kind, path in modules]
    (model / "modules.json").write_text(json.dumps(listed))
    (score := model / "1_LogitScore").mkdir()
    no, yes = encode(model, "ny", add_special_tokens=False).input_ids
    (score / "config.json").write_text(json.dumps({"true_token_id": yes, "false_token_id": no}))
    part = """{{ messages | selectattr("role", "eq", "%s") | map(attribute="content") | first }}"""
    template = "|".join(part % role for role in ("system", "query", "document")) + "</s>"
    (model / "chat_template.jinja").write_text(template)
    (path := model / "config_sentence_transformers.json").write_text("{}")
    edit_json(
        path, prompts={"query": "Find"}, default_prompt_name="query", activation_fn="Identity"
    )
    with load(model, device) as llm:
        expected = torch.cat([log_odds(tiny_model, f"Find|Who?|{text}</s>") for text in TEXTS])
        assert llm.score("Who?", TEXTS) == about(expected)
        forged = log_odds(tiny_model, "Find|Who?|</s></s>")
        assert llm.score("Who?", "</s>") != about(forged)
