"""Turns a `TextRequest` into a `Run`: it checks, tokenizes and compiles any grammar."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import msgspec
from tokenizers import Encoding

from baton.models.loading.hub import Checkpoint, fetch_checkpoint
from baton.models.task_config import TaskConfig, read_task_config
from baton.proto.sampling import Adapter, LogprobsMode
from baton.services.common.settings import GatewaySettings
from baton.services.gateway.adapters.names import UNNAMED
from baton.services.gateway.backend import Backend
from baton.services.gateway.errors import ApiError, bad_field
from baton.services.gateway.offload import offload
from baton.services.gateway.prompt.builder import (
    Prompt,
    PromptBuilder,
)
from baton.services.gateway.prompt.control_tokens import MarkedText, SplicedEncoding
from baton.services.gateway.prompt.encoder_input import EncoderPrompts, load_encoder_prompts
from baton.services.gateway.prompt.generation_config import GenerationConfig, load_generation_config
from baton.services.gateway.prompt.grammar.compiler import GrammarCompiler
from baton.services.gateway.prompt.grammar.lark import grammar_parts
from baton.services.gateway.prompt.grammar.validation import ReplyValidator
from baton.services.gateway.prompt.inputs import InputBuilder
from baton.services.gateway.prompt.media.loader import MediaLoader
from baton.services.gateway.prompt.rollouts import add_rollout_params
from baton.services.gateway.prompt.template import ChatTemplate
from baton.services.gateway.prompt.tokenizer import Tokenizer
from baton.services.gateway.request import Chat, ServingOptions, TextRequest
from baton.services.gateway.run import Run
from baton.services.gateway.telemetry.metrics import Metrics
from baton.services.gateway.telemetry.request_log import current_model
from baton.services.gateway.tenants import apply_tenant, current_tenant
from baton.services.router import ServingError

# Prompts up to this size are built on the event loop. They take about a millisecond, which is less
# than a round trip through a thread while the loop is busy.
INLINE_BYTES = 4096
MAX_TOKENIZED_CHARACTERS = MAX_TOKENIZED_TOKENS = 2_000_000


@dataclass(frozen=True)
class Pipeline:
    """All that the routes share to serve one model."""

    names: list[str]  # the model's names; responses use the first
    adapters: Mapping[str, Adapter]
    tokenizer: Tokenizer
    template: ChatTemplate
    defaults: GenerationConfig
    task_config: TaskConfig
    backend: Backend
    metrics: Metrics
    media: MediaLoader
    commit: str | None = None  # of the model on the hub
    encoder: EncoderPrompts | None = None  # if the model has cross-attention
    logprobs_mode: LogprobsMode = "raw_logprobs"
    grammars: GrammarCompiler = field(default_factory=GrammarCompiler)

    @property
    def model(self) -> str:
        return self.names[0]

    @property
    def max_model_len(self) -> int | None:
        """The longest context of any worker, or None while there is no worker."""
        try:
            return self.backend.limits().max_model_len
        except ServingError:
            return None

    def adapter_for(self, name: str, param: str = "model") -> Adapter | None:
        """The adapter called `name`, or None for the base model. Raises a 404 for other names."""
        if name in self.names or name in UNNAMED:
            return None
        if (adapter := self.adapters.get(name)) is None:
            message = f"The model {name[:200]!r} does not exist. This is {self.model!r}."
            raise ApiError(404, message, param=param, code="model_not_found")
        return adapter

    async def prepare(self, request: TextRequest) -> Run:
        """Checks and tokenizes a request.

        Nothing is sent to a worker until `Run.deltas` is read.
        """
        arrived = time.monotonic()
        adapter = self.adapter_for(request.model, request.model_field)
        model = request.model if adapter else self.model
        current_model.set(model)
        request.serving = apply_tenant(request.serving)
        limits = self.backend.limits()
        await self._load_media(request, limits.max_model_len)
        shared = request, adapter, self.tokenizer, self.template
        builder = (
            InputBuilder(*shared, self.task_config, limits)
            if request.pooling
            else PromptBuilder(*shared, self.defaults, limits, self.encoder)
        )
        sampling = request.sampling
        sources = [request.prompts, sampling.bad_words, sampling.allowed_token_ids, request.pooling]
        size = _size(sources)
        prompts = builder.build() if size <= INLINE_BYTES else await offload(builder.build, size)
        add_rollout_params(request, prompts, self.logprobs_mode, limits)
        if owner := current_tenant.get().owner:
            for prompt in prompts:
                prompt.params = msgspec.structs.replace(prompt.params, owner=owner)
        validator = await self._add_grammar(request, prompts, size)
        return Run(
            request,
            prompts,
            model=model,
            tokenizer=self.tokenizer,
            config=self.task_config,
            backend=self.backend,
            metrics=self.metrics,
            stop_ids=builder.stop_ids(),
            arrived=arrived,
            validator=validator,
        )

    async def _load_media(self, request: TextRequest, context: int) -> None:
        salt = request.serving.cache_salt
        for index, source in enumerate(request.prompts):
            if isinstance(source, Chat):
                request.prompts[index] = await self.media.load(source, salt, context)
            elif request.markdown_images and isinstance(source, str):
                name = request.prompt_field
                request.prompts[index] = await self.media.load_markdown(name, source, salt, context)

    async def _add_grammar(
        self, request: TextRequest, prompts: list[Prompt], size: int
    ) -> ReplyValidator | None:
        """Gives the prompts any grammar, and returns what checks the rest of its schemas."""
        # Only a chat's reply is parsed, and a chat is always its request's only prompt.
        chat = request.prompts[0] if isinstance(request.prompts[0], Chat) else None
        config, token_id = prompts[0].parser_config, self.tokenizer.added_ids.get
        write = partial(grammar_parts, request.constraint, chat, config, token_id)
        # The rules of calls are written from their tools' schemas, which may be large.
        parts = await offload(write, size) if config.enforced and size > INLINE_BYTES else write()
        if not parts:
            return None
        name = (
            request.constraint.field
            if request.constraint and not (chat and chat.must_call)
            else "tools"
        )
        # `min_tokens` and `ignore_eos` would keep a grammar from ending.
        clashes = {
            "min_tokens": request.sampling.min_tokens,
            "ignore_eos": request.sampling.ignore_eos,
            "use_beam_search": request.beams,
        }
        for other in filter(clashes.get, clashes):
            raise bad_field(other, f"does not go with the grammar of `{name}`")
        compiled = await self.grammars.compile(name, parts, request.serving.cache_salt)
        for prompt in prompts:
            prompt.params = msgspec.structs.replace(prompt.params, grammar=compiled.grammar)
        return await ReplyValidator.for_request(request, config, self.grammars, compiled.exact)

    async def tokenize(
        self, name: str, source: str | Chat, add_special_tokens: bool | None = None
    ) -> tuple[str, Encoding | SplicedEncoding]:
        """The text and tokens of `source`, which need not fit the context.

        Errors call it `name`.
        """
        special = isinstance(source, str) if add_special_tokens is None else add_special_tokens

        if isinstance(source, Chat):
            salt = apply_tenant(ServingOptions()).cache_salt
            source = await self.media.load(source, salt, self.max_model_len or MAX_TOKENIZED_TOKENS)

        def work() -> tuple[str, Encoding | SplicedEncoding]:
            prompt = MarkedText(source) if isinstance(source, str) else self.template.render(source)
            text = prompt.text
            if len(text) > MAX_TOKENIZED_CHARACTERS:
                raise bad_field(name, f"may have {MAX_TOKENIZED_CHARACTERS} characters at most")
            if self.tokenizer.excess_prefix(text, MAX_TOKENIZED_TOKENS):
                raise bad_field(name, f"may have {MAX_TOKENIZED_TOKENS} tokens at most")
            if isinstance(source, Chat):
                return text, self.template.control.encode(prompt, add_special_tokens=special)
            return text, self.tokenizer.backend.encode_batch([text], add_special_tokens=special)[0]

        return await offload(work, _size(source))


def _size(sources: object) -> int:
    """About how many bytes of text there are to tokenize. A media item counts as its text."""
    return len(msgspec.json.encode(sources, enc_hook=lambda item: item.text))


def load_pipeline(
    checkpoint: Checkpoint,
    tokenizer_name: str | None,
    settings: GatewaySettings,
    backend: Backend,
    adapters: Mapping[str, Adapter],
) -> Pipeline:
    source = checkpoint
    if tokenizer_name is not None and tokenizer_name != checkpoint.name:
        source = fetch_checkpoint(tokenizer_name, weights=False)
    tokenizer = Tokenizer(source.folder, settings.trust_remote_code)
    defaults = load_generation_config(checkpoint.folder, settings)
    template = ChatTemplate(tokenizer.pretrained, settings)
    names = settings.model_names(checkpoint.name)
    return Pipeline(
        names,
        adapters,
        tokenizer,
        template,
        defaults,
        read_task_config(checkpoint.folder),
        backend,
        Metrics(names[0]),
        MediaLoader(checkpoint.folder, tokenizer.pretrained, settings),
        checkpoint.commit,
        encoder=load_encoder_prompts(checkpoint.folder),
        logprobs_mode=settings.logprobs_mode,
    )
