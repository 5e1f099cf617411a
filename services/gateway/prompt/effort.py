"""Turns a request's reasoning effort into the variables and the level that a template knows."""

import re
from collections.abc import Callable

from baton.services.gateway.errors import ApiError
from baton.services.gateway.request import Chat, Json

_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_LEVELS = ["low", "medium", "high"]
_NONE, _NO_LEVEL = "none", "no-such-level"


class EffortVariables:
    """Maps a reasoning effort to the variables and the level that one chat template knows.

    Clients ask for levels whatever the model is, and templates refuse those that they lack.
    """

    def __init__(self, source: str, render: Callable[[Chat], str]) -> None:
        def rendered(level: str) -> str:
            variables = {self._level_name: level, self._switch_name: True}
            try:
                return render(
                    Chat(messages=[{"role": "user", "content": "Hi"}], variables=variables)
                )
            except ApiError:
                return ""

        self._level_name = _first_in(source, "reasoning_effort", "reasoning_strength")
        self._switch_name = _first_in(source, "enable_thinking", "thinking")
        named = [each for each in (_NONE, *_LEVELS) if re.search(f"['\"]{each}['\"]", source)]
        if self._level_name not in source:
            self._levels = []
        elif _NO_LEVEL in rendered(_NO_LEVEL):  # it writes any word into the prompt
            self._levels = [level for level in _LEVELS if level in (*_USUAL_LEVELS, *named)]
        else:
            self._levels = list(filter(rendered, named))

    def of(self, chat: Chat) -> Json:
        variables: Json = {}
        effort, thinking = chat.reasoning_effort, chat.thinking
        if effort is not None:
            variables[self._level_name] = self._nearest(effort)
        if thinking is False and _NONE in self._levels:  # for some, that is the only switch
            variables[self._level_name] = _NONE
        if thinking is not None or effort is not None:
            variables[self._switch_name] = effort != _NONE if thinking is None else thinking
        return variables

    def _nearest(self, effort: str) -> str:
        """The template's level that is nearest to `effort`, or the higher of two."""
        levels = [level for level in reversed(self._levels) if level != _NONE]
        if effort in self._levels or effort not in (_NONE, *_LEVELS) or not levels:
            return effort
        asked = -1 if effort == _NONE else _LEVELS.index(effort)
        return min(levels, key=lambda level: abs(_LEVELS.index(level) - asked))


def _first_in(source: str, usual: str, other: str) -> str:
    """The name of a variable: `other` if the template has only that."""
    return other if other in source and usual not in source else usual
