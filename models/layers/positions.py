"""The angles by which RoPE turns queries and keys."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from baton.models.rope_config import rotary_dim
from baton.models.spec import ModelSpec


class RotaryTables:
    """A model's tables of cosines and sines. Layers of one type and head size share a table."""

    def __init__(self, spec: ModelSpec, context: int, device: torch.device) -> None:
        self.context, self._spec, self._device = context, spec, device
        self.rotates = bool(spec.ropes)  # False if the model has no RoPE
        self._tables: dict[tuple[str | None, int], Tensor] = {}

    def table(self, layer: int, head_dim: int) -> Tensor:
        """`[context, head_dim]` in float32: cosines, then sines. Unrotated pairs have angle 0."""
        layer_type = self._spec.config.layer_types[layer] if any(self._spec.ropes) else None
        if (key := (layer_type, head_dim)) not in self._tables:
            frequencies, scale = self._frequencies(*key)
            angles = torch.outer(torch.arange(self.context).float(), frequencies).to(self._device)
            unrotated = (0, head_dim // 2 - len(frequencies))
            cos = F.pad(angles.cos() * scale, unrotated, value=1)
            self._tables[key] = torch.cat((cos, F.pad(angles.sin() * scale, unrotated)), dim=-1)
        return self._tables[key]

    def mixed(self, positions: Tensor, axes: Sequence[int]) -> Tensor | None:
        """M-RoPE's `[tokens, head_dim]` rotations: pair `i` turns with `positions[axes[i]]`."""
        if not self._tables:  # a pipeline stage without attention
            return None
        (table,) = self._tables.values()
        half = [*axes, *[0] * table.shape[1]][: table.shape[1] // 2]
        return table.gather(0, positions[half + half].T).contiguous()

    def paired_order(self, head_dim: int, interleaved: bool = False) -> list[int]:
        """The order in which to keep a query's or key's values. Their product is the same in any.

        The kernel rotates each value with the one half a head further on. Under partial rotary, or
        if the checkpoint's pairs are `interleaved` neighbours, this order puts them that far apart.
        """
        rotating = rotary_dim(self._spec.ropes, head_dim)
        half, rest = rotating // 2, range(rotating, head_dim)
        low, high, middle = range(half), range(half, rotating), len(rest) // 2
        if interleaved:
            low, high = range(0, rotating, 2), range(1, rotating, 2)
        return [*low, *rest[:middle], *high, *rest[middle:]]

    def _frequencies(self, layer_type: str | None, head_dim: int) -> tuple[Tensor, float]:
        """The angle that each rotating pair turns by a position, and a factor for the table."""
        spec = self._spec
        if not spec.ropes:
            return torch.empty(0), 1
        rope, rotating = spec.ropes[layer_type], rotary_dim(spec.ropes, head_dim)
        if (kind := rope["rope_type"]) == "default":
            return 1.0 / rope["rope_theta"] ** (torch.arange(0, rotating, 2).float() / rotating), 1
        if kind == "proportional":  # the angles of a whole head, of which only the fastest turn
            turning = int(rope.get("partial_rotary_factor", 1) * head_dim // 2)
            exponents = torch.arange(0, 2 * turning, 2).float() / head_dim
            return 1.0 / rope["rope_theta"] ** exponents / rope.get("factor", 1), 1
        # Scalings that depend on a length get the server's context, so that cached keys suit all.
        return ROPE_INIT_FUNCTIONS[kind](spec.config, seq_len=self.context, layer_type=layer_type)
