"""Calls that stream without a grammar, in each protocol."""

import pytest

from baton.services.gateway.reply.calls.reader import HELD_CHARACTERS
from tests.services.gateway.api.test_every_route import HEAD, MESSAGES, RESPONSES, ask
from tests.services.gateway.support import CHAT

LONG = '{"a": "' + "x" * (HELD_CHARACTERS + 200)
LIMITS = {CHAT: "max_tokens", RESPONSES: "max_output_tokens", MESSAGES: "max_tokens"}


@pytest.fixture(params=LIMITS)
def answer(request, agent):
    def answer(text):
        agent.say(text)
        agent.worker.burst, agent.worker.step_seconds = 50, 0.002
        return ask(agent, request.param, **{LIMITS[request.param]: 2000})

    return answer


def test_a_long_call_is_the_same_streamed_and_whole(answer):
    text, calls, texts, pieces = answer(HEAD + LONG + '"}}</tool_call>')
    assert calls == ["".join(pieces)] == [LONG + '"}']
    assert text == "".join(texts) == ""


def test_a_long_call_that_breaks_comes_back_as_text(answer):
    reply = HEAD + LONG + '" a stray quote, and the rest of the file"}}</tool_call>'
    text, calls, texts, pieces = answer(reply)
    assert (text, calls) == ("".join(texts), []) == (reply, [])
    assert LONG.startswith("".join(pieces))
