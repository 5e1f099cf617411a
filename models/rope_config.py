"""A config's RoPE parameters, and the context lengths that follow from them. It needs no torch."""

from typing import Any

from baton.proto.errors import SetupError

# transformers' `rope_parameters`: under None if all layers share them, else by layer type.
Ropes = dict[str | None, dict[str, Any]]

_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope")


def read_ropes(config: Any, partial: bool = False, any_type: bool = False) -> Ropes:
    """Reads and checks a config's RoPE parameters, by layer type.

    `partial` allows a `partial_rotary_factor`, and `any_type` a scaling that Baton lacks.
    """
    given = config.rope_parameters
    ropes: Ropes = {None: given}
    if "rope_type" not in given:
        ropes = {kind: given[kind] for kind in config.layer_types if given[kind]}
    for rope in ropes.values():
        if (kind := rope["rope_type"]) not in _ROPE_TYPES and not any_type:
            known = ", ".join(_ROPE_TYPES)
            raise SetupError(f"RoPE scaling {kind!r} is not supported, only {known}")
        if (share := rope.get("partial_rotary_factor", 1)) != 1 and not partial:
            raise SetupError(f"partial_rotary_factor {share} is not supported in this family")
    return ropes


def rotary_dim(ropes: Ropes, head_dim: int) -> int:
    """How many of a head's first values rotate."""
    shares = (
        # Proportional RoPE pairs values across the whole head, and turns some pairs by angle 0.
        1 if rope["rope_type"] == "proportional" else rope.get("partial_rotary_factor", 1)
        for rope in ropes.values()
    )
    return int(head_dim * next(shares, 0))


def longest_context(ropes: Ropes, max_positions: int) -> int:
    lengths = [max_positions]
    for rope in ropes.values():
        # Users switch these on by adding them to a config, and leave its stated length as it was.
        if rope["rope_type"] == "yarn":
            lengths.append((rope["factor"] or 1) * rope["original_max_position_embeddings"])
        elif rope["rope_type"] == "dynamic":
            lengths.append(rope["factor"] * max_positions)
    return int(max(lengths))


def unscaled_context(ropes: Ropes, max_positions: int) -> int:
    """The length beyond which LongRoPE and dynamic RoPE change the angles of every position."""
    limits = [longest_context(ropes, max_positions)]
    for rope in ropes.values():
        if rope["rope_type"] == "longrope":
            limits.append(int(rope["original_max_position_embeddings"]))
        elif rope["rope_type"] == "dynamic":
            limits.append(max_positions)
    return min(limits)


def rope_regime(ropes: Ropes, max_positions: int, context: int) -> str:
    """A name for the angles that `context` selects. It is empty for the unscaled ones."""
    if context <= unscaled_context(ropes, max_positions):
        return ""
    is_dynamic = any(rope["rope_type"] == "dynamic" for rope in ropes.values())
    return f"dynamic {context}" if is_dynamic else "long"
