"""A digest of the model and the settings that decide answers, by which run-batch resumes."""

import hashlib

import msgspec

from baton.engine.config import EngineConfig
from baton.models.loading.config_files import config_file
from baton.models.loading.hub import fetch_checkpoint
from baton.models.loading.modelscope import uses_modelscope
from baton.models.loading.remote_code import code_digest
from baton.services.gateway.adapters.names import named_adapters
from baton.services.gateway.prompt.template import read_template
from baton.settings import OfflineSettings

_MODEL_FILES = ("*.safetensors", "*.bin", "*config.json", "tokenizer.*", "chat_template.*")


def origin_digest(model: str, settings: OfflineSettings, config: EngineConfig) -> str:
    """Digests what decides answers. Size and speed are left out, so a resumed run may differ."""
    weights = _identity(model, settings.revision)
    own_tokenizer = settings.tokenizer is None or settings.tokenizer == model
    adapters = named_adapters(settings.lora_modules)
    facts = [
        weights,
        weights if own_tokenizer else _identity(str(settings.tokenizer), None),
        settings.chat_template and read_template(settings.chat_template),
        settings.tool_call_parser,
        settings.reasoning_parser,
        config.load_format,
        config.dtype,
        config.quantization,
        config.kv_cache_dtype,
        *sorted((name, each.digest) for name, each in adapters.items()),
    ]
    # These count only when given, so that the digests of earlier releases still hold.
    if settings.hf_overrides:
        facts.append(settings.hf_overrides)
    if settings.logprobs_mode != "raw_logprobs":
        facts.append(settings.logprobs_mode)
    if config.enable_return_routed_experts:
        facts.append("routed experts")
    if config.deterministic:
        facts.append("deterministic")
    if config.trust_remote_code:
        facts.append(code_digest(fetch_checkpoint(model, settings.revision, weights=False).folder))
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()


def _identity(name: str, revision: str | None) -> object:
    checkpoint = fetch_checkpoint(name, revision, weights=False)
    if checkpoint.commit is not None and not uses_modelscope():  # there it may be a branch
        return name, checkpoint.commit
    # Sizes and times stand for the content: training overwrites a folder's files, and they are too
    # large to hash here.
    patterns = (*_MODEL_FILES, config_file(checkpoint.folder).name)
    files = {path: path.stat() for each in patterns for path in checkpoint.folder.glob(each)}
    return sorted((bytes(path), stat.st_size, stat.st_mtime_ns) for path, stat in files.items())
