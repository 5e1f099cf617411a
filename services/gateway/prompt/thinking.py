"""Turns a chat's thinking budget into what a worker enforces."""

from msgspec import structs

from baton.proto.sampling import MAX_BANS, Ban, SamplingParams, ThinkingBudget
from baton.services.gateway.errors import bad_field
from baton.services.gateway.prompt.tokenizer import Tokenizer
from baton.services.gateway.reply.config import ParserConfig
from baton.services.gateway.reply.formats import harmony


def with_thinking_budget(
    params: SamplingParams, tokens: int | None, config: ParserConfig, tokenizer: Tokenizer
) -> SamplingParams:
    """`params`, with a limit of `tokens` on the reasoning if the reply could exceed that."""
    reasoning = config.reasoning_format
    if tokens is None or tokens < 0 or reasoning is None or config.starts_in_answer:
        return params

    def encode(text: str) -> tuple[int, ...]:
        return tuple(tokenizer.encode(text, add_special_tokens=False))

    position = tokens + (0 if config.starts_in_reasoning else len(encode(reasoning.start)))
    if position >= params.max_tokens:
        return params
    closing, bans = encode(reasoning.end), params.bans
    if config.has_channels:  # the model could go straight on with another thought
        if len(bans) == MAX_BANS:
            raise bad_field("banned_tokens", "must leave room for the thinking budget's one ban")
        bans += (Ban(encode(reasoning.start.removesuffix(harmony.MESSAGE)), max(position - 1, 0)),)
    budget = ThinkingBudget(
        position=position,
        start=reasoning.start,
        end=reasoning.end,
        closing=closing,
        is_open=config.starts_in_reasoning,
        may_recur=config.has_channels,
    )
    return structs.replace(params, thinking_budget=budget, bans=bans)
