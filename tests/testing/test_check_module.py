"""`check_policy` catches a policy that does not behave as a torch module should."""

import numpy as np
import pytest
import torch
from torch import nn

from rlweave.policies import DQNPolicy, PPOPolicy
from rlweave.testing import CheckError, check_policy


def layers():
    return nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.1))


def failed_rules(make_policy):
    """The probes get too few updates to pass, and are not the point here."""
    with pytest.raises(CheckError) as caught:
        check_policy(
            make_policy, actions="box" if make_policy is not stock_dqn else None, max_train_iters=1
        )
    rules = caught.value.report.results[-5:]
    assert [r.probe for r in rules] == ["EvalMode", "Frozen", "NewWeights", "FirstRatio", "Resume"]
    return {r.probe for r in rules if r.status == "failed"}, {
        r.probe for r in rules if r.status == "passed"
    }


def stock_dqn(*spaces):
    return DQNPolicy(*spaces, encoder=layers(), hidden_sizes=(4,))


def test_stock_policies_keep_the_rules_around_a_users_layers():
    assert failed_rules(stock_dqn) == (set(), {"EvalMode", "Frozen", "NewWeights", "Resume"})
    failed, passed = failed_rules(lambda *spaces: PPOPolicy(*spaces, encoder=layers()))
    assert not failed and len(passed) == 5


class Plain(nn.Module):
    """A bare module that keeps the rules, but for the one that it is told to break."""

    gamma, reads = 0.9, ("advantage",)

    def __init__(self, fault):
        super().__init__()
        self.fault, self.norm = fault, nn.BatchNorm1d(2)
        self.net = nn.Sequential(self.norm, nn.Linear(2, 1))
        self.optimizer = torch.optim.SGD(self.parameters(), 0.1, 0.9 * (fault == "momentum"))
        self.cached = [self.net[1].weight]
        self.eval()

    @torch.no_grad()
    def collect(self, obs, deterministic=False):
        if self.fault == "acts in training mode" and deterministic and len(obs) > 1:
            self.train()
        action = self.net(obs) + (self.cached[0].sum() if self.fault == "stale" else 0)
        self.eval()
        return action, {}

    def learn(self, batch):
        self.train(self.fault == "learns in training mode")
        noise = np.random.rand() if self.fault == "global generator" else 0
        self.optimizer.zero_grad()
        (self.net(batch["obs"]) - 1 + noise).square().mean().backward()
        self.optimizer.step()
        self.eval()


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (None, set()),
        ("acts in training mode", {"EvalMode"}),
        ("learns in training mode", {"Frozen", "FirstRatio"}),
        ("stale", {"NewWeights"}),
        ("momentum", {"Resume"}),
        ("global generator", {"Resume"}),
    ],
)
def test_each_fault_fails_its_own_rule(fault, expected):
    assert failed_rules(lambda *spaces: Plain(fault))[0] == expected
