"""Streams with event ids: through the official clients, and with what trainers do to a fleet."""

import json

import anthropic
import pytest

from tests.models.support import config_of, save_random
from tests.services.gateway.api.test_resumption import CLAUDE_TOOL, send, stream, tokens_of
from tests.services.gateway.support import AGENT_TURN, COMPLETIONS, HELLO, WEATHER
from tests.services.worker.weights.support import PROMPT, asking, expected, update
from tests.support.checkpoints import save_tiny_llama
from tests.support.cluster import Cluster


def after(event_id):
    return {"extra_headers": {"Last-Event-ID": event_id}}


def test_the_official_clients_read_streams_with_ids(agent):
    agent.say(AGENT_TURN)
    claude = anthropic.Anthropic(base_url=agent.url, api_key=agent.openai.api_key, max_retries=0)
    chat = {"messages": HELLO, "tools": [{"type": "function", "function": WEATHER}]}
    turn = {"input": "Hello", "tools": [{"type": "function", **WEATHER}]}
    message = {"messages": HELLO, "tools": [CLAUDE_TOOL], "max_tokens": 900}

    with agent.openai.chat.completions.stream(model="", **chat, **after("0")) as events:
        call = events.get_final_completion().choices[0].message.tool_calls[0].function
    with agent.openai.responses.stream(model="", **turn, **after("0")) as events:
        assert call.arguments in [
            getattr(each, "arguments", None) for each in events.get_final_response().output
        ]
    with claude.messages.stream(model="", **message, **after("0")) as events:
        assert json.loads(call.arguments) in [
            getattr(each, "input", None) for each in events.get_final_message().content
        ]

    # Their parsers drop the ids, so the first part is read as lines.
    for api, body in [
        # Without log-probabilities, the last chunk has whatever tokens happened to come together.
        (agent.openai.chat.completions, chat | {"logprobs": True}),
        (agent.openai.responses, turn),
        (claude.messages, message),
    ]:
        body = body | {"model": "", "stream": True}
        with api.with_streaming_response.create(**body, **after("0")) as response:
            lines = list(response.iter_lines())
        ids = [line[4:] for line in lines if line.startswith("id: ")]
        data = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        rest = [each.to_dict() for each in api.create(**body, **after(ids[len(data) - 2]))]
        assert rest == data[-1:]


@pytest.mark.slow
def test_a_stream_goes_on_only_with_the_weights_that_began_it(tiny_model, tmp_path):
    new, body = save_tiny_llama(tmp_path, seed=1), asking(24, logprobs=0)
    with Cluster(tiny_model) as cluster:
        for _ in range(2):
            cluster.add_worker("both", "--num-blocks", 64)
        cluster.wait_ready()
        first = stream(cluster, COMPLETIONS, body)[:9]
        update(cluster, new)
        refused = send(cluster, COMPLETIONS, body, first[-1][0])
        assert (refused.status_code, "weights that began" in refused.text) == (503, True)

        cluster.add_worker("both", "--num-blocks", 64)  # it must take the update before it serves
        cluster.wait_ready()
        assert send(cluster, COMPLETIONS, body, first[-1][0]).status_code == 503

        update(cluster, tiny_model)
        rest = stream(cluster, COMPLETIONS, body, first[-1][0])
    assert tokens_of(first + rest) == expected(tiny_model, 24)


@pytest.mark.slow
def test_workers_that_keep_routed_experts_resume_too(tmp_path):
    model = save_random(tmp_path, config_of("glm4_moe", num_hidden_layers=3))
    body = asking(12, logprobs=0)
    with Cluster(model) as cluster:
        cluster.add_worker("both", "--enable-return-routed-experts", "--dtype", "float32")
        cluster.wait_ready()
        first = stream(cluster, COMPLETIONS, body)[:5]
        joined = first + stream(cluster, COMPLETIONS, body, first[-1][0])
        assert tokens_of(joined) == expected(model, 12)
        assert send(cluster, COMPLETIONS, body | {"return_routed_experts": True}).status_code == 400

        # An answer that is no stream has no ids, whatever the header says.
        params = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
        whole = cluster.http.post(
            "/inference/v1/generate",
            json={"token_ids": PROMPT, "sampling_params": params},
            headers={"Last-Event-ID": "0"},
        )
        (choice,) = whole.json()["choices"]
    assert choice["token_ids"] == expected(model, 12)
    assert choice["routed_experts"]
