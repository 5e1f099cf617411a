"""The check at load: does a model's code give its own logits when Baton drives it?

Baton packs the tokens of many sequences into one, and computes attention itself. That is right only
if nothing else in the model mixes tokens or counts them, and if its attention is of the kind that
our kernel has. So the model runs a few tokens both ways, and the logits must agree.

It runs on the CPU in float32, at the model's real sizes, with cheap stand-ins for the weights. So
it reads no checkpoint, takes a few seconds, and has the same outcome on every rank.
"""

import fnmatch
import functools
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from baton.models.fallback.modules import is_experts, why_experts_differ
from baton.models.fallback.plan import Plan, Split
from baton.models.fallback.skeleton import ATTENTION, Skeleton, dispatch_attention
from baton.models.fallback.spec import FallbackSpec, refusal
from baton.models.parallel import Shard
from baton.models.state import KVSpec
from baton.proto.errors import SetupError

_TOKENS = 8
_TOLERANCE = 1e-3  # of the difference's norm, relative to the logits'
_WITH_MASKS = "baton_masks"  # our attention again, but transformers describes the masks to it
_HARMLESS_TENSORS = ("position_ids", "cache_position")


class _Mask:
    """In place of a mask: transformers' function that says whether a query sees a key."""

    def __init__(self, *, mask_function: Callable[..., Tensor], **_: Any) -> None:
        self.sees = partial(mask_function, torch.tensor(0), torch.tensor(0))


AttentionInterface.register(_WITH_MASKS, dispatch_attention)
AttentionMaskInterface.register(_WITH_MASKS, _Mask)


def check_model(spec: FallbackSpec, context: int, ranks: int) -> Plan:
    """Raises SetupError, naming the model type and the cause, unless Baton can run the model."""
    try:
        with torch.inference_mode():
            return _Check(spec, max(context, _TOKENS + 1), ranks).run()
    except SetupError:
        raise
    except Exception as error:  # from the model's code, which may assume anything
        reason = f"its code fails with {error!r:.300}"
        if _Mask.__name__ in str(error):
            reason = "it computes with the attention mask itself"
        raise refusal(spec.whole_config, reason) from error


class _Check:
    def __init__(self, spec: FallbackSpec, context: int, ranks: int) -> None:
        self._spec, self._context, self._ranks = spec, context, ranks
        self._refusal = partial(refusal, spec.whole_config)
        self._skeleton, self._plan = Skeleton(spec, torch.float32, context), Plan()
        self._names = {module: name for name, module in self._skeleton.root.named_modules()}
        self._shard: Shard | None = None  # set while a block runs as one rank of several
        self._window = functools.cache(self._window_of)
        for module, name in self._names.items():
            self._stand_in(name, module)

    def run(self) -> Plan:
        skeleton, plan, spec = self._skeleton, self._plan, self._spec
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(spec.vocab_size, (_TOKENS + 1,), generator=generator)
        # With a cache, as in generation: some models pass KV between their layers through it.
        expected = skeleton.root(input_ids=ids[None, :-1], use_cache=True).logits[0]

        skeleton.use_attention(_WITH_MASKS)
        skeleton.states(ids[:-1], torch.arange(_TOKENS), self._note_attention)
        if len(plan.attention) != spec.layers:
            calls = f"{len(plan.attention)} calls of AttentionInterface"
            raise self._refusal(f"its {spec.layers} layers make {calls}, not one each")

        # Out of order, and beside a token at the end of the context, as in a real step.
        order = torch.randperm(_TOKENS + 1, generator=generator)
        positions = torch.tensor([*range(_TOKENS), self._context - 1])[order]
        skeleton.use_attention(ATTENTION)
        self._plan_tensor_parallelism()
        states = skeleton.states(ids[order], positions, partial(self._attend, positions))
        if not _agree(skeleton.logits(states)[order.argsort()][:-1], expected):
            raise self._refusal(
                "it gives other logits with Baton's attention. Its attention is of another kind, "
                "or something else in it depends on the order of tokens"
            )
        if expected.shape[1] != spec.vocab_size or states.shape[1] != spec.hidden_size:
            raise self._refusal("its outputs do not have the config's vocab_size and hidden_size")
        return plan

    def _stand_in(self, name: str, module: Any) -> None:
        for key, parameter in list(module.named_parameters(recurse=False)):
            # A matrix repeats one short run of noise along its diagonals, and so takes no memory.
            shape = parameter.shape
            values = _noise(f"{name}.{key}", sum(shape) + 1)
            if len(shape) < 2:
                values = 1.5 + values / 2
            elif not isinstance(module, nn.Embedding):
                values = values / shape[-1] ** 0.5
            module._parameters[key] = values.as_strided(shape, [1] * len(shape))
        if type(module) is nn.Linear:
            module.forward = partial(self._linear, name, module)  # type: ignore[method-assign]
        elif is_experts(module):
            if reason := why_experts_differ(module):
                raise self._refusal(f"its experts {reason}")
            module.forward = partial(self._experts, name)

    def _linear(self, name: str, module: nn.Linear, x: Tensor) -> Tensor:
        """A linear map in which every input counts, at the cost of a few vector operations."""
        self._plan.linears.add(name)
        inputs, outputs = module.in_features, module.out_features
        style, part = "", range(0)
        if self._shard and (split := self._split_in_block(name, module)):
            style, part = split
        if style == "rowwise":
            x = F.pad(x, (part.start, inputs - part.stop))
        noise = _noise(name, inputs + 2 * outputs).split_with_sizes([inputs, outputs, outputs])
        mixed = (x @ noise[0] / inputs**0.5)[..., None] * noise[1] / 3
        picked = (torch.arange(outputs) + zlib.crc32(name.encode())) % inputs
        y: Tensor = x[..., picked] * noise[2] + mixed
        return y[..., part.start : part.stop].contiguous() if style == "colwise" else y

    def _experts(self, name: str, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        if (weights < 0).any():
            raise self._refusal("its router gives experts negative weights")
        self._plan.experts[name] = chosen.shape[-1]
        return x * (weights * chosen.cos()).sum(-1, keepdim=True)

    def _note_attention(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        for key, value in options.items():
            if isinstance(value, Tensor) and key not in _HARMLESS_TENSORS:
                raise self._refusal(f"its attention takes {key}")
        if not isinstance(mask, _Mask):
            raise self._refusal("its attention does not use transformers' masks")
        (_, heads, _, dim), kv_heads = q.shape, k.shape[1]
        if dim % 2 or v.shape[3] > dim or v.shape[:3] != k.shape[:3] or k.shape[2] != q.shape[2]:
            raise self._refusal(f"its keys are {list(k.shape)} and its values {list(v.shape)}")
        kv = KVSpec(heads, kv_heads, dim, self._window(mask))
        self._plan.attention.append(kv)
        self._plan.attention_modules[self._names[module]] = kv
        return self._attend(torch.arange(_TOKENS), module, q, k, v, mask, options)

    def _window_of(self, mask: _Mask) -> int:
        """The sliding window that the mask amounts to over the longest context, or 0 for none."""
        at = torch.arange(self._spec.context)
        seen_by_last = mask.sees(at[-1], at).expand(len(at))
        window = int(seen_by_last.sum())
        if not (
            seen_by_last[-window:].all()
            and mask.sees(at, (at - window + 1).clamp(min=0)).all()
            and not mask.sees(at[window:], at[window:] - window).any()
            and not mask.sees(at[:-1], at[1:]).any()
        ):
            raise self._refusal("its attention is neither causal nor a causal sliding window")
        return window if window < len(at) else 0

    def _attend(
        self,
        positions: Tensor,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Any,
        options: dict[str, Any],
    ) -> Tensor:
        """What the paged kernel computes, for tokens of one sequence in any order."""
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], dim=1) for each in (k, v))
        scores: Tensor = q @ k.mT * (options.get("scaling") or q.shape[3] ** -0.5)
        if cap := options.get("softcap"):
            scores = (scores / cap).tanh() * cap
        window = self._plan.attention_modules[self._names[module]].window or self._context
        distances = positions[:, None] - positions
        scores = scores.masked_fill((distances < 0) | (distances >= window), -torch.inf)
        return (scores.softmax(-1) @ v).transpose(1, 2).contiguous()

    def _plan_tensor_parallelism(self) -> None:
        """Reads the `tp_plan`, and has the next run try it on every block that it divides."""
        plan, root = self._plan, self._skeleton.root
        for pattern, style in (root.tp_plan or {}).items():
            plan.styles |= dict.fromkeys(fnmatch.filter(plan.linears, pattern), style)
        rowwise = (name for name, style in plan.styles.items() if style == "rowwise")
        for block in {name.rpartition(".")[0] for name in rowwise} if self._ranks > 1 else ():
            root.get_submodule(block).register_forward_hook(self._try_split, with_kwargs=True)

    def _try_split(self, block: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """Notes the block as split if its results as each of the ranks add up to `output`."""
        if self._shard:  # it lies within a block that is being tried
            return
        self._block, terms = self._names[block], []
        try:
            for rank in range(self._ranks):
                self._shard = Shard(rank, self._ranks)
                terms.append(_first(block.forward(*args, **kwargs)))
            if _agree(torch.stack(terms).sum(0), _first(output)):
                self._plan.split_blocks.add(self._block)
        except (RuntimeError, ValueError, IndexError):
            pass  # its code counts on whole tensors, so its outputs are gathered instead
        finally:
            self._shard = None

    def _split_in_block(self, name: str, module: nn.Linear) -> Split | None:
        assert self._shard
        is_inside = name.rpartition(".")[0] == self._block
        return self._plan.split(name, module, self._shard) if is_inside else None


def _noise(name: str, count: int) -> Tensor:
    return torch.randn(count, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


def _first(output: Any) -> Tensor:
    first: Tensor = output if isinstance(output, Tensor) else output[0]
    return first


def _agree(ours: Tensor, expected: Tensor) -> bool:
    if ours.shape != expected.shape:
        return False
    return bool((ours - expected).norm() <= _TOLERANCE * expected.norm())
