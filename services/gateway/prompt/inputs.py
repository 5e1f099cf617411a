"""Builds the jobs of a pooling request: one for each input, or for an encoder one for many."""

from collections.abc import Iterable, Iterator, Sequence
from typing import cast

from baton.models.task_config import TaskConfig
from baton.proto.sampling import Adapter, Pooling, SamplingParams, Task
from baton.services.gateway.errors import ApiError, ContextLengthError, bad_field
from baton.services.gateway.prompt.builder import Prompt
from baton.services.gateway.prompt.pairs import PairChats, names_role
from baton.services.gateway.prompt.template import ChatTemplate
from baton.services.gateway.prompt.tokenizer import Tokenizer
from baton.services.gateway.prompt.truncation import Tokenized, Truncator
from baton.services.gateway.reply.config import ParserConfig
from baton.services.gateway.reply.stops import StopStrings
from baton.services.gateway.request import Chat, PromptSource, TextRequest
from baton.services.router import ModelLimits

# An encoder's job has about this many tokens. A larger request spreads over the workers.
JOB_TOKENS = 8192
MAX_TOKEN_VECTORS = 2**15  # in one answer of `token_embed`
_NEEDS_TEMPLATE = "needs a reranker whose chat template has the roles query and document"


class InputBuilder:
    """Builds the prompts of one request. Long ones take a while, so it may run in a thread."""

    def __init__(
        self,
        request: TextRequest,
        adapter: Adapter | None,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        config: TaskConfig,
        limits: ModelLimits,
    ) -> None:
        assert request.pooling is not None
        self._request, self._options, self._adapter = request, request.pooling, adapter
        self._tokenizer, self._template = tokenizer, template
        self._config, self._limits = config, limits
        self._task = self._choose_task()
        # A decoder samples a token after each input, which is dropped.
        self._room = limits.max_model_len - (not limits.packs_inputs)
        if self._options.truncate_prompt_tokens is None and isinstance(request.prompts[0], str):
            self._room = min(config.max_seq_length or self._room, self._room)
        keeps_end = self._options.truncation_side == "left"
        self._truncator = Truncator(tokenizer, self._room, self._text_limit(), keeps_end)

    def stop_ids(self) -> frozenset[int]:
        return frozenset()

    def build(self) -> list[Prompt]:
        sources, queries = self._request.prompts, self._options.queries
        if not queries:
            prompts = self._jobs_of(sources, self._options.prompt_name)
        elif self._task == "classify":
            prompts = list(self._jobs(self._pairs(), 0))
        elif self._options.instruction:
            raise bad_field("instruction", _NEEDS_TEMPLATE)
        else:  # the formatter relies on this order
            sides = (
                (list(dict.fromkeys(queries)), self._options.max_tokens_per_query, ["query"]),
                (sources, self._options.max_tokens_per_doc, ["document", "passage", "corpus"]),
            )
            prompts = []
            for texts, most, names in sides:
                cut = [self._truncator.shortened(str(t), most) if most else t for t in texts]
                name = next(filter(self._config.prompts.get, names), None)
                prompts += self._jobs_of(cut, name)
        if self._task == "token_embed" and sum(len(p.tokens) for p in prompts) > MAX_TOKEN_VECTORS:
            problem = f"may have {MAX_TOKEN_VECTORS} tokens at most for `token_embed`"
            raise bad_field(self._request.prompt_field, problem)
        return prompts

    def _choose_task(self) -> Task:
        config, task = self._config, self._options.task
        if self._options.queries:
            is_reranker = config.task == "classify" and len(config.labels) == 1
            if not (is_reranker or config.task == "embed"):
                needs = "an embedding model, or a classifier with one label"
                tasks = ", ".join(self._limits.tasks)
                raise ApiError(400, f"this model cannot score: that needs {needs}. It can: {tasks}")
        task = task or ("embed" if config.task == "generate" else config.task)
        self._limits.require(task)
        return task

    def _text_limit(self) -> int | None:
        """The number of tokens to which a text is cut, or None if a long one is refused."""
        options, own = self._options, self._config.max_seq_length
        if (asked := options.truncate_prompt_tokens) == 0:
            raise bad_field("truncate_prompt_tokens", "must be -1, or at least 1")
        if asked == -1:
            return min(own or self._room, self._room)
        return min(asked, self._room) if asked and asked <= self._limits.max_model_len else None

    def _jobs_of(self, sources: Sequence[PromptSource], prompt_name: str | None) -> list[Prompt]:
        """The jobs for inputs that are all texts, all token ids or all chats."""
        special, cut = self._options.add_special_tokens, self._truncator
        if not self._options.queries and not all(sources):
            raise bad_field(self._request.prompt_field, "must not be empty")
        if isinstance(sources[0], str):
            prefix, skipped = self._named_prompt(prompt_name), 0
            if prefix and not self._config.pools_prompt and self._task == "embed":
                (start,) = cut.texts([self._cased(prefix)], special is not False)
                skipped = len(start.ids) - (start.ids[-1] in self._tokenizer.special_ids)
            texts = [self._cased(prefix + text) for text in cast(list[str], sources)]
            return list(self._jobs(cut.texts(texts, special is not False), skipped))
        if prompt_name:
            raise bad_field("prompt_name", "needs `input` to be text")
        ids = (self._chat_ids(s) if isinstance(s, Chat) else cast(list[int], s) for s in sources)
        return list(self._jobs((cut.ids(self._checked(each)) for each in ids), 0))

    def _chat_ids(self, chat: Chat) -> list[int]:
        prompt, special = self._template.render(chat), bool(self._options.add_special_tokens)
        if self._tokenizer.excess_prefix(prompt.text, self._room):
            raise self._too_long()
        return self._template.control.ids(prompt, add_special_tokens=special)

    def _pairs(self) -> Iterable[Tokenized]:
        options, prefix = self._options, self._named_prompt(self._options.prompt_name)
        pairs = list(zip(options.queries, cast(list[str], self._request.prompts), strict=True))
        most = options.max_tokens_per_query, options.max_tokens_per_doc
        # vLLM gives Qwen3-Reranker no template by default, so its clients may have applied one.
        is_qwen3 = self._config.is_qwen3_reranker and not pairs[0][0].startswith("<|im_start|>")
        if is_qwen3 or names_role(self._template, "document"):
            instruction, variables = options.instruction or prefix, options.chat_template_kwargs
            chats = PairChats(self._template, self._truncator, instruction, variables)
            return (chats.tokenize(query, document, most) for query, document in pairs)
        if options.instruction:
            raise bad_field("instruction", _NEEDS_TEMPLATE)
        cased = [(self._cased(prefix + query), self._cased(text)) for query, text in pairs]
        return self._truncator.pairs(cased, most)

    def _named_prompt(self, name: str | None) -> str:
        """The text that goes before an input. The name "" asks for none."""
        prompts = self._config.prompts
        name = self._config.default_prompt_name if name is None else name
        if name and name not in prompts:
            raise bad_field("prompt_name", f"this model's are: {', '.join(prompts) or 'none'}")
        return prompts[name] if name else ""

    def _cased(self, text: str) -> str:
        return text.lower() if self._config.lowers_case else text

    def _checked(self, ids: list[int]) -> list[int]:
        size = self._limits.vocab_size
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < size:
                problem = f"token id {token} is outside the range 0 to {size - 1}"
                raise bad_field(self._request.prompt_field, problem)
        return ids

    def _jobs(self, inputs: Iterable[Tokenized], skipped: int) -> Iterator[Prompt]:
        pack: list[Tokenized] = []
        size, packs = 0, self._limits.packs_inputs
        for index, each in enumerate(inputs):
            if len(ids := each.ids) > self._room:
                raise self._too_long(index)
            if len(ids) <= skipped:
                raise bad_field(self._request.prompt_field, "must not be empty")
            if self._task == "classify" and not packs:
                # As in transformers, a decoder classifies by its last token that is no padding.
                while len(ids) > 1 and ids[-1] == self._config.padding_id:
                    ids.pop()
            if pack and (not packs or size + len(ids) > JOB_TOKENS):
                yield self._job(pack, skipped)
                pack, size = [], 0
            pack.append(each)
            size += len(ids)
        yield self._job(pack, skipped)

    def _job(self, inputs: list[Tokenized], skipped: int) -> Prompt:
        tokens: list[int] = []
        for each in inputs:
            tokens += each.ids
        pooling = Pooling(task=self._task, skipped=skipped)
        if self._limits.packs_inputs:
            lengths = tuple(len(each.ids) for each in inputs)
            firsts = tuple(each.first_text for each in inputs if each.first_text is not None)
            pooling = Pooling(self._task, skipped, lengths, firsts)
        params = SamplingParams(
            max_tokens=1,
            temperature=0,
            priority=self._request.serving.priority,
            cache_salt=self._request.serving.cache_salt,
            adapter=self._adapter,
            embed=True,
            pooling=pooling,
        )
        return Prompt(tokens, params, ParserConfig(), StopStrings([], {}), frozenset(), False)

    def _too_long(self, index: int = 0) -> ContextLengthError:
        detail = f"has over {self._room} tokens in item {index}; see `truncate_prompt_tokens`"
        context = self._room + (not self._limits.packs_inputs)
        return ContextLengthError(self._request.prompt_field, detail, context)
