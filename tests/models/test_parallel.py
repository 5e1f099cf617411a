"""How ranks divide a model."""

import pytest
import torch
from safetensors.torch import load_file

from baton.kernels.backend import kernels_for
from baton.models.decoder import Decoder
from baton.models.layers.loader import Loader
from baton.models.loading.sources import CheckpointWeights
from baton.models.parallel import Shard
from baton.models.registry import load_spec
from baton.proto.errors import SetupError


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (15, 5), (32, 8), (4, 2), (6, 6), (7, 1)])
def test_ranks_cover_each_query_head_once_and_hold_its_kv_head(heads, kv_heads):
    for size in range(1, heads + 1):
        parts = [Shard(rank, size).heads(heads, kv_heads) for rank in range(size)]
        assert [head for part in parts for head in part.query] == list(range(heads))
        for part in parts:
            assert sorted({head // (heads // kv_heads) for head in part.query}) == list(part.kv)
            assert len(part.query) % len(part.kv) == 0
    with pytest.raises(SetupError, match="too many"):
        Shard(0, heads + 1).heads(heads, kv_heads)


class CountedWeights(CheckpointWeights):
    """Counts how often each number of each matrix is taken from its file."""

    def __init__(self, folder):
        super().__init__(folder, torch.device("cpu"), torch.float32)
        self.reads = {}

    def _open(self, name, shape):
        stored = super()._open(name, shape)
        reads = self.reads.setdefault(name, torch.zeros(stored.get_shape()))

        class Counted:
            def __getitem__(self, index):
                reads[index] += 1
                return stored[index]

        return Counted()


def test_each_rank_reads_only_its_half_of_every_matrix(tiny_model):
    ranks = [CountedWeights(tiny_model) for _ in range(2)]
    for rank, weights in enumerate(ranks):
        load = Loader(weights, kernels_for(weights.device), Shard(rank, 2))
        Decoder(load, load_spec(tiny_model), context=1)
    stored = load_file(tiny_model / "model.safetensors")
    matrices = [name for name, tensor in stored.items() if tensor.ndim == 2]
    assert len(matrices) == 2 * 7 + 2
    for name in matrices:
        first, second = (weights.reads[name] for weights in ranks)
        assert (first + second == 1).all(), name
        assert abs(first.sum() - second.sum()) <= stored[name].shape[1], name  # an odd row
