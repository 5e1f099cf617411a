"""`tool_choice` of the type `allowed_tools`."""

import pytest

from tests.services.gateway.prompt.test_grammars import NOW, OSLO, PROMPTS, check
from tests.services.gateway.support import CHAT, post, refusal

RESPONSES = "/v1/responses"


def fields(path, mode, *names):
    def tool(name):
        return {"type": "function"} | (
            {"function": {"name": name}} if path == CHAT else {"name": name}
        )

    allowed = {"mode": mode, "tools": list(map(tool, names))}
    choice = {"type": "allowed_tools"} | ({"allowed_tools": allowed} if path == CHAT else allowed)
    return {"tools": [tool("weather"), tool("time")], "tool_choice": choice}


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_only_allowed_tools_can_be_called_and_the_prompt_stays(agent, path):
    other, twice = OSLO.replace('{"city": "Oslo"}', "{}"), f"{NOW}\n{NOW}"
    post(agent, path, **PROMPTS[path] | fields(path, "auto") | {"tool_choice": "auto"})
    check(agent, path, fields(path, "auto", "time"), ["No", NOW], [other])
    check(agent, path, fields(path, "required", "time"), [NOW, twice], ["No", other])
    check(agent, path, fields(path, "auto", "time", "weather"), ["No", NOW, other], [])
    check(agent, path, fields(path, "auto"), ["No"], [NOW])
    assert len({tuple(request.prompt) for request in agent.worker.requests}) == 1


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_a_choice_that_cannot_be_met_is_refused(agent, path):
    bare = fields(path, "auto") | {"tool_choice": {"type": "allowed_tools"}}
    for each in (fields(path, "auto", "unknown"), fields(path, "required"), bare):
        assert refusal(agent, path, **PROMPTS[path] | each)["param"].startswith("tool_choice")
