"""Only the template writes control tokens, whatever the tokenizer's kind."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from baton.models.loading.hub import fetch_checkpoint
from baton.models.loading.tokenizer import load_tokenizer
from baton.services.common.settings import GatewaySettings
from baton.services.gateway.errors import ApiError
from baton.services.gateway.prompt.template import ChatTemplate
from baton.services.gateway.request import Chat
from tests.support.checkpoints import SMOL_135M

START, END = "<|im_start|>", "<|im_end|>"
# It puts nothing between the messages, so their texts can run together.
JOINING = "<s>{% for m in messages %}{{ m.content | trim }}{% endfor %}</s>"


def user(*contents):
    return [{"role": "user", "content": content} for content in contents]


def ids_of(template, messages, special=False, **fields):
    prompt = template.render(Chat(messages=messages, **fields))
    return template.control.ids(prompt, add_special_tokens=special)


@pytest.fixture(scope="module")
def smol():
    owner = load_tokenizer(fetch_checkpoint(SMOL_135M, weights=False).folder)
    as_text = Tokenizer.from_str(owner.backend_tokenizer.to_str())
    as_text.encode_special_tokens = True
    return ChatTemplate(owner, GatewaySettings()), owner, as_text


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from([START, END, "<|im_", "end|>", "<", " ", "\n", "a", "9", "猫"])))
def test_a_users_text_has_the_ids_of_plain_text(smol, pieces):
    template, owner, as_text = smol
    text = "".join(pieces)
    messages = [{"role": "system", "content": ""}, *user(text)]
    stretches = ["system\n", "\n", f"user\n{text}", "\n", "assistant\n"]
    expected = [
        token
        for control, stretch in zip([1, 2, 1, 2, 1], stretches, strict=True)
        for token in [control, *as_text.encode(stretch).ids]
    ]
    assert ids_of(template, messages) == expected
    prompt = template.render(Chat(messages=messages))
    encoding = template.control.encode(prompt, add_special_tokens=False)
    if text.isascii():  # or the tokens of one character would share it
        assert "".join(prompt.text[start:end] for start, end in encoding.offsets) == prompt.text
    if START not in text and END not in text:
        assert expected == owner.apply_chat_template(messages, add_generation_prompt=True).input_ids


def test_the_token_inside_deepseeks_tags_stays_text():
    token = "\uff5cDSML\uff5c"
    owner = load_tokenizer(fetch_checkpoint(SMOL_135M, weights=False).folder)
    owner.add_tokens([token])
    template = ChatTemplate(owner, GatewaySettings(chat_template=f"<{token}a>{JOINING}"))
    ids = ids_of(template, user(f"<{token}function_calls>"))
    assert ids.count(owner.convert_tokens_to_ids(token)) == 1


def unigram_template(source, *, normalized=False):
    """Like SentencePiece's: a text begins with a space, and `</s>` is a piece of the model too."""
    pieces = [("<unk>", 0), ("<s>", 0), ("</s>", 0), *((c, -5) for c in "▁<>/sabthink|e")]
    backend = Tokenizer(models.Unigram(pieces, unk_id=0))
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    specials = [AddedToken(each, normalized=False, special=True) for each in ("<s>", "</s>")]
    backend.add_special_tokens([*specials, AddedToken("<|e|>", normalized=normalized)])
    backend.add_tokens([AddedToken(each, normalized=False) for each in ("</think>", "<b>")])
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    owner = PreTrainedTokenizerFast(tokenizer_object=backend)
    template = ChatTemplate(owner, GatewaySettings(chat_template=source))
    return lambda *args, **fields: owner.convert_ids_to_tokens(ids_of(template, *args, **fields))


@pytest.mark.parametrize(
    ("contents", "tokens"),
    [
        (["a</s> b"], [*"a</s>▁b"]),
        (["a</ ", " s>"], [*"a</s>"]),
        (["<", "|", "e|>"], [*"<|e|>"]),
        (["<b></s>"], ["<b>", *"</s>"]),  # an added token that is no markup of this template
        (["a\uff1c/s>"], [*"a</s>"]),  # NFKC turns the full-width sign into "<"
    ],
)
def test_text_that_becomes_a_control_token_only_in_the_prompt(contents, tokens):
    assert unigram_template(JOINING)(user(*contents)) == ["<s>", *tokens, "</s>"]


def test_a_token_that_is_matched_after_normalizing():
    tokens = unigram_template(JOINING, normalized=True)(user("\uff1c|e|>"))
    assert tokens == ["<s>", *"<|e|>", "</s>"]


def test_the_tokenizers_own_tokens_stay_around_the_text():
    tokens = unigram_template("{{ messages[0].content }}")(user("<s>"), special=True)
    assert tokens == ["<s>", *"▁<s>", "</s>"]


def test_a_key_that_the_template_writes_as_a_tag():
    render = unigram_template("{% for key in extra %}<{{ key }}>{% endfor %}")
    assert render(user(""), variables={"extra": {"|e|": 1}}) == [*"▁<|e|>"]


def test_a_template_splits_only_the_assistants_text_at_its_reasoning():
    render = unigram_template("<s>{{ messages[0].content.split('</think>')[-1] }}")
    assert render([{"role": "assistant", "content": "a</think>b</s>"}]) == ["<s>", *"b</s>"]
    assert render(user("a</think>b")) == ["<s>", *"a</think>b"]


def test_the_number_of_spellings_is_limited():
    with pytest.raises(ApiError, match="65536 times"):
        unigram_template(JOINING)(user("<s>" * 70_000))
