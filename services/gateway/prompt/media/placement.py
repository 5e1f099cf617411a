"""Writes items into a prompt's text, and then finds their places among its tokens.

The text here still has the marks of `control_tokens`, so a placeholder that a client has spelt is
not found as one, and is later tokenized as text.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice

from msgspec import structs

from baton.proto.media import MediaItem, PromptMedia
from baton.services.gateway.errors import ApiError, bad_field
from baton.services.gateway.media_sources import SLOTS, LoadedItem
from baton.services.gateway.prompt.control_tokens import MARK, MarkedText
from baton.services.gateway.request import Chat, Json, MediaText

Render = Callable[[Chat], str]


def render_slots(chat: Chat, render: Render) -> str:
    """Renders a chat whose contents have slots, to a prompt with slots in place of placeholders.

    The template gets each item as a part of its message. Where it has no place for those, as many
    have none in a tool's result, it gets the item's marker as text.
    """
    split = [SLOTS.split(_text_of(message)) for message in chat.messages]
    items = [chat.media[slot] for pieces in split for slot in pieces[1::2]]
    for as_text in ((), ("tool",), None):
        messages = [
            _filled(message, pieces, chat.media, as_text is None or message["role"] in as_text)
            for message, pieces in zip(chat.messages, split, strict=True)
        ]
        try:
            text = _with_slots(render(structs.replace(chat, messages=messages)), items)
        except ApiError:
            if as_text is None:
                raise
        else:
            if text is not None:
                return text
    raise bad_field("messages", "the chat template has no place for their media")


def expand_slots(text: str, media: Mapping[str, LoadedItem]) -> MarkedText:
    """The prompt that `render_slots` made, with each item's text in its slot."""
    pieces = SLOTS.split(text)
    items = tuple(media[slot] for slot in pieces[1::2])
    pieces[1::2] = [item.text for item in items]
    return replace(MarkedText.parse("".join(pieces)), media=items)


def raw_with_media(prompt: MediaText) -> MarkedText:
    """A raw prompt's text. Its own control tokens stay such, except for placeholders."""
    texts = prompt.texts
    for spelt in {item.spelling.placeholder for item in prompt.media}:
        texts = [text.replace(spelt, spelt[0] + MARK + spelt[1:]) for text in texts]
    written = (i.spelling.marker.replace(i.spelling.placeholder, i.text) for i in prompt.media)
    text = texts[0] + "".join(map(str.__add__, written, texts[1:]))
    return replace(MarkedText.parse(text), media=tuple(prompt.media))


def place(field: str, loaded: Sequence[LoadedItem], tokens: list[int]) -> PromptMedia:
    """Gives each item its placeholders, in order. Raises a 400 unless they add up."""
    items = []
    for token_id in {each.spelling.row_token_id for each in loaded}:
        own = [each for each in loaded if each.spelling.row_token_id == token_id]
        positions = [position for position, token in enumerate(tokens) if token == token_id]
        if len(positions) != sum(each.num_rows for each in own):
            raise bad_field(field, "their media's tokens were truncated, or are spelt in the text")
        left = iter(positions)
        items += [_placed(each, list(islice(left, each.num_rows))) for each in own]
    items.sort(key=lambda item: item.start)
    return PromptMedia(tuple(items), {each.hash: each.inputs for each in loaded})


def _placed(item: LoadedItem, positions: list[int]) -> MediaItem:
    # Consecutive positions are equally far ahead of their rows.
    runs = [list(run) for _, run in groupby(enumerate(positions), lambda pair: pair[1] - pair[0])]
    return MediaItem(
        modality=item.modality,
        hash=item.hash,
        start=positions[0],
        num_rows=item.num_rows,
        runs=tuple((run[0][1], len(run)) for run in runs),
        grid=item.grid,
    )


def _text_of(message: Json) -> str:
    """A message's text. Its content is a string, None, or one text in a list."""
    content = message["content"] or ""
    return content if isinstance(content, str) else str(content[0]["text"])


def _filled(
    message: Json, pieces: list[str], media: Mapping[str, LoadedItem], as_text: bool
) -> Json:
    """`message` as a template takes it. `pieces` are its texts, with a slot between each two."""
    if len(pieces) == 1:
        return message
    if as_text:
        text = "".join(media[each].spelling.marker if each in media else each for each in pieces)
        is_plain = isinstance(message["content"], str)
        return message | {"content": text if is_plain else [{"type": "text", "text": text}]}
    parts = [
        _part(media[each].modality) if each in media else {"type": "text", "text": each}
        for each in filter(None, pieces)
    ]
    return message | {"content": parts}


def _part(modality: str) -> Json:
    # Qwen2-Audio's template knows sound by this key, and not by its type.
    return {"type": modality, "audio": ""} if modality == "audio" else {"type": modality}


def _with_slots(text: str, items: Sequence[LoadedItem]) -> str | None:
    """`text` with its placeholders replaced, or None unless it has one for each item."""
    left: dict[str, list[str]] = {}
    for item in reversed(items):
        left.setdefault(item.spelling.placeholder, []).append(item.slot)
    if any(text.count(placeholder) != len(slots) for placeholder, slots in left.items()):
        return None
    pattern = "|".join(map(re.escape, left))
    return re.sub(pattern, lambda found: left[found[0]].pop(), text) if left else text
