"""A transformers model without its parameters, whose attention calls a function of ours."""

import copy
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM

from baton.models.fallback.spec import FallbackSpec

# Takes the calling module, then queries, keys and values as `[1, heads, tokens, head_dim]`, then
# the mask and the keyword arguments. Returns `[1, tokens, heads, head_dim]`.
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, Any, dict[str, Any]], Tensor]

# The name of our attention in transformers, which makes no masks for a name that it does not know.
ATTENTION = "baton"

# Not a keyword argument of `forward`, because some models do not pass those on.
_attend: ContextVar[Attend] = ContextVar("attend")


def dispatch_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    return _attend.get()(module, query, key, value, attention_mask, options), None


AttentionInterface.register(ATTENTION, dispatch_attention)


class Skeleton:
    """A transformers model whose parameters are on the meta device, and whose buffers are real.

    `root` is the `...ForCausalLM`.
    """

    def __init__(self, spec: FallbackSpec, dtype: torch.dtype, context: int) -> None:
        thread = threading.get_ident()

        def to_meta(module: nn.Module, name: str, parameter: Tensor) -> Any:
            if parameter.is_meta or threading.get_ident() != thread:
                return None
            return nn.Parameter(parameter.to("meta"), requires_grad=False)

        with nn.modules.module.register_module_parameter_registration_hook(to_meta):
            self.root: Any = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
                copy.deepcopy(spec.whole_config),
                dtype=dtype,
                attn_implementation="eager",
                trust_remote_code=bool(spec.code_digest),
            ).eval()
        self._body = self.root.get_decoder()
        for module in self.root.modules():
            _fix_rope_length(module, context)

    def use_attention(self, name: str) -> None:
        """Selects an attention function by the name under which transformers knows it."""
        for module in self.root.modules():
            if hasattr(config := getattr(module, "config", None), "_attn_implementation"):
                config._attn_implementation = name  # type: ignore[union-attr]

    def states(self, inputs: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The final hidden states for `[tokens]` ids or `[tokens, hidden]` embeddings.

        The model sees one sequence. Only `attend` knows which tokens belong together.
        """
        given = {"input_ids": inputs.long()[None]}
        if inputs.is_floating_point():
            given = {"inputs_embeds": inputs[None]}
        token = _attend.set(attend)
        try:
            output = self._body(**given, position_ids=positions.long()[None], use_cache=False)
        finally:
            _attend.reset(token)
        states: Tensor = output[0][0]
        return states

    def logits(self, states: Tensor) -> Tensor:
        """Runs all of `root` that follows its body: the head, and any scale or cap."""
        self._body.forward = lambda *args, **kwargs: _BodyOutput(states[None])
        try:
            ids = states.new_zeros(1, len(states), dtype=torch.long)
            logits: Tensor = self.root(input_ids=ids, use_cache=False).logits[0]
        finally:
            del self._body.forward
        return logits


class _BodyOutput:
    """Stands for any of transformers' output classes, with every other field None."""

    def __init__(self, states: Tensor) -> None:
        self.last_hidden_state = states

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


def _fix_rope_length(module: Any, context: int) -> None:
    """Gives dynamic RoPE and LongRoPE the angles for `context`, for good.

    Left alone, they follow the longest sequence of each step, and cached keys would not match.
    """
    kinds = getattr(module, "rope_type", None)
    by_layer_type = kinds if isinstance(kinds, dict) else {None: kinds}
    for layer_type, kind in list(by_layer_type.items()):
        if kind not in ("dynamic", "longrope"):
            continue
        last = (torch.zeros(1), torch.tensor([[context - 1]]), *filter(None, [layer_type]))
        wanted = module(*last)  # which leaves those angles in the module
        by_layer_type[layer_type] = "default"
        module.rope_type = by_layer_type.get(None, by_layer_type)
        if not all(map(torch.equal, module(*last), wanted)):
            raise ValueError(f"the angles of its {kind} RoPE cannot be fixed")
