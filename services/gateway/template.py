"""A chat becomes a prompt."""

import inspect
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from baton.proto.errors import SetupError
from baton.services.gateway.errors import bad_field
from baton.services.gateway.replies import CALL_SYNTAXES, THINK_END
from baton.services.gateway.request import Chat
from baton.services.settings import GatewaySettings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ChatTemplate:
    """It also tells how the model writes tool calls, and whether it reasons."""

    def __init__(self, owner: "PreTrainedTokenizerBase", settings: GatewaySettings) -> None:
        self._owner = owner
        if settings.chat_template is not None:
            owner.chat_template = read_template(settings.chat_template)
        named = owner.chat_template
        named = named if isinstance(named, dict) else {"default": named}
        self.source: str = named.get("default") or ""
        self._with_tools: str = named.get("tool_use") or self.source
        # As template variables, these would be taken for arguments: one replaces the template.
        self._reserved = {"messages", *inspect.signature(owner.apply_chat_template).parameters}

        self.call_syntax = CALL_SYNTAXES.get(settings.tool_call_parser)
        if settings.tool_call_parser == "auto":
            found = (each for each in CALL_SYNTAXES.values() if each.sign in self._with_tools)
            self.call_syntax = next(found, None)
        shows_reasoning = settings.reasoning_parser == "auto" and THINK_END in self.source
        self.reasons = shows_reasoning or settings.reasoning_parser == "think"
        try:  # which also compiles it ahead of the first request
            if self.source:
                owner.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(
                f"line {error.lineno} of the chat template: {error}; see --chat-template"
            ) from error
        except Exception:  # it may just want another chat than this one
            pass

    def render(self, chat: Chat) -> str:
        source = self._with_tools if chat.tools else self.source
        self._check(chat, source)
        messages = chat.messages
        if "developer" not in source:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        tools: list[Any] = [{"type": "function", "function": tool} for tool in chat.tools]
        try:
            text = self._owner.apply_chat_template(
                messages,
                tools=tools or None,
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **chat.variables,
            )
        except Exception as error:  # a template is a program, and raises what Python raises
            problem = f"the chat template refused them: {str(error)[:500]}"
            raise bad_field("messages", problem) from error
        return str(text)

    def _check(self, chat: Chat, source: str) -> None:
        if not source:
            raise bad_field(
                "messages",
                "this model has no chat template; "
                "use /v1/completions, or start the gateway with --chat-template",
            )
        if reserved := self._reserved & chat.variables.keys():
            raise bad_field("chat_template_kwargs", f"must not set `{min(reserved)}`")
        ignored = "the chat template would leave {} out; give one that does not as --chat-template"
        # A grammar can make any model call, but only the template can offer it a choice.
        offers = bool(chat.tools) and not chat.must_call
        if offers and "tools" not in source:
            raise bad_field("tools", ignored.format("them"))
        if "tool_calls" not in source and any("tool_calls" in m for m in chat.messages):
            raise bad_field("messages", ignored.format("their tool calls"))
        if offers and self.call_syntax is None:
            raise bad_field(
                "tools", "need Baton to be started with this model's --tool-call-parser"
            )


def read_template(flag: str) -> str:
    if "{" in flag and not os.path.isfile(flag):
        return flag
    try:
        return Path(flag).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"cannot read --chat-template {flag}: {error}") from error
