"""Converts `bad_words`, `banned_tokens` and `logits_processors` to the workers' form."""

import msgspec

from baton.proto.sampling import MAX_BANS, Ban, Processor
from baton.services.gateway.errors import bad_field
from baton.services.gateway.prompt.tokenizer import Tokenizer
from baton.services.gateway.request import Sampling

MAX_WORD_TOKENS = 64
MAX_ARGUMENT_BYTES = 2**16


def token_bans(sampling: Sampling, tokenizer: Tokenizer) -> tuple[Ban, ...]:
    # A word tokenizes differently after a space, so both forms are banned.
    forms = [form for word in sampling.bad_words for form in (word.lstrip(), f" {word.lstrip()}")]
    words = {tuple(tokenizer.encode(form, add_special_tokens=False)) for form in forms}
    if not all(0 < len(tokens) <= MAX_WORD_TOKENS for tokens in words):
        raise bad_field("bad_words", f"each must have 1 to {MAX_WORD_TOKENS} tokens")
    ranges = sampling.banned_tokens
    if len(words) + sum(len(each.token_ids) for each in ranges) > MAX_BANS:
        problem = f"may ban {MAX_BANS} tokens at most, less two for each of `bad_words`"
        raise bad_field("banned_tokens", problem)
    singles = [Ban((token,), each.start, each.end) for each in ranges for token in each.token_ids]
    return (*map(Ban, sorted(words)), *singles)


def logits_processors(sampling: Sampling) -> tuple[Processor, ...]:
    processors = []
    for each in sampling.logits_processors:
        name, arguments = (each, {}) if isinstance(each, str) else (each.qualname, each.kwargs)
        if len(text := msgspec.json.encode(arguments)) > MAX_ARGUMENT_BYTES:
            raise bad_field("logits_processors", f"`kwargs` may have {MAX_ARGUMENT_BYTES} bytes")
        processors.append(Processor(name, text.decode()))
    return tuple(processors)
