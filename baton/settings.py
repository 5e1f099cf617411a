"""Settings of the commands that serve nothing. Each field is a flag, annotated with its help."""

from dataclasses import dataclass
from typing import Annotated

from baton.proto.errors import SetupError
from baton.proto.sampling import LogprobsMode
from baton.services.common.settings import MediaSettings


@dataclass(frozen=True, kw_only=True)
class ClientSettings:
    model: Annotated[str | None, "The model to ask for. Default: the first that URL lists."] = None
    api_key: Annotated[str | None, "The bearer token to send."] = None
    timeout: Annotated[float, "Seconds after which a request has failed."] = 600.0

    def __post_init__(self) -> None:
        if not 0 < self.timeout < float("inf"):
            raise SetupError(f"--timeout must be above 0, not {self.timeout:g}")


@dataclass(frozen=True, kw_only=True)
class ChatSettings:
    system_prompt: Annotated[str | None, "A system message to begin with."] = None
    temperature: Annotated[float | None, "Default: the server's."] = None
    max_tokens: Annotated[int | None, "Most tokens of an answer. Default: the server's."] = None


@dataclass(frozen=True, kw_only=True)
class StatusSettings:
    admin_key: Annotated[str | None, "The gateway's --admin-key."] = None


@dataclass(frozen=True, kw_only=True)
class OfflineSettings(MediaSettings):
    revision: Annotated[str | None, "Branch, tag or commit of MODEL on the hub."] = None
    hf_overrides: Annotated[str | None, "A JSON object of changes to MODEL's config.json."] = None
    tokenizer: Annotated[str | None, "Hub id or folder of a tokenizer. Default: MODEL's."] = None
    served_model_name: Annotated[str | None, "Other names that requests may give MODEL."] = None
    lora_modules: Annotated[
        str | None, "LoRA adapters that requests may name, as NAME=SOURCE[@REVISION] with commas."
    ] = None
    chat_template: Annotated[str | None, "A Jinja file, its text, or a chat_template.json."] = None
    logprobs_mode: Annotated[
        LogprobsMode,
        "What `logprobs` holds. processed is after penalties, temperature and filters.",
    ] = "raw_logprobs"
    tool_call_parser: Annotated[str, "How the model writes tool calls."] = "auto"
    reasoning_parser: Annotated[str, "How it marks its reasoning."] = "auto"
