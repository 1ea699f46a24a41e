import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rlweave.policies import PolicyOptions
from rlweave.policies.core.optimizer import Dial, Optimizer, Target

CPU = torch.device("cpu")


@pytest.mark.parametrize("clip", [{}, {"max_grad_norm": 0.1}, {"max_grad_value": 0.01}])
@pytest.mark.parametrize(("kind", "fused"), [("adam", True), ("adam", False), ("radam", False)])
def test_steps_equal_torchs(kind, fused, clip):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
    theirs = copy.deepcopy(ours)
    optimizer = Optimizer(ours.parameters(), PolicyOptions(optimizer=kind, **clip), Dial(0.01, CPU))
    optimizer._can_fuse = fused
    known = {"adam": torch.optim.Adam, "radam": torch.optim.RAdam}[kind](theirs.parameters(), 0.01)
    for x in torch.randn(12, 5, 3):  # RAdam turns adaptive at step 6
        norm = optimizer.minimize(ours(x).square().sum())
        known.zero_grad()
        theirs(x).square().sum().backward()
        nn.utils.clip_grad_value_(theirs.parameters(), clip.get("max_grad_value", 1e9))
        expected = nn.utils.clip_grad_norm_(theirs.parameters(), clip.get("max_grad_norm", 1e9))
        known.step()
        assert_close(norm, expected)
    assert_close(ours.state_dict(), theirs.state_dict())


def test_frozen_and_unused_parameters_stay_put():
    used, unused = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    frozen = nn.Parameter(torch.ones(2), requires_grad=False)
    Optimizer([used, unused, frozen], PolicyOptions(), Dial(0.5, CPU)).minimize(used @ frozen)
    assert_close(torch.stack([used, unused, frozen]), torch.tensor([[0.5, 0.5], [1, 1], [1, 1]]))


def test_a_hook_that_edits_a_gradient_in_place_affects_one_step_only():
    weight = nn.Parameter(torch.ones(4))
    optimizer = Optimizer([weight], PolicyOptions(), Dial(0.5, CPU))
    for _ in range(3):
        (loss := weight.sum()).register_hook(lambda grad: grad.mul_(0.5))
        assert optimizer.minimize(loss) == 1
    assert optimizer.step == 3


def test_a_target_closes_its_share_of_the_gap():
    network = nn.Linear(1, 1)
    nn.init.zeros_(network.weight)
    target = Target(network, CPU)
    nn.init.constant_(network.weight, 8.0)
    for rate, expected in [(0.0, 0.0), (0.25, 2.0), (1.0, 8.0)]:
        target.rate.set(rate)
        target.follow()
        assert target.network.weight.item() == expected
