"""Makes each request's guide. Compiling a grammar may take a second, so do it off the engine."""

import functools
from collections.abc import Sequence
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

from baton.engine.guidance.grammar import Grammar
from baton.engine.guidance.guide import Guide, mask_of
from baton.engine.guidance.processors import needs_processing
from baton.engine.guidance.thinking import ThoughtCloser, budget_positions
from baton.models.loading.tokenizer import load_tokenizer
from baton.models.spec import ModelSpec
from baton.proto.sampling import Ban, SamplingParams

_CACHED_GRAMMARS = 64


def needs_guide(params: SamplingParams) -> bool:
    # A processor must see what `min_tokens` bans, or it might keep nothing else.
    banning = params.bans or (params.min_tokens and needs_processing(params))
    return _masks_every_token(params) or bool(banning or params.thinking_budget)


def steered_positions(params: SamplingParams) -> range:
    """The output positions at which the host must see all earlier tokens before one is sampled."""
    if _masks_every_token(params) or needs_processing(params):
        return range(params.max_tokens)
    spans = [range(ban.start, ban.end or params.max_tokens) for ban in params.bans]
    spans += [budget_positions(params.thinking_budget)] if params.thinking_budget else []
    first = min((span.start for span in spans), default=0)
    return range(first, max((span.stop for span in spans), default=0))


def _masks_every_token(params: SamplingParams) -> bool:
    return params.grammar is not None or params.allowed_token_ids is not None


class GuideFactory:
    """Holds a model's vocabulary as llguidance needs it, and its compiled grammars."""

    def __init__(
        self, tokenizer_folder: Path, spec: ModelSpec, trust_remote_code: bool = False
    ) -> None:
        self._vocab_size = spec.vocab_size
        self._compile = functools.lru_cache(_CACHED_GRAMMARS)(self._compile_anew)
        self._tokenizer: LLTokenizer | str
        try:
            tokenizer = load_tokenizer(tokenizer_folder, trust_remote_code)
            # The gateway makes the tokenizer's EOS a stop token, so a grammar may end with it too.
            own = tokenizer.eos_token_id
            extra = [] if own is None or own in spec.eos_ids or own >= spec.vocab_size else [own]
            self._tokenizer = LLTokenizer(
                tokenizer.backend_tokenizer.to_str(),
                n_vocab=spec.vocab_size,
                eos_token=[*spec.eos_ids, *extra] or None,
            )
        except Exception as error:  # such a model still serves everything else
            self._tokenizer = f"grammars and budgets do not work with this tokenizer: {error}"

    def make(
        self, params: SamplingParams, stop_ids: tuple[int, ...], output: Sequence[int] = ()
    ) -> Guide:
        """A guide that has consumed `output`. Raises ValueError if the grammar is not valid."""
        grammar = None
        if params.grammar is not None:
            grammar = self._compile(params.grammar, params.cache_salt).copy()
        allowed = mask_of(params.allowed_token_ids, self._vocab_size)
        early = [Ban((stop,), 0, params.min_tokens) for stop in stop_ids if params.min_tokens]
        budget = params.thinking_budget
        closer = ThoughtCloser(budget, self._vocabulary().decode_bytes) if budget else None
        guide = Guide(allowed, (*params.bans, *early), stop_ids, grammar, closer)
        guide.complete(list(output))
        return guide

    def _vocabulary(self) -> LLTokenizer:
        if isinstance(self._tokenizer, str):
            raise ValueError(self._tokenizer)
        return self._tokenizer

    def _compile_anew(self, grammar: str, salt: str) -> Grammar:
        """Compiles a grammar. `salt` divides the cache, so timing shows no other key's grammars."""
        matcher = LLMatcher(self._vocabulary(), grammar, log_level=0)
        allowed = matcher.compute_logit_bias()  # the first mask is the slowest, and copies profit
        if matcher.is_error():
            raise ValueError(f"the grammar is not valid: {matcher.get_error()[:300]}")
        # What cannot be rolled back does not depend on the tokens alone, so it could neither check
        # drafts nor continue on another worker.
        first = len(allowed) - len(allowed.lstrip(b"\0"))
        if (trial := matcher.deep_copy()).consume_token(first) and not trial.rollback(1):
            raise ValueError("a grammar with stop= or max_tokens= is not supported")
        return Grammar(matcher, LLMatcher(self._vocabulary(), "", log_level=0))
