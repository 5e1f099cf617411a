"""Routing against a rule written out for one token at a time."""

import pytest
import torch

from baton.kernels.experts import routing
from baton.kernels.experts.routing import Router
from tests.kernels.support import assert_close, randn

ROUTERS = {
    "softmax": (7, Router(3, False)),
    "sigmoid": (16, Router(1, False, sigmoid=True)),
    "best of each group": (15, Router(4, False, groups=5, top_groups=2)),
    "DeepSeek V3": (256, Router(8, True, True, True, 8, 4, 2, True)),
    "best two of ragged groups": (18, Router(3, True, True, True, 3, 1, 2)),
}


def expected_shares(logits, router):
    scores = (logits.sigmoid() if router.sigmoid else logits.softmax(0)).tolist()
    biases = [0] * len(scores) if router.selection_bias is None else router.selection_bias.tolist()
    ranked = sorted(range(len(scores)), key=lambda e: -scores[e] - biases[e])
    size = len(scores) // router.groups
    groups = [[e for e in ranked if e // size == group] for group in range(router.groups)]
    groups.sort(key=lambda group: -sum(scores[e] + biases[e] for e in group[: router.group_top_k]))
    allowed = {e for group in groups[: router.top_groups] for e in group}
    chosen = [e for e in ranked if e in allowed][: router.top_k]
    total = sum(scores[e] for e in chosen) if router.renormalize else 1
    shares = logits.new_tensor([s / total * (e in chosen) for e, s in enumerate(scores)])
    return shares if router.scales is None else shares * router.scales


@pytest.fixture(params=["torch", "triton"])
def route(request):
    if request.param == "torch":
        return routing.route
    request.getfixturevalue("triton_twins")
    from baton.kernels.experts import routing_triton

    def in_triton(logits, router):
        choices, shares, *_ = routing_triton.route(logits, router, 0, 1)
        return choices.view(len(logits), -1).long(), shares.view(len(logits), -1)

    return in_triton


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of NaNs
@pytest.mark.parametrize("name", ROUTERS)
def test_shares_and_that_even_garbage_chooses_different_experts(route, name):
    every, router = ROUTERS[name]
    # The bias makes scores negative too.
    bias, scales = router.selection_bias and randn(every) / 4 - 0.8, router.scales and randn(every)
    router, logits = router._replace(selection_bias=bias, scales=scales), randn(8, every) * 2
    logits[-3], logits[-2], logits[-1] = torch.nan, torch.inf, -torch.inf
    chosen, shares = route(logits, router)
    exact = torch.stack([expected_shares(row.double(), router) for row in logits[:-3]])
    assert_close(torch.zeros_like(logits).scatter_(1, chosen, shares)[:-3], exact)
    assert all(len(set(row) & set(range(every))) == router.top_k for row in chosen.tolist())
