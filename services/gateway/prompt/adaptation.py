"""Learns which rewrites of a chat a template needs, by trying it on samples at start-up."""

from collections.abc import Callable, Collection
from functools import partial
from itertools import combinations
from typing import Any

from msgspec import structs

from baton.services.gateway.errors import ApiError, bad_field
from baton.services.gateway.prompt import history, omissions, tool_text
from baton.services.gateway.reply.formats.base import ToolFormat
from baton.services.gateway.request import Chat, Json

# Splitting parallel calls adds messages, and some templates take time quadratic in their number.
MAX_REWRITTEN_MESSAGES = 10_000

Rewrite = Callable[..., Any]

# Every rewrite, in the order in which they are applied.
_REWRITES: tuple[Rewrite, ...] = (
    history.developer_as_system,
    history.without_empty_content,
    history.one_opening_system,
    history.late_system_in_place,
    tool_text.defaults_as_text,
    tool_text.tools_in_system_field,
    tool_text.tools_as_text,
    tool_text.calls_as_text,
    history.results_as_user,
    history.system_in_user,
    history.system_in_user_unless_last,
    history.merged_neighbours,
    history.text_as_reasoning,
    history.text_before_calls,
    history.one_call_each,
    history.user_before_assistant,
    history.assistant_after_results,
    history.short_ids,
    history.named_ids,
    history.arguments_as_objects,
    history.arguments_as_text,
    history.with_empty_reasoning,
    history.null_beside_calls,
    history.content_as_parts,
)

_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
_TOOL = {"name": "look", "description": "Looks.", "parameters": _SCHEMA | {"required": ["city"]}}
_CHOICE = {"type": "object", "properties": {"days": {"type": "integer", "enum": [1], "default": 1}}}
_PYTHON_REPR = "{'city': 'Oslo'"  # what a template that expects arguments as text makes of them


def _calls(*ids: str, arguments: str | None = None, **fields: str) -> list[Json]:
    function = {"name": "look", "arguments": arguments or {"city": "Oslo"}}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    results = [{"role": "tool", "tool_call_id": each, "content": "Rain"} for each in ids]
    return [{"role": "assistant", "content": "", "tool_calls": calls} | fields, *results]


_SYSTEM, _DEVELOPER, _USER, _ANSWER = (
    {"role": role, "content": "Text"} for role in ("system", "developer", "user", "assistant")
)
_ID, _EMPTY = "a1b2c3d4e", {"content": ""}
_CALL, _RESULT = _calls(_ID)
_SHOW_TOOLS = (tool_text.tools_in_system_field, tool_text.tools_as_text)
_AS_TEXT = (tool_text.calls_as_text, history.results_as_user)

# Each sample, with the rewrites that may make a template keep it, the gentlest first. A sample
# differs in one way from those before it.
_SAMPLES: tuple[tuple[list[Json], tuple[Rewrite, ...]], ...] = (
    ([_USER], (history.content_as_parts, *_SHOW_TOOLS, history.system_in_user)),
    ([_USER, _ANSWER, _USER], (history.content_as_parts, history.with_empty_reasoning)),
    ([_SYSTEM, _USER], (history.content_as_parts, history.system_in_user, *_SHOW_TOOLS)),
    ([_DEVELOPER, _USER], (history.developer_as_system,)),
    ([_USER, _USER], (history.merged_neighbours,)),
    ([_USER, _ANSWER, _ANSWER, _USER], (history.merged_neighbours,)),
    ([_ANSWER, _USER], (history.user_before_assistant,)),
    ([_SYSTEM, _ANSWER, _USER], (history.user_before_assistant,)),
    ([_SYSTEM, _SYSTEM, _DEVELOPER, _USER], (history.one_opening_system,)),
    ([_SYSTEM, _USER, _SYSTEM], (history.one_opening_system,)),
    ([_USER, _CALL, _RESULT], (history.arguments_as_text, history.null_beside_calls)),
    ([_USER, _CALL, _RESULT], _AS_TEXT),
    ([_SYSTEM, _USER, _CALL, _RESULT], (history.system_in_user_unless_last,)),
    ([_USER, *_calls("toolu_01-Abc")], (history.short_ids,)),
    ([_USER, *_calls("1")], (history.short_ids,)),
    ([_USER, *_calls(_ID, arguments='{"town": "Os')], (history.arguments_as_objects,)),
    ([_USER, *_calls(_ID, _ID[::-1])], (history.one_call_each,)),
    (
        [_USER, *_calls(_ID, content="Text")],
        (history.text_before_calls, history.user_before_assistant),
    ),
    ([_USER, *_calls(_ID, content="Text", reasoning_content="Hm")], (history.text_as_reasoning,)),
    ([_USER, _CALL, _RESULT, _USER], (history.assistant_after_results,)),
    ([_SYSTEM, _USER, _ANSWER, _SYSTEM, _USER], (history.late_system_in_place,)),
    ([_USER, _ANSWER, _USER, _DEVELOPER], (history.late_system_in_place,)),
    ([_SYSTEM, _USER, _CALL, _RESULT, _SYSTEM], (history.late_system_in_place,)),
    (
        [_SYSTEM | _EMPTY, _USER | _EMPTY, _CALL, _RESULT | _EMPTY, _ANSWER | _EMPTY, _USER],
        (history.without_empty_content,),
    ),
)


class Adaptation:
    """Renders chats, all with tools or all without, through the rewrites that a template needs."""

    def __init__(
        self, source: str, apply: Callable[[Chat], str], tool_format: ToolFormat, *, tools: bool
    ) -> None:
        """`apply` runs the template `source`. Calls that it cannot write get `tool_format`."""
        self._apply = apply
        self._of_chats: dict[Rewrite, Callable[[Chat], Chat]] = {
            tool_text.defaults_as_text: tool_text.defaults_as_text,
            tool_text.tools_in_system_field: tool_text.tools_in_system_field,
            tool_text.tools_as_text: partial(tool_text.tools_as_text, tool_format=tool_format),
            tool_text.calls_as_text: partial(tool_text.calls_as_text, tool_format=tool_format),
        }
        self.rewrites: set[Rewrite] = set()
        # No sample shows these two needs: a template may write any role, or any id, as it is.
        if tool_format.name == "kimi_k2":
            self.rewrites.add(history.named_ids)
        if "developer" not in source:
            self.rewrites.add(history.developer_as_system)
        for messages, remedies in _SAMPLES:
            sample = Chat(messages=history.tidied(messages), tools=[_TOOL] if tools else [])
            usable = [each for each in remedies if tools or each not in _SHOW_TOOLS]
            self.rewrites |= self._fewest(sample, usable)
        if tools:
            sample = Chat(messages=[_USER], tools=[_TOOL | {"parameters": _CHOICE}])
            self.rewrites |= self._fewest(sample, [tool_text.defaults_as_text])

    def render(self, chat: Chat) -> str:
        """The prompt's text. Raises a 400 if the template refuses `chat` or drops a part of it."""
        if chat.messages[-1]["role"] == "document":  # a reranker's pair, which is no conversation
            return self._render(chat, rewrites=set())
        chat = structs.replace(chat, messages=history.tidied(chat.messages))
        render = partial(self._render, rewrites=self.rewrites)
        text, first = render(chat), chat.messages[0]
        if len(chat.messages) == 1 and not chat.tools and first["content"] in text:
            return text  # the commonest chat is not rendered twice
        if omitted := omissions.trace(chat, render).omitted:
            part = omissions.TOOLS if omissions.TOOLS in omitted else min(omitted)
            raise bad_field(
                "tools" if part == omissions.TOOLS else "messages",
                f"the chat template would leave {part} out; "
                "give one that does not as --chat-template",
            )
        return text

    def _fewest(self, sample: Chat, remedies: list[Rewrite]) -> set[Rewrite]:
        """The fewest of `remedies` with which the template keeps `sample`. Empty if none do."""
        for size in range(len(remedies) + 1):
            for chosen in map(set, combinations(remedies, size)):
                try:
                    render = partial(self._render, rewrites=self.rewrites | chosen)
                    text, omitted, in_order = omissions.trace(sample, render)
                except ApiError:
                    continue
                if in_order and not omitted and _PYTHON_REPR not in text:
                    return chosen
        return set()

    def _render(self, chat: Chat, rewrites: Collection[Rewrite]) -> str:
        for rewrite in filter(rewrites.__contains__, _REWRITES):
            if rewrite in self._of_chats:
                chat = self._of_chats[rewrite](chat)
            else:
                chat = structs.replace(chat, messages=rewrite(chat.messages))
        if len(chat.messages) > MAX_REWRITTEN_MESSAGES:
            problem = f"may be {MAX_REWRITTEN_MESSAGES} at most, with one for each call"
            raise bad_field("messages", problem)
        return self._apply(chat)
