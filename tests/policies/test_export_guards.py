import numpy as np
from gymnasium import spaces
from torch import nn

from rlweave.policies import TD3Policy
from tests.policies.test_export import LOPSIDED, exported, make


class UnitLength(nn.Module):
    def forward(self, x):
        return x / (x.norm(dim=1, keepdim=True) + 1e-8)


def test_a_small_number_that_guards_a_division_is_exported(tmp_path):
    policy = make(TD3Policy, spaces.Box(-1, 1, (3,)), LOPSIDED, encoder=UnitLength())
    given = exported(policy, tmp_path)({"obs": np.zeros((1, 3), np.float32)})
    np.testing.assert_allclose(given["action"][0], policy.act(np.zeros(3)), atol=1e-4)
