"""Builds a request's token ids and sampling parameters, and refuses what a worker would."""

import secrets
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import msgspec

from baton.proto.media import PromptMedia
from baton.proto.sampling import MAX_LOGPROBS, MAX_STOP_TOKEN_IDS, Adapter, SamplingParams
from baton.services.gateway.errors import ContextLengthError, bad_field
from baton.services.gateway.prompt.control_tokens import MarkedText
from baton.services.gateway.prompt.encoder_input import Arranged, EncoderPrompts
from baton.services.gateway.prompt.generation_config import GenerationConfig
from baton.services.gateway.prompt.infill import Infiller
from baton.services.gateway.prompt.logits_processors import logits_processors, token_bans
from baton.services.gateway.prompt.media.placement import place, raw_with_media
from baton.services.gateway.prompt.template import ChatTemplate
from baton.services.gateway.prompt.thinking import with_thinking_budget
from baton.services.gateway.prompt.tokenizer import Tokenizer
from baton.services.gateway.reply.config import ParserConfig
from baton.services.gateway.reply.detokenizer import Detokenizer
from baton.services.gateway.reply.formats.llama import PLAIN_JSON
from baton.services.gateway.reply.stops import StopStrings
from baton.services.gateway.request import (
    BeamSearchParams,
    Chat,
    Infill,
    MediaText,
    ModelDefaults,
    PromptSource,
    TextRequest,
)
from baton.services.router import ModelLimits

MAX_REQUEST_CHOICES = 1024
MAX_PROMPT_LOGPROBS = 4_000_000
MAX_ALLOWED_IDS = 2**23  # over all prompts, since the job of each has its own copy
# Text with more characters than this for each token of the context is refused untokenized.
MAX_CHARACTERS_PER_TOKEN = 32
GREEDY_BELOW = 1e-5

# Beams are ranked by the model's own log-probabilities, which none of these would change.
_NOT_WITH_BEAMS = (
    "allowed_token_ids",
    "bad_words",
    "banned_tokens",
    "frequency_penalty",
    "logit_bias",
    "logits_processors",
    "min_tokens",
    "presence_penalty",
    "stop",
)


@dataclass
class Prompt:
    """One prompt as workers take it, and how to turn their output into its reply."""

    tokens: list[int]
    params: SamplingParams
    parser_config: ParserConfig
    stops: StopStrings
    skipped_ids: frozenset[int]  # the special tokens that the reply's text leaves out
    # True if the reply continues the prompt's text, so that its first word keeps a leading space.
    is_continued: bool
    # With `echo`: the prompt as text, and where each token starts in it.
    text: str = ""
    offsets: list[int] = field(default_factory=list)
    media: PromptMedia | None = None
    # With cross-attention, what workers get in place of `tokens`: placeholders, then the decoder's.
    arranged: list[int] | None = None


@dataclass(frozen=True)
class PromptBuilder:
    """Builds the prompts of one request. Long ones take a while, so it may run in a thread."""

    request: TextRequest
    adapter: Adapter | None
    tokenizer: Tokenizer
    template: ChatTemplate
    defaults: GenerationConfig
    limits: ModelLimits
    encoder: EncoderPrompts | None = None

    def build(self) -> list[Prompt]:
        self.limits.require("generate")
        request, sampling = self.request, self.request.sampling
        width = request.beams.width if request.beams else sampling.n
        if len(request.prompts) * width > MAX_REQUEST_CHOICES:
            raise bad_field("prompt", f"prompts times `n` may be {MAX_REQUEST_CHOICES} at most")
        if len(request.prompts) * len(sampling.allowed_token_ids or ()) > MAX_ALLOWED_IDS:
            problem = f"their number times that of the prompts may be {MAX_ALLOWED_IDS} at most"
            raise bad_field("allowed_token_ids", problem)
        self._check_ids("logit_bias", list(sampling.logit_bias))
        self._check_ids("stop_token_ids", list(sampling.stop_token_ids))
        self._check_ids("allowed_token_ids", sampling.allowed_token_ids or [])
        self._check_ids("banned_tokens", [t for b in sampling.banned_tokens for t in b.token_ids])
        if request.beams:
            self._check_beams(request.beams)
        params = self._params()
        prompts: list[Prompt] = []
        for number, source in enumerate(request.prompts):
            own = params
            if number and sampling.seed in (None, -1):  # or equal prompts would get equal samples
                own = msgspec.structs.replace(params, seed=params.seed ^ number)
            prompts.append(self._prompt(source, own, prompts[0].stops if prompts else None))
        if request.prompt_logprobs is not None:
            scored = sum(len(prompt.tokens) for prompt in prompts) * sampling.n
            if scored * (request.prompt_logprobs + 1) > MAX_PROMPT_LOGPROBS:
                problem = f"an answer may hold {MAX_PROMPT_LOGPROBS} of them at most"
                raise bad_field("prompt_logprobs", problem)
        return prompts

    def stop_ids(self) -> frozenset[int]:
        """Every token id that ends a choice."""
        sampling = self.request.sampling
        eos_ids = [] if sampling.ignore_eos else self.defaults.eos_ids
        return frozenset([*self._stop_token_ids(), *eos_ids])

    def _stop_token_ids(self) -> tuple[int, ...]:
        """The client's stop tokens, plus the tokenizer's EOS if the model's configs lack it."""
        sampling, eos = self.request.sampling, self.tokenizer.eos_id
        named = sampling.stop_token_ids
        if isinstance(self.request.prompts[0], Infill) and not sampling.ignore_eos:
            ends = (end for end in self._infiller().stop_ids if end < self.limits.vocab_size)
            named = tuple(dict.fromkeys([*named, *ends]))
            if len(named) > MAX_STOP_TOKEN_IDS:
                problem = f"may have {MAX_STOP_TOKEN_IDS} ids at most, with those of `suffix`"
                raise bad_field("stop_token_ids", problem)
        if sampling.ignore_eos or eos is None or eos >= self.limits.vocab_size:
            return named
        if eos in named or eos in self.defaults.eos_ids:
            return named
        if len(named) >= MAX_STOP_TOKEN_IDS:
            problem = f"may have {MAX_STOP_TOKEN_IDS} ids at most, with the tokenizer's EOS ({eos})"
            raise bad_field("stop_token_ids", problem)
        return (*named, eos)

    def _infiller(self) -> Infiller:
        if self.tokenizer.infiller is None:
            raise bad_field("suffix", "this model has no tokens for fill-in-the-middle")
        return self.tokenizer.infiller

    def _check_beams(self, beams: BeamSearchParams) -> None:
        sampling = self.request.sampling
        used = [name for name in _NOT_WITH_BEAMS if getattr(sampling, name)]
        used += ["repetition_penalty"] if sampling.repetition_penalty not in (None, 1) else []
        if used:
            raise bad_field(used[0], "does not go with `use_beam_search`")
        if beams.width > (most := MAX_LOGPROBS - len(self.stop_ids())):
            raise bad_field("use_beam_search", f"may have {max(most, 0)} beams at most")

    def _prompt(
        self, source: PromptSource, params: SamplingParams, stops: StopStrings | None
    ) -> Prompt:
        """Builds one prompt. `stops` is the first prompt's, to be shared, or None for the first."""
        name, special = self.request.prompt_field, self.request.sampling.add_special_tokens
        parser_config, continued, budget = ParserConfig(), True, None
        if special is None:  # a chat template writes its own special tokens
            special = not isinstance(source, Chat)
        rendered = MarkedText("")
        if isinstance(source, Chat):
            chat, rendered = source, self.template.render(source)
            source, parser_config = rendered.text, self._parser_config(chat, rendered.text)
            budget = chat.thinking_budget
            begun = not chat.add_generation_prompt and chat.messages[-1]["content"]
            # A grammar counts a leading space as part of the text that it allows.
            continued = bool(begun or self.request.constraint)
            whole = self.template.control.ids(
                self._limit_text(rendered), add_special_tokens=special
            )
        elif isinstance(source, MediaText):
            source = (rendered := raw_with_media(source)).text
            whole = self.template.control.ids(
                self._limit_text(rendered), add_special_tokens=special
            )
        elif isinstance(source, str):
            text = self._limit_text(MarkedText(source)).text
            whole = self.tokenizer.encode(text, add_special_tokens=special)
        elif isinstance(source, Infill):
            self._limit_text(MarkedText(source.prefix + source.suffix))
            whole = self._infiller().ids(source.prefix, source.suffix, add_special_tokens=special)
        else:
            whole = source
        if not source or not whole:
            raise bad_field(name, "must not be empty")
        tokens = self._truncate(whole)
        self._check_ids(name, whole)
        fed = self._arrange(tokens, place(name, rendered.media, tokens) if rendered.media else None)
        max_tokens = self._max_tokens(name, len(fed.tokens), fed.max_tokens)
        params = msgspec.structs.replace(params, max_tokens=max_tokens)
        params = with_thinking_budget(params, budget, parser_config, self.tokenizer)
        if params.thinking_budget and self.request.beams:
            raise bad_field("thinking_token_budget", "does not go with `use_beam_search`")
        skips = self.request.sampling.skip_special_tokens
        skipped = self.tokenizer.skipped_ids(parser_config.markers) if skips else frozenset()
        prompt = Prompt(
            tokens, params, parser_config, stops or self._stops(skipped), skipped, continued
        )
        prompt.media = fed.media
        if self.encoder:
            prompt.arranged = fed.tokens
            prompt.is_continued &= self.encoder.max_source is None
        if self.request.echo and isinstance(source, str) and self._truncated_length() is None:
            prompt.text = source
            prompt.offsets = self.tokenizer.offsets(source, add_special_tokens=special)
        elif self.request.echo:
            detokenizer = Detokenizer(self.tokenizer.backend)
            pieces = [detokenizer.push(token) for token in tokens]
            prompt.text = "".join(pieces) + detokenizer.flush()
            prompt.offsets = list(accumulate(map(len, pieces[:-1]), initial=0))
        return prompt

    def _arrange(self, tokens: list[int], media: PromptMedia | None) -> Arranged:
        if self.encoder is None:
            return Arranged(tokens, media)
        request = self.request
        fed = self.encoder.arrange(request.prompt_field, tokens, media, request.serving.cache_salt)
        if fed.media and request.prompt_logprobs is not None:
            raise bad_field("prompt_logprobs", "a prompt that an encoder reads has none")
        if (request.max_tokens or 0) > fed.max_tokens and not request.clips_max_tokens:
            raise bad_field("max_tokens", f"may be {fed.max_tokens} at most for this model")
        return fed

    def _parser_config(self, chat: Chat, text: str) -> ParserConfig:
        """What to look for in the replies to `chat`, whose rendered prompt is `text`."""
        config, allowed = ParserConfig(), chat.allowed_tools
        if chat.tools:
            is_held = chat.must_call or chat.strict_tools or allowed is not None
            config = ParserConfig(
                # A grammar can make a model without a format of its own call in plain JSON.
                tool_format=self.template.tool_format or PLAIN_JSON,
                tools={
                    tool["name"]: tool["parameters"]
                    for tool in chat.tools
                    if allowed is None or tool["name"] in allowed
                },
                parallel_calls=chat.parallel_calls,
                enforced=bool(self.request.constraint or is_held),
            )
        if reasoning := self.template.reasoning_format:
            # A message that is continued may end in the middle of its reasoning.
            last = str(chat.messages[-1].get("content")) if chat.continue_final_message else ""
            left_open = last.rfind(reasoning.start) > last.rfind(reasoning.end)
            begun = left_open or text.rstrip().endswith(reasoning.start)
            return replace(
                config,
                reasoning_format=reasoning,
                starts_in_reasoning=begun,
                starts_in_answer=bool(last) and not begun,
                include_reasoning=chat.include_reasoning,
            )
        return config

    def _stops(self, skipped: frozenset[int]) -> StopStrings:
        stop, texts = self.request.sampling.stop, self.tokenizer.special_texts
        stops = [stop] if isinstance(stop, str) else stop
        return StopStrings(stops, {token: texts[token] for token in skipped} if stops else {})

    def _limit_text(self, prompt: MarkedText) -> MarkedText:
        """Refuses text that cannot fit the context, or with truncation keeps only its end.

        This bounds the cost of tokenizing.
        """
        length, most = len(prompt.text), self.limits.max_model_len * MAX_CHARACTERS_PER_TOKEN
        if length > most and self._truncated_length() is None:
            detail = f"has {length} characters, and {most} is the limit"
            raise self._too_long(self.request.prompt_field, detail)
        prompt, context = prompt.tail(most), self.limits.max_model_len
        if not (excess_prefix := self.tokenizer.excess_prefix(prompt.text, context)):
            return prompt
        if self._truncated_length() is None:
            raise self._too_long(self.request.prompt_field, f"has more than {context} tokens")
        return prompt.tail(len(prompt.text) - excess_prefix)

    def _truncate(self, tokens: list[int]) -> list[int]:
        return tokens if (kept := self._truncated_length()) is None else tokens[-kept:]

    def _truncated_length(self) -> int | None:
        """How many last tokens `truncate_prompt_tokens` keeps, or None if it is not set."""
        request, kept = self.request, self.request.sampling.truncate_prompt_tokens
        if kept == 0:
            raise bad_field("truncate_prompt_tokens", "must be -1, or at least 1")
        if kept == -1 and self.encoder and self.encoder.max_source:
            return self.encoder.max_source
        if kept == -1:
            output = request.max_tokens or request.default_max_tokens or 1
            return max(self.limits.max_model_len - output, 1)
        return kept

    def _check_ids(self, name: str, tokens: list[int]) -> None:
        size = self.limits.vocab_size
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < size:
                raise bad_field(name, f"token id {token} is outside the range 0 to {size - 1}")

    def _max_tokens(self, name: str, prompt_tokens: int, most: int) -> int:
        """The `max_tokens` to send for a prompt. Raises a 400 if the context lacks room for it."""
        request, room = self.request, min(self.limits.max_model_len - prompt_tokens, most)
        asked = request.max_tokens
        if asked is None:
            # By default fill only the smallest context that fits, so that no worker is ruled out.
            least = prompt_tokens + max(request.sampling.min_tokens, 1)
            rest = min(self.limits.smallest_context(least) - prompt_tokens, most)
            asked = min(rest, request.default_max_tokens or self.defaults.max_new_tokens or rest)
        elif request.clips_max_tokens:
            asked = min(asked, room)
        # A worker makes at least one token. When none was asked for, it is dropped.
        needed = max(asked, 1)
        if needed > room:
            detail = f"has {prompt_tokens} tokens, and `max_tokens` needs {needed} more"
            raise self._too_long(name, detail, prompt_tokens)
        if request.sampling.min_tokens > asked:
            raise bad_field("min_tokens", f"must not exceed `max_tokens`, which is {asked}")
        return needed

    def _too_long(self, name: str, detail: str, tokens: int | None = None) -> ContextLengthError:
        return ContextLengthError(name, detail, self.limits.max_model_len, tokens)

    def _params(self) -> SamplingParams:
        """The sampling parameters, except `max_tokens` and the grammar, which are set later."""
        sampling, allowed = self.request.sampling, self.request.sampling.allowed_token_ids
        chosen: dict[str, Any] = {
            name: value
            for source in (self.defaults, sampling)
            for name in ModelDefaults.__struct_fields__
            if (value := getattr(source, name)) is not None
        }
        if chosen.get("temperature", 1) < GREEDY_BELOW:
            chosen["temperature"] = 0.0
        if not 0 < chosen.get("top_k", 0) < self.limits.vocab_size:
            chosen["top_k"] = 0
        return SamplingParams(
            max_tokens=1,
            min_tokens=sampling.min_tokens,
            seed=_signed_seed(sampling.seed),
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            logit_bias=sampling.logit_bias,
            stop_token_ids=self._stop_token_ids(),
            ignore_eos=sampling.ignore_eos,
            logprobs=self.request.logprobs,
            prompt_logprobs=self.request.prompt_logprobs,
            priority=self.request.serving.priority,
            cache_salt=self.request.serving.cache_salt,
            adapter=self.adapter,
            allowed_token_ids=None if allowed is None else tuple(set(allowed)),
            bans=token_bans(sampling, self.tokenizer),
            typical_p=sampling.typical_p,
            processors=logits_processors(sampling),
            **chosen,
        )


def _signed_seed(seed: int | None) -> int:
    if seed is None or seed == -1:  # many front ends send -1 for "random"
        return secrets.randbits(63)
    if not -(2**63) <= seed < 2**64:
        raise bad_field("seed", "must fit in 64 bits")
    return seed - 2**64 if seed >= 2**63 else seed
