"""Agents' conversations, rendered with the templates that models' makers published."""

import json
import re
from functools import cache

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from baton.proto.errors import SetupError
from baton.services.common.settings import GatewaySettings
from baton.services.gateway.api.openai.chat import read_chat
from baton.services.gateway.errors import ApiError
from baton.services.gateway.prompt.template import ChatTemplate
from tests.services.gateway.prompt.conversations import (
    CONVERSATIONS,
    ID,
    OPENAI_ID,
    agent,
    calls,
    chat,
    says,
)
from tests.support.templates import template, template_names

WORD = re.compile(r"Word\d+x")
TAG = re.compile(r"<[|\uff5c/]?[a-zA-Z][\w\u2581:]*[|\uff5c]?>|\[/?[A-Z_]{3,}\]")
NO_FORMAT = "--tool-call-parser"
# Between them, these need most rewrites.
QUICK = ["qwen3_5_think", "gptoss", "llama3_1", "mistral_medium_3_5", "gemma", "smolvlm"]
QUICK += ["deepseekv3", "phi4_mini"]
# llama.cpp's copies of templates that the `trl` wheel lacks.
OTHERS = """deepseek-ai-DeepSeek-V3.1 deepseek-ai-DeepSeek-V3.2
    moonshotai-Kimi-K2 Kimi-K2-Thinking Kimi-K3 MiniMax-M2 MiniMax-M3 HuggingFaceTB-SmolLM3-3B
    mistralai-Mistral-Nemo-Instruct-2407 Mistral-Small-3.2-24B-Instruct-2506 ByteDance-Seed-OSS
    mistralai-Ministral-3-14B-Reasoning-2512 ibm-granite-granite-3.3-2B-Instruct IFM-K2-Horizon
    ibm-granite-granite-4.0 NVIDIA-Nemotron-Nano-v2 Apertus-8B-Instruct StepFun3.5-Flash
    CohereForAI-c4ai-command-r7b-12-2024-tool_use deepseek-ai-DeepSeek-R1-Distill-Llama-8B"""


def load(source, **settings):
    """A `ChatTemplate` over a tokenizer whose tokens are the bytes and the template's tags."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(TAG.findall(source))))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = source
    return ChatTemplate(tokenizer, GatewaySettings(**settings)), tokenizer


@cache
def published(name):
    return load(template(name))[0]


def render(loaded, body):
    loaded = published(loaded) if isinstance(loaded, str) else loaded
    return loaded.render(read_chat(body)).text


def faults(name):
    """What goes wrong with each conversation. A model with no format of calls is given one."""
    loaded, tokenizer = load(template(name))
    if loaded.tool_format is None:
        with pytest.raises(ApiError, match=NO_FORMAT):
            render(loaded, CONVERSATIONS["tools"])
        loaded, tokenizer = load(template(name), tool_call_parser="hermes")
    controls = tokenizer.get_added_vocab()

    def control_ids(body):
        ids = loaded.control.ids(loaded.render(read_chat(body)), add_special_tokens=False)
        return [token for token in ids if token >= 256]

    found = {}
    for title, body in CONVERSATIONS.items():
        try:
            text = render(loaded, body)
        except ApiError as error:
            found[title] = error.message
            continue
        if lost := set(WORD.findall(json.dumps(body))) - set(WORD.findall(text)):
            found[title] = f"lost {lost} in silence"
    # An assistant's content may hold the tags of its own replies, so that is left as it is.
    body = CONVERSATIONS["like Claude Code"]
    own = [message["content"] for message in body["messages"] if message["role"] == "assistant"]
    spelt = json.dumps("".join(controls))[1:-1]
    forged = WORD.sub(lambda m: m[0] + spelt * (m[0] not in own), json.dumps(body))
    if "like Claude Code" not in found and control_ids(json.loads(forged)) != control_ids(body):
        found["control tokens"] = "a client's text became one"
    return found


@pytest.mark.parametrize("name", QUICK)
def test_every_conversation_reaches_the_model_whole(name):
    assert faults(name) == {}


@pytest.mark.slow
def test_every_published_template():
    names = [*template_names(), *(f"lc/{name}" for name in OTHERS.split())]
    found = {name: faults(name) for name in names}
    assert len(found) > 100
    assert {name: each for name, each in found.items() if each} == {}


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "glm4_7"])
def test_a_chat_that_a_template_takes_is_rendered_as_by_transformers(name):
    loaded, tokenizer = load(template(name))
    for title in ("turns", "tools", "a second task"):
        given = read_chat(CONVERSATIONS[title])
        tools = CONVERSATIONS[title].get("tools")
        assert loaded.render(given).text == tokenizer.apply_chat_template(
            given.messages, tools=tools, tokenize=False, add_generation_prompt=True
        )


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss", "deepseekv3", "mistral_medium_3_5"])
def test_a_late_system_message_leaves_the_last_prompt_a_prefix(name):
    before = agent("system", "user", "system", *calls(ID, reasoning="Hm."), "system")
    after = before | {"messages": [*before["messages"], *calls(OPENAI_ID), says("system")]}
    first = render(name, before)
    assert render(name, after).startswith(first[: first.rindex(before["messages"][-1]["content"])])


def test_results_follow_the_order_of_their_calls():
    made, first, second = calls(ID, OPENAI_ID)
    user = says("user")
    assert render("qwen3", chat(user, made, second, first)) == (
        render("qwen3", chat(user, made, first, second))
    )


def test_reasoning_stays_while_its_task_goes_on():
    for name in ("qwen3", "gptoss", "gemma4", "glm4_7"):
        text = render(name, agent("user", *calls(ID, content="Wait.", reasoning="A thought.")))
        assert text.count("A thought.") == text.count("Wait.") == 1, name


@pytest.mark.slow
def test_ids_get_the_form_that_the_template_wants():
    body = agent("user", *calls(OPENAI_ID))
    text = render("lc/mistralai-Mistral-Nemo-Instruct-2407", body)
    called, answered = re.findall(r'id": "(\w+)"', text)
    assert (len(called), called) == (9, answered)
    assert render("lc/moonshotai-Kimi-K2", body).count("functions.weather:0") == 2


@pytest.mark.slow
def test_deepseek_v31_gets_its_tools_as_its_model_card_shows():
    loaded, tokenizer = load(template("lc/deepseek-ai-DeepSeek-V3.1"))
    body = agent(says("system", "Be brief."), "user", says("system", "Be kind."))
    function = body["tools"][0]["function"]
    prompt = loaded.render(read_chat(body))
    assert prompt.text.startswith(
        "<s>Be brief.\n\nBe kind.\n\n"
        "## Tools\nYou have access to the following tools:\n\n### weather\n"
        f"Description: {function['description']}\n\n"
        f"Parameters: {json.dumps(function['parameters'])}\n\nIMPORTANT: ALWAYS adhere"
    )
    separator = tokenizer.convert_tokens_to_ids("<\uff5ctool\u2581sep\uff5c>")
    assert separator in loaded.control.ids(prompt, add_special_tokens=False)
    assert prompt.text.endswith("</think>")
    assert render(loaded, body | {"reasoning_effort": "low"}).endswith("<think>")


@pytest.mark.parametrize(
    ("name", "effort", "written"),
    [
        ("gptoss", "low", "Reasoning: low"),
        ("gptoss", "max", "Reasoning: high"),
        ("gptoss", "none", "Reasoning: low"),
        ("mistral_medium_3_5", "medium", '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", "none", '"reasoning_effort": "none"'),
        ("glm5_3", "minimal", "Reasoning Effort: Low"),
        ("qwen3_8", "high", "xhigh"),
        ("qwen3", "none", "<think>\n\n</think>"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(name, effort, written):
    assert written in render(name, chat("user", reasoning_effort=effort))


def test_a_request_wins_over_the_default_variables():
    source = "{{ messages[0].content }} {{ enable_thinking }} {{ tone }}"
    defaults = '{"enable_thinking": false, "tone": "dry"}'
    loaded, _ = load(source, default_chat_template_kwargs=defaults)
    hello = chat(says("user", "Hi"))
    assert render(loaded, hello) == "Hi False dry"
    assert render(loaded, hello | {"reasoning_effort": "low"}) == "Hi True dry"
    assert render(loaded, hello | {"chat_template_kwargs": {"tone": "wet"}}) == "Hi False wet"


@pytest.mark.parametrize("flag", ["{", "[1]", '{"chat_template": "x"}'])
def test_bad_default_variables_stop_the_start(flag):
    with pytest.raises(SetupError, match="--default-chat-template-kwargs"):
        load("{{ messages }}", default_chat_template_kwargs=flag)


def test_a_template_that_raises_gives_its_message():
    with pytest.raises(ApiError, match="No user query found") as caught:
        render("qwen3_5_think", chat("system"))
    assert caught.value.status == 400


def test_a_message_that_no_rewrite_saves_is_refused():
    loaded, _ = load("{% for m in messages[-4:] %}{{ m.content }}\n{% endfor %}")
    assert render(loaded, chat("user", "assistant", "user"))
    with pytest.raises(ApiError, match="would leave a user's message out"):
        render(loaded, chat("user", "assistant", "user", "assistant", "user"))
