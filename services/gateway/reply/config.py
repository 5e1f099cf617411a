"""What the parser and the grammar expect in the replies to one prompt."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from baton.services.gateway.reply.formats import harmony
from baton.services.gateway.reply.formats.base import ReasoningFormat, ToolFormat
from baton.services.gateway.request import Json


@dataclass(frozen=True, kw_only=True)
class ParserConfig:
    """The formats and tools of one prompt's replies. By default, a reply is nothing but text."""

    reasoning_format: ReasoningFormat | None = None
    starts_in_reasoning: bool = False  # True if the prompt has opened the reasoning already
    starts_in_answer: bool = False  # True if the reply continues the text of an answer
    include_reasoning: bool = True
    tool_format: ToolFormat | None = None
    # The tools that may be called, each with the schema of its arguments.
    tools: Mapping[str, Json] = field(default_factory=dict)
    parallel_calls: bool = True
    enforced: bool = False  # True if a grammar keeps calls well-formed

    @property
    def has_channels(self) -> bool:
        return self.reasoning_format is harmony.REASONING or self.tool_format is harmony.TOOLS

    @property
    def markers(self) -> list[str]:
        """The strings that must reach the parser even if they are special tokens."""
        if self.has_channels:
            return list(harmony.MARKERS)
        formats = filter(None, [self.reasoning_format, self.tool_format])
        return [marker for each in formats for marker in each.markers]

    @property
    def content_markers(self) -> list[str]:
        """The markers that an assistant's `content` may keep. Harmony's could open a new turn."""
        return [] if self.has_channels else self.markers
