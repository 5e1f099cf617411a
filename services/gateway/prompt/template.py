"""Renders a chat to a prompt with the model's chat template."""

import inspect
import json
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import msgspec
from msgspec import structs

from baton.proto.errors import SetupError
from baton.services.common.settings import GatewaySettings
from baton.services.gateway.errors import bad_field
from baton.services.gateway.prompt.adaptation import Adaptation
from baton.services.gateway.prompt.control_tokens import MARK, ControlTokens, MarkedText, Marker
from baton.services.gateway.prompt.effort import EffortVariables
from baton.services.gateway.prompt.media.placement import expand_slots, render_slots
from baton.services.gateway.reply.config import ParserConfig
from baton.services.gateway.reply.formats import find_reasoning_format, find_tool_format, think
from baton.services.gateway.reply.formats.llama import PLAIN_JSON
from baton.services.gateway.request import Chat, Json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ChatTemplate:
    """Renders chats, and knows the formats in which the model calls tools and reasons."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", settings: GatewaySettings) -> None:
        self._tokenizer = tokenizer
        # Processors save their template in this file, which tokenizers do not read.
        saved = Path(tokenizer.name_or_path, "chat_template.json")
        if settings.chat_template is not None:
            tokenizer.chat_template = read_template(settings.chat_template)
        elif not tokenizer.chat_template and saved.is_file():
            tokenizer.chat_template = read_template(str(saved))
        named = tokenizer.chat_template
        named = named if isinstance(named, dict) else {"default": named}
        self.source: str = named.get("default") or ""
        self._with_tools: str = named.get("tool_use") or self.source
        # A client's template variable must not have one of these names: it would be taken for an
        # argument of `apply_chat_template`, one of which replaces the template.
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        self._defaults = _read_variables(settings.default_chat_template_kwargs, self._reserved)

        added = tokenizer.get_added_vocab()
        self.tool_format = find_tool_format(settings.tool_call_parser, self._with_tools, added)
        self.reasoning_format = find_reasoning_format(settings.reasoning_parser, self.source, added)
        # Markers that stay control tokens in an assistant's message: clients send replies back with
        # them inside, and templates split on some.
        self._reply_markers = ParserConfig(
            reasoning_format=self.reasoning_format or think.THINK, tool_format=self.tool_format
        ).content_markers
        self.control = ControlTokens(tokenizer.backend_tokenizer, self.source + self._with_tools)
        try:  # this also compiles the template ahead of the first request
            if self.source:
                tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(
                f"line {error.lineno} of the chat template: {error}; see --chat-template"
            ) from error
        except Exception:  # the template may only refuse this particular chat
            pass
        self._effort = EffortVariables(self.source, partial(self._apply, self.source))
        # A grammar can make a model without a format of its own call in plain JSON.
        written = self.tool_format or PLAIN_JSON
        self._adaptations = {
            tools: Adaptation(source, partial(self._apply, source), written, tools=tools)
            for tools, source in ((False, self.source), (True, self._with_tools))
            if source
        }

    def render(self, chat: Chat) -> MarkedText:
        """The prompt's text, for `control` to tokenize. Raises a 400 if part of `chat` is lost."""
        listed = [tool for tool in chat.tools if tool["name"] not in chat.deferred_tools]
        if (adaptation := self._adaptations.get(bool(listed))) is None:
            raise bad_field(
                "messages",
                "this model has no chat template; "
                "use /v1/completions, or start the gateway with --chat-template",
            )
        if reserved := self._reserved & chat.variables.keys():
            raise bad_field("chat_template_kwargs", f"must not set `{min(reserved)}`")
        if chat.tools and not chat.must_call and self.tool_format is None:
            raise bad_field(
                "tools", "need Baton to be started with this model's --tool-call-parser"
            )
        variables = self._effort.of(chat) | chat.variables
        try:
            chat = self._marked(structs.replace(chat, tools=listed, variables=variables))
            text = adaptation.render(chat)
            return expand_slots(text, chat.media) if chat.media else MarkedText.parse(text)
        except RecursionError:
            raise bad_field("messages", "they or `tools` are nested too deeply") from None

    def _marked(self, chat: Chat) -> Chat:
        marker = Marker(self.control)

        def marked(message: Json) -> Json:
            allowed = self._reply_markers if message["role"] == "assistant" else ()
            mark_content = marker.mark_between_slots if chat.media else marker.mark
            return {
                name: mark_content(value, allowed) if name == "content" else marker.mark(value)
                for name, value in message.items()
            } | {"role": message["role"]}

        return structs.replace(
            chat,
            messages=list(map(marked, chat.messages)),
            tools=marker.mark(chat.tools),
            variables=marker.mark(chat.variables),
        )

    def _apply(self, source: str, chat: Chat) -> str:
        if chat.media:
            return render_slots(chat, partial(self._run, source))
        return self._run(source, chat)

    def _run(self, source: str, chat: Chat) -> str:
        tools: list[Any] = [{"type": "function", "function": tool} for tool in chat.tools]
        try:
            text = self._tokenizer.apply_chat_template(
                chat.messages,
                tools=tools or None,
                chat_template=source,
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **self._defaults | chat.variables,
            )
        except Exception as error:  # a template is a program, and raises what Python raises
            problem = f"the chat template refused them: {str(error).replace(MARK, '')[:500]}"
            raise bad_field("messages", problem) from error
        return str(text)


def _read_variables(flag: str | None, reserved: set[str]) -> Json:
    try:
        variables = msgspec.json.decode(flag or "{}", type=Json)
    except msgspec.DecodeError as error:
        raise SetupError(f"--default-chat-template-kwargs takes a JSON object: {error}") from error
    if names := reserved & variables.keys():
        raise SetupError(f"--default-chat-template-kwargs must not set `{min(names)}`")
    return variables


def read_template(flag: str) -> str | dict[str, str]:
    """Reads --chat-template: Jinja text, a Jinja file, or a JSON file of one or more templates."""
    text = flag
    if "{" not in flag or os.path.isfile(flag):
        try:
            text = Path(flag).expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise SetupError(f"cannot read the chat template {flag}: {error}") from error
    try:
        document = json.loads(text)
    except ValueError as error:
        if flag.lower().endswith(".json"):
            raise SetupError(f"the chat template {flag} is not valid JSON: {error}") from error
        return text
    match document:
        case {"chat_template": str(source)}:
            return source
        case {"chat_template": [*named]} if named and all(map(_is_named_template, named)):
            return {each["name"]: each["template"] for each in named}
    raise SetupError(f'{flag[:200]} is JSON, but has no template under "chat_template"')


def _is_named_template(entry: object) -> bool:
    return isinstance(entry, dict) and all(
        isinstance(entry.get(key), str) for key in ("name", "template")
    )
