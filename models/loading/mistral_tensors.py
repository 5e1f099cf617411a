"""Presents the tensors of Mistral's `consolidated.safetensors` as transformers has them.

So models, quantisations and adapters need to know only one layout.
"""

import re
from typing import Any

from torch import Tensor

from baton.proto.errors import SetupError

Tensors = dict[str, tuple[tuple[int, ...], Any]]  # by name: the shape, and an object to slice

_RENAMES = {  # they apply one after the other
    r"^tok_embeddings\.": "model.embed_tokens.",
    r"^output\.": "lm_head.",
    r"^(layers|norm)\.": r"model.\1.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.attention\.w([qkvo])\.": r".self_attn.\1_proj.",
    r"\.attention\.(k|v|kv)_fake_quantizer\.qscale_act$": r".self_attn.\1_scale",
    r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
    r"\.feed_forward\.w2\.": ".mlp.down_proj.",
    r"\.feed_forward\.w3\.": ".mlp.up_proj.",
    r"\.feed_forward\.": ".block_sparse_moe.",
    r"\.qscale_weight$": ".weight_scale",
}
# The tensors of a query or key projection whose first dimension follows its outputs.
_BY_OUTPUT = re.compile(r"model\..*\.[qk]_proj\.weight(_packed|_scale|_zero_point)?")


def from_consolidated(stored: Tensors, config: dict[str, Any]) -> Tensors:
    """Gives Mistral's tensors the names and row order that transformers has.

    `config` is the checkpoint's, as `read_config` gives it.
    """
    text, tensors = config.get("text_config") or config, Tensors()
    head_dim = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
    for name, entry in stored.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if name.endswith(".qweight"):
            raise SetupError("AWQ and GPTQ are not supported in Mistral's own layout")
        tensors[name] = entry
    for name in filter(_BY_OUTPUT.fullmatch, list(tensors)):
        (shape, tensor), module = tensors[name], name.rpartition(".")[0]
        matrix = tensors.get(f"{module}.weight_packed") or tensors.get(f"{module}.weight")
        outputs, rows = matrix[0][0] if matrix else 0, shape[0] if shape else 1
        if rows == outputs and not outputs % head_dim:
            tensors[name] = shape, _Halves(tensor, head_dim)
        elif outputs % (rows * head_dim):  # a scale that whole heads share needs no new order
            raise SetupError(f"{name} is {list(shape)}, which does not fit heads of {head_dim}")
    return tensors


class _Halves:
    """Reorders each head's rows, from RoPE's pairs side by side to pairs half a head apart."""

    def __init__(self, stored: Any, head_dim: int) -> None:
        self._stored, self._head_dim = stored, head_dim

    def __getitem__(self, index: Any) -> Tensor:
        whole: Tensor = self._stored[...]
        pairs = whole.view(-1, self._head_dim // 2, 2, *whole.shape[1:])
        return pairs.transpose(1, 2).reshape(whole.shape)[index]
