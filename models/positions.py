"""How attention tells positions apart: by rotating queries and keys, or by ALiBi's slopes."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from baton.models.spec import ModelSpec


def rotation_table(
    spec: ModelSpec, context: int, device: torch.device, layer_type: str | None = None
) -> Tensor:
    """`[context, head_dim]` in float32: cosines, then sines. Pairs that stay have the angle 0."""
    frequencies, scale = _frequencies(spec, context, layer_type)
    angles = torch.outer(torch.arange(context).float(), frequencies).to(device)
    still = (0, spec.head_dim // 2 - len(frequencies))
    cos, sin = F.pad(angles.cos() * scale, still, value=1), F.pad(angles.sin() * scale, still)
    return torch.cat((cos, sin), dim=-1)


def rotation_tables(spec: ModelSpec, context: int, device: torch.device) -> list[Tensor]:
    """By layer. Layers of one type share theirs."""
    kinds = spec.config.layer_types if any(spec.ropes) else [None] * spec.layers
    tables = {kind: rotation_table(spec, context, device, kind) for kind in set(kinds)}
    return [tables[kind] for kind in kinds]


def _frequencies(spec: ModelSpec, context: int, layer_type: str | None) -> tuple[Tensor, float]:
    if not spec.ropes:
        return torch.empty(0), 1
    rope = spec.ropes[layer_type]
    if (kind := rope["rope_type"]) == "default":
        exponents = torch.arange(0, spec.rotary_dim, 2).float() / spec.rotary_dim
        return 1.0 / rope["rope_theta"] ** exponents, 1
    # Those that go by a length take the server's context, or cached keys would not suit all.
    return ROPE_INIT_FUNCTIONS[kind](spec.config, seq_len=context, layer_type=layer_type)


def paired_order(spec: ModelSpec) -> list[int]:
    """The order in which a query's or key's values are kept, which their product does not feel.

    The kernel pairs each value with the one half a head on. Where only a head's first part
    rotates, this order puts that part's pairs so.
    """
    half, still = spec.rotary_dim // 2, range(spec.rotary_dim, spec.head_dim)
    middle = len(still) // 2
    return [*range(half), *still[:middle], *range(half, 2 * half), *still[middle:]]


def alibi_slopes(heads: int) -> list[float]:
    """A geometric series down to 2**-8. Heads beyond a power of two go between its first terms."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(1, whole + 1), *(index + 0.5 for index in range(heads - whole))]
    return [2 ** (-8 * step / whole) for step in steps]
