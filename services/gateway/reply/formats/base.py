"""The descriptions from which the reply parser and the grammars learn a model's markup."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """How a model writes tool calls, each of which is a JSON object with a name and arguments."""

    name: str  # as --tool-call-parser takes it
    template_hint: str  # a chat template that contains this text uses the format
    priority: int = 0  # if several formats' hints match a template, the highest wins
    start: str  # the marker that begins the calls
    end: str | None = None
    start_is_optional: bool = False  # True if a reply may begin with a call and no marker
    # What a grammar makes the model write after `start`. The parser also accepts variations.
    before_calls: str = ""
    between_calls: str
    after_calls: str = ""
    arguments_key: str = "arguments"


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """How a model sets the reasoning at the start of a reply apart from the rest."""

    name: str  # as --reasoning-parser takes it
    start: str
    end: str  # a chat template that contains this marker uses the format
