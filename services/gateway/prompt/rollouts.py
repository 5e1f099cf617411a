"""Asks workers for what trainers read: scores in --logprobs-mode, and routed experts."""

from msgspec.structs import replace

from baton.proto.sampling import LogprobsMode
from baton.services.gateway.errors import bad_field
from baton.services.gateway.prompt.builder import Prompt
from baton.services.gateway.request import TextRequest
from baton.services.router import ModelLimits


def add_rollout_params(
    request: TextRequest, prompts: list[Prompt], mode: LogprobsMode, limits: ModelLimits
) -> None:
    """Puts into each prompt's parameters what `request.rollout` asks of the workers."""
    if (options := request.rollout) is None:
        return
    is_scored = request.logprobs is not None or request.prompt_logprobs is not None
    mode = mode if is_scored else "raw_logprobs"
    start, wants_experts = options.routed_experts_prompt_start, options.return_routed_experts
    if wants_experts is None:  # as in vLLM, where the server's flag alone turns them on
        wants_experts = start > 0 or "routed-experts" in limits.features
    if mode == "raw_logprobs" and not wants_experts:
        return
    for prompt in prompts:
        if wants_experts and start > len(prompt.tokens):
            problem = f"is beyond the prompt's {len(prompt.tokens)} tokens"
            raise bad_field("routed_experts_prompt_start", problem)
        prompt.params = replace(
            prompt.params, logprobs_mode=mode, routed_experts_from=start if wants_experts else None
        )
