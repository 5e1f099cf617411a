"""Rewrites of a chat's messages, each for templates that refuse or drop one form of history.

A rewrite leaves any other chat as it is, and loses no text. What it does to a message does not
depend on later turns, unless the template's does, so one turn's prompt still begins the next.
"""

import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import count, groupby, pairwise

from baton.services.gateway.prompt.control_tokens import MARK
from baton.services.gateway.request import Json

Messages = list[Json]

# What is said where a template insists on a turn, or on content, that the chat lacks.
USER_FILLER, ASSISTANT_FILLER, EMPTY_FILLER = "Go on.", "OK.", "(empty)"

_SYSTEM_ROLES = ("system", "developer")
_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # each is some template's


def tidied(messages: Messages) -> Messages:
    """What every template gets: results in the order of their calls, with their names and ids.

    Many templates write no ids, which leaves a model only the order to go by.
    """
    tidy: Messages = []
    numbers = count()
    for message, results in _with_results(messages):
        if reasoning := message.get("reasoning_content"):
            message = message | dict.fromkeys(_REASONING_KEYS, reasoning)
        if given := message.get("tool_calls"):
            calls = [call | {"id": call["id"] or f"call{next(numbers):05}"} for call in given]
            message, results = message | {"tool_calls": calls}, _matched(calls, results)
        tidy += [message, *results]
    return tidy


def _matched(calls: list[Json], results: Messages) -> Messages:
    """`results` in the order of `calls`. One without an id answers the first call that is left."""
    by_id: dict[str, deque[Json]] = defaultdict(deque)
    for result in results:
        by_id[result.get("tool_call_id") or ""].append(result)
    matched = [
        {"name": call["function"]["name"]} | waiting.popleft() | {"tool_call_id": call["id"]}
        for call in calls
        if (waiting := by_id[call["id"]] or by_id[""])
    ]
    return matched + [result for waiting in by_id.values() for result in waiting]


def _with_results(messages: Messages) -> Iterator[tuple[Json, Messages]]:
    """Each message, with the tool results that follow it."""
    later = (i for i, message in enumerate(messages) if i and message["role"] != "tool")
    for start, end in pairwise([0, *later, len(messages)]):
        yield messages[start], messages[start + 1 : end]


def developer_as_system(messages: Messages) -> Messages:
    return [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]


def without_empty_content(messages: Messages) -> Messages:
    """Drops empty system and assistant messages, and fills empty results and user messages."""
    kept = []
    for message in messages:
        if message["content"].strip() or "tool_calls" in message:
            kept.append(message)
        elif message["role"] in ("user", "tool"):
            kept.append(message | {"content": EMPTY_FILLER})
        elif message is messages[-1] and (message["role"] == "assistant" or not kept):
            kept.append(message)  # it is the one to continue, or the only one
    return kept


def one_opening_system(messages: Messages) -> Messages:
    """Joins the system messages that come before the assistant's first, and puts them first."""
    end = first_reply(messages)
    system = [message for message in messages[:end] if message["role"] in _SYSTEM_ROLES]
    others = [message for message in messages[:end] if message["role"] not in _SYSTEM_ROLES]
    return [_merged(system), *others, *messages[end:]] if system else messages


def late_system_in_place(messages: Messages) -> Messages:
    """Adds each later system message to the result or user's message before it.

    At the start it would change the whole prompt. As a user's turn it would make templates drop
    the reasoning of the calls so far, so it is one only directly after the assistant's.
    """
    start = first_reply(messages)
    groups = [[message] for message in messages[:start]]
    for message in messages[start:]:
        if message["role"] not in _SYSTEM_ROLES:
            groups.append([message])
        elif groups[-1][0]["role"] == "assistant":
            groups.append([message | {"role": "user"}])
        else:
            groups[-1].append(message)
    return list(map(_merged, groups))


def first_reply(messages: Messages) -> int:
    """The index of the assistant's first message, or the number of messages."""
    return next((i for i, m in enumerate(messages) if m["role"] == "assistant"), len(messages))


def system_in_user(messages: Messages) -> Messages:
    """Puts the opening system message at the start of the first user's message."""
    first, *rest = messages
    if first["role"] not in _SYSTEM_ROLES:
        return messages
    taken = int(bool(rest) and rest[0]["role"] == "user")
    return [_merged([first | {"role": "user"}, *rest[:taken]]), *rest[taken:]]


def system_in_user_unless_last(messages: Messages) -> Messages:
    """Applies `system_in_user` unless a user's message ends the chat.

    Some templates write the system message only if one does.
    """
    return messages if messages[-1]["role"] == "user" else system_in_user(messages)


def results_as_user(messages: Messages) -> Messages:
    def as_user(result: Json) -> Json:
        label = f"Result of the tool {result['name']}" if "name" in result else "Result of a tool"
        return {"role": "user", "content": f"{label}:\n{result['content']}"}

    return [as_user(message) if message["role"] == "tool" else message for message in messages]


def merged_neighbours(messages: Messages) -> Messages:
    """Joins consecutive messages of the user, and those of the assistant."""
    merged: Messages = []
    for role, members in groupby(messages, lambda message: message["role"]):
        group = list(members)
        merged += [_merged(group)] if role in ("user", "assistant") else group
    return merged


def _merged(group: Messages) -> Json:
    """One message with the role of the first of `group`, and the text and calls of all."""
    if len(group) == 1:
        return group[0]
    merged = dict(group[0])
    for key in ("content", *_REASONING_KEYS):
        if texts := [message[key] for message in group if message.get(key)]:
            merged[key] = "\n\n".join(texts)
    if calls := [call for message in group for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged


def text_as_reasoning(messages: Messages) -> Messages:
    """Moves the text beside a call into its reasoning, for templates with a place for only one."""

    def moved(message: Json) -> Json:
        if not all(map(message.get, ("tool_calls", "content", "reasoning_content"))):
            return message
        reasoning = f"{message['reasoning_content']}\n\n{message['content']}"
        return message | {"content": ""} | dict.fromkeys(_REASONING_KEYS, reasoning)

    return list(map(moved, messages))


def text_before_calls(messages: Messages) -> Messages:
    """Gives the text beside calls a message of its own."""
    split = []
    for message in messages:
        if message["content"].strip() and "tool_calls" in message:
            split.append({key: value for key, value in message.items() if key != "tool_calls"})
            message = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
        split.append(message)
    return split


def one_call_each(messages: Messages) -> Messages:
    """Turns parallel calls into a sequence, in which each is followed by its result."""
    split = []
    for message, results in _with_results(messages):
        waiting = deque(results)
        for call in message.get("tool_calls") or [None]:
            split.append(message | {"tool_calls": [call]} if call else message)
            if call and waiting and waiting[0].get("tool_call_id") == call["id"]:
                split.append(waiting.popleft())
            message = {"role": "assistant", "content": ""}
        split += waiting
    return split


def user_before_assistant(messages: Messages) -> Messages:
    """Adds a user's turn where the assistant speaks first, or twice."""
    filled, before = [], "system"
    for message in messages:
        if message["role"] == "assistant" and before not in ("user", "tool"):
            filled.append({"role": "user", "content": USER_FILLER})
        filled.append(message)
        before = before if message["role"] in _SYSTEM_ROLES else message["role"]
    return filled


def assistant_after_results(messages: Messages) -> Messages:
    """Adds an assistant's turn where the user speaks directly after a tool."""
    filled = messages[:1]
    for before, message in pairwise(messages):
        if (before["role"], message["role"]) == ("tool", "user"):
            filled.append({"role": "assistant", "content": ASSISTANT_FILLER})
        filled.append(message)
    return filled


def short_ids(messages: Messages) -> Messages:
    """Gives calls ids in Mistral's form, which is nine letters and digits."""

    def short(given: str, _: str) -> str:
        digest = hashlib.sha256(given.replace(MARK, "").encode()).hexdigest()
        return given if _SHORT_ID.fullmatch(given) else digest[:9]

    return _with_ids(messages, short)


def named_ids(messages: Messages) -> Messages:
    """Gives calls ids in Kimi's form, which holds the name: its templates write it nowhere else."""
    numbers = count()
    return _with_ids(messages, lambda _, name: f"functions.{name}:{next(numbers)}")


def _with_ids(messages: Messages, new_id: Callable[[str, str], str]) -> Messages:
    """Gives each call, and its result, `new_id` of its id and name."""
    renamed = []
    ids: dict[str, str] = {}
    for message in messages:
        if "tool_calls" in message:
            given = message["tool_calls"]
            calls = [call | {"id": new_id(call["id"], call["function"]["name"])} for call in given]
            ids |= {old["id"]: new["id"] for old, new in zip(given, calls, strict=True)}
            message = message | {"tool_calls": calls}
        elif message.get("tool_call_id") in ids:
            message = message | {"tool_call_id": ids[message["tool_call_id"]]}
        renamed.append(message)
    return renamed


def arguments_as_objects(messages: Messages) -> Messages:
    """Wraps arguments that are not a JSON object, such as those of a call that was cut short."""
    return _with_arguments(messages, lambda a: {"arguments": a} if isinstance(a, str) else a)


def arguments_as_text(messages: Messages) -> Messages:
    return _with_arguments(
        messages, lambda a: a if isinstance(a, str) else json.dumps(a, ensure_ascii=False)
    )


def _with_arguments(messages: Messages, convert: Callable[[str | Json], str | Json]) -> Messages:
    def converted(call: Json) -> Json:
        function = call["function"]
        return call | {"function": function | {"arguments": convert(function["arguments"])}}

    return [
        m | {"tool_calls": list(map(converted, m["tool_calls"]))} if "tool_calls" in m else m
        for m in messages
    ]


def with_empty_reasoning(messages: Messages) -> Messages:
    return [{"reasoning_content": ""} | m if m["role"] == "assistant" else m for m in messages]


def null_beside_calls(messages: Messages) -> Messages:
    return [
        m | {"content": None} if "tool_calls" in m and not m["content"].strip() else m
        for m in messages
    ]


def content_as_parts(messages: Messages) -> Messages:
    return [m | {"content": [{"type": "text", "text": m["content"] or ""}]} for m in messages]
