"""/v1/messages through the anthropic client."""

import base64
import io

import anthropic
import pypdf
import pytest

from tests.services.gateway.support import AGENT_TURN, API_KEY, CITY, HELLO, prompt_after_turn

TOOLS = [{"name": "weather", "description": "Today's", "input_schema": CITY}]


@pytest.fixture(scope="module")
def _client(_agent):
    """One for all tests, since each new client loads the host's certificates."""
    with anthropic.Anthropic(base_url=_agent.url, api_key=API_KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def client(agent, _client):
    return _client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def message(messages=HELLO, **fields):
        fields = {"model": "agent", "max_tokens": 500, "messages": messages} | fields
        if request.param == "whole":
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return message


def test_a_turn_of_an_agent(agent, client, ask):
    agent.say(AGENT_TURN)
    shared = {"system": [{"type": "text", "text": "Be brief"}], "tools": TOOLS}
    message = ask(**shared)
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text) == ("Two cities.", "I will look.")
    assert [call.input for call in calls] == [{"city": "Köln"}, {"city": "Oslo"}]
    assert (calls[0].name, message.stop_reason) == ("weather", "tool_use")
    assert message.usage.output_tokens == len(agent.worker.script)
    counted = client.messages.count_tokens(model="agent", messages=HELLO, **shared).input_tokens
    assert counted == message.usage.input_tokens == len(agent.worker.requests[-1].prompt)

    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "Rain"} for c in calls]
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results},
    ]
    ask(HELLO + turns, **shared)
    assert agent.last_prompt == prompt_after_turn(calls[0].id, calls[1].id)


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "a, b. c", "end_turn", None),
        ({"max_tokens": 2}, "a,", "max_tokens", None),
        ({"stop_sequences": ["!", ". "]}, "a, b", "stop_sequence", ". "),
    ],
)
def test_stop_reasons(agent, ask, fields, text, reason, sequence):
    agent.say("a, b. c")
    message = ask(**fields)
    assert [block.text for block in message.content] == [text]
    assert (message.stop_reason, message.stop_sequence) == (reason, sequence)


def test_options_reach_the_template_and_the_worker(agent, ask):
    ask([*HELLO, {"role": "assistant", "content": "Once"}], extra_body={"top_k": 3})
    assert agent.last_prompt.endswith("[assistant] Once")
    assert agent.worker.requests[-1].params.top_k == 3
    ask(thinking={"type": "disabled"})
    assert agent.last_prompt.endswith("<think></think>")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": 0}, "max_tokens"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": 7}}}}, "format"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "'image'"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
    ],
)
def test_refusals(ask, fields, named):
    with pytest.raises(anthropic.BadRequestError, match=named) as caught:
        ask(**fields)
    assert caught.value.body["type"] == "error"
    assert caught.value.body["error"]["type"] == "invalid_request_error"


def test_a_wrong_key(client):
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="x").messages.count_tokens(model="agent", messages=HELLO)


def test_a_failure_in_mid_stream(agent, client):
    agent.say("a", end=False)
    stream = client.messages.create(model="agent", max_tokens=9, messages=HELLO, stream=True)
    agent.worker.refusal = "lost"
    with pytest.raises(anthropic.APIStatusError, match="workers failed"):
        list(stream)


def text_block(text):
    return {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}


def test_claude_codes_billing_header_does_not_reach_the_prompt(agent, ask):
    ask(system=[text_block("x-anthropic-billing-header: cch=1f0a;"), text_block("Be brief")])
    assert agent.last_prompt == "[system] Be brief\n[user] Hello\n[assistant] "


def test_max_tokens_is_cut_to_the_context(agent, ask):
    agent.say("x" * 50)
    long = {"messages": [{"role": "user", "content": "y" * 4050}], "timeout": 30}
    message = ask(max_tokens=32000, **long)
    assert message.usage.input_tokens + message.usage.output_tokens == 4096
    assert message.stop_reason == "model_context_window_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=r"too long: 4\d+ tokens > 4095 maximum"):
        ask(system="z" * 50, **long)


def test_a_thinking_budget_reaches_the_worker(agent, ask):
    ask(thinking={"type": "enabled", "budget_tokens": 7})
    assert agent.worker.requests[-1].params.thinking_budget


def test_documents_and_other_blocks(agent, ask):
    pdf = {"type": "document", "source": {"type": "base64", "data": "JVBERg=="}}
    note = {"type": "document", "title": "Note", "source": {"type": "text", "data": "Plain"}}
    parts = {"type": "document", "source": {"type": "content", "content": [text_block("Part")]}}
    found = {"type": "search_result", "title": "T", "source": "S", "content": [text_block("Hit")]}
    image = {"type": "image", "source": {"type": "base64", "data": "AA=="}}
    call = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [found, image]}
    ask(
        [
            {"role": "user", "content": [note, parts]},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "AA"}, call]},
            {"role": "user", "content": [result, pdf]},
        ]
    )
    assert agent.last_prompt.startswith("[user] Note\nPlain\nPart\n[assistant] \n<tool_call>")
    assert "[tool1] T\nS\nHit\n[The tool's image is left out" in agent.last_prompt
    assert "[user] [The tool's document is left out" in agent.last_prompt
    with pytest.raises(anthropic.BadRequestError, match="PDF: it is damaged"):
        ask([{"role": "user", "content": [pdf]}])


def pdf_block(*pages, password=None):
    from matplotlib import rc_context
    from matplotlib.backends.backend_pdf import PdfPages
    from matplotlib.figure import Figure

    with rc_context({"pdf.fonttype": 42}), PdfPages(file := io.BytesIO()) as document:
        for text in pages:
            (figure := Figure()).text(0.1, 0.5, text)
            document.savefig(figure)
    if password:
        (writer := pypdf.PdfWriter(clone_from=file)).encrypt(password)
        writer.write(file := io.BytesIO())
    data = base64.b64encode(file.getvalue()).decode()
    source = {"type": "base64", "media_type": "application/pdf", "data": data}
    return {"type": "document", "source": source}


@pytest.mark.slow
def test_a_pdf_reaches_the_model_as_its_text(agent, client):
    pdf = pdf_block("Rain in Köln", "", "Sun")
    call = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    results = [{"type": "tool_result", "tool_use_id": "1", "content": [pdf, pdf_block("")]}]
    messages = [
        {"role": "user", "content": [pdf | {"title": "Report"}]},
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": results},
    ]
    usage = client.messages.create(model="agent", max_tokens=5, messages=messages).usage
    text = "[Page 1]\nRain in Köln\n\n[Page 3]\nSun\n"
    assert agent.last_prompt.startswith(f"[user] Report\n{text}")
    assert f"[tool1] {text}[The tool's document is left out" in agent.last_prompt
    counted = client.messages.count_tokens(model="agent", messages=messages)
    assert counted.input_tokens == usage.input_tokens

    for content, cause in [
        ([pdf_block("")], "has no text"),
        ([pdf_block("Secret", password="a")], "needs a password"),
        ([{"type": "document", "source": {"type": "url", "url": agent.url}}], "in base64"),
        ([pdf] * 101, "100 PDFs at most"),
    ]:
        with pytest.raises(anthropic.BadRequestError, match=cause):
            client.messages.count_tokens(
                model="agent", messages=[{"role": "user", "content": content}]
            )


REFERENCE = {"type": "tool_reference", "tool_name": "weather"}
ADDITION = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "weather"}}


@pytest.mark.parametrize(
    "loading",
    [
        {"role": "user", "content": [{"type": "tool_result", "content": [REFERENCE]}]},
        {"role": "system", "content": [ADDITION]},
    ],
)
def test_a_deferred_tool_is_described_where_it_is_loaded(agent, ask, loading):
    tools = [{"name": "search", "input_schema": {}}, TOOLS[0] | {"defer_loading": True}]
    agent.say(AGENT_TURN)
    assert ask(tools=tools).stop_reason == "end_turn"
    first = agent.last_prompt
    assert "weather" not in first
    turns = [*HELLO, {"role": "assistant", "content": "Wait."}, loading]
    assert ask(turns, tools=tools).stop_reason == "tool_use"
    assert agent.last_prompt.startswith(first)
    assert agent.last_prompt.count("Today's") == 1
