"""The router's product in a 16-bit model, against float64."""

import pytest
import torch
from safetensors.torch import save_file

from baton.kernels.backend import torch_kernels
from baton.models.layers.loader import Loader
from baton.models.loading.sources import CheckpointWeights
from baton.models.mlp.router import Float32Linear
from baton.models.parallel import Shard
from tests.engine.support import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32], ids=str)
def test_neither_weights_nor_logits_are_rounded(tmp_path, stored, device):
    torch.manual_seed(0)
    weight, x = torch.randn(12, 64).to(stored), torch.randn(5, 64).bfloat16()
    save_file({"gate.weight": weight}, tmp_path / "model.safetensors")
    weights = CheckpointWeights(tmp_path, torch.device(device), torch.bfloat16)
    router = Float32Linear(Loader(weights, torch_kernels(), Shard()), "gate", 64, 12)
    exact = (x.double() @ weight.double().T).float()
    torch.testing.assert_close(router(x.to(device), None).cpu(), exact, atol=1e-4, rtol=0)
