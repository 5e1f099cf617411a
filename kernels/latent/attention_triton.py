"""The Triton twin of `attention`. `plan` says which form each span takes."""

from torch import Tensor

from baton.kernels.latent.absorbed_triton import attend_absorbed
from baton.kernels.latent.attention import LatentWeights
from baton.kernels.latent.expanded_triton import attend_expanded
from baton.kernels.latent.plan import LatentBatch


def latent_attention(
    queries: Tensor, cache: Tensor, weights: LatentWeights, batch: LatentBatch
) -> Tensor:
    (tokens, heads, _), (_, width, rank) = queries.shape, weights.up.shape
    # The rows of padding tokens stay unwritten. No product mixes rows, so they harm nothing.
    out = queries.new_empty(tokens, heads, width - weights.key_dim)
    # It lives as long as the other form's workspace, so that a worker's trial step measures both.
    mixed = queries.new_empty(tokens, batch.tiling.head_groups * batch.tiling.absorbed.group, rank)
    if len(batch.work.tokens):
        attend_absorbed(queries, cache, weights, batch, mixed, out)
    if len(batch.work.chunks):
        attend_expanded(queries, cache, weights, batch, out)
    return out.flatten(1)
