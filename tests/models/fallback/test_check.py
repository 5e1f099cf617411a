"""What the check at load refuses, and what it finds out. No weights are needed."""

import pytest
import torch
from transformers.models.olmo2 import modeling_olmo2

from baton.models.fallback.check import check_model
from baton.models.registry import load_spec
from baton.proto.errors import SetupError
from tests.models.fallback.support import config_of


@pytest.fixture
def check(tmp_path):
    def check(model_type, ranks=1, **overrides):
        config_of(model_type, **overrides).save_pretrained(tmp_path)
        spec = load_spec(tmp_path, "transformers")
        return check_model(spec, spec.default_context, ranks)

    return check


@pytest.mark.parametrize(
    ("model_type", "overrides", "cause"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of the type 'conv'"),
        ("diffllama", {}, "2 layers make 4 calls of AttentionInterface"),
        ("doge", {}, "it computes with the attention mask itself"),
        ("gpt_oss", {"num_local_experts": 4}, "its experts have biases"),
        ("camembert", {}, "neither causal nor a causal sliding window"),
        ("bart", {}, "it is an encoder-decoder"),
    ],
)
def test_what_cannot_run_rightly_is_refused_by_name(check, model_type, overrides, cause):
    with pytest.raises(SetupError, match=f"'{model_type}' is not supported .*{cause}"):
        check(model_type, **overrides)


def by_row(forward):
    return lambda self, x, position_ids: forward(self, x, torch.arange(x.shape[1])[None])


def by_longest(forward):
    return lambda self, x, position_ids: forward(self, x, position_ids / position_ids.max())


def shifted(forward):
    return lambda self, x: forward(self, x + 0.1 * torch.nn.functional.pad(x, (0, 0, 1, -1)))


def sharper(attend):
    return lambda *args, scaling, **kwargs: attend(*args, scaling=1.1 * scaling, **kwargs)


@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [
        (modeling_olmo2.Olmo2RotaryEmbedding, "forward", by_row),
        (modeling_olmo2.Olmo2RotaryEmbedding, "forward", by_longest),
        (modeling_olmo2.Olmo2MLP, "forward", shifted),
        (modeling_olmo2, "eager_attention_forward", sharper),
    ],
)
def test_code_that_packing_would_change_is_refused(check, monkeypatch, owner, name, change):
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    with pytest.raises(SetupError, match="other logits with Baton's attention"):
        check("olmo2")


def test_windows_are_read_from_the_masks(check):
    assert [kv.window for kv in check("exaone4", sliding_window=300).attention] == [300, 0]


def test_a_block_is_split_only_if_its_ranks_add_up(check, monkeypatch):
    def split(model_type):
        return {block.rpartition(".")[2] for block in check(model_type, ranks=3).split_blocks}

    def with_a_norm(self, x):
        return self.down_proj(torch.nn.functional.normalize(self.up_proj(x), dim=-1))

    assert split("exaone4") == {"self_attn", "mlp"}
    assert split("cohere") == split("olmo2") == {"mlp"}
    monkeypatch.setattr(modeling_olmo2.Olmo2MLP, "forward", with_a_norm)
    assert split("olmo2") == set()
