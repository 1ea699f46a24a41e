import math

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, MultiDiscrete
from torch import distributions as reference
from torch.testing import assert_close

from rlweave.envs.spaces import Codec
from rlweave.policies import PPOPolicy
from rlweave.policies.nn.actions import ActionLayout
from rlweave.policies.nn.distributions import ActionDistribution, squashed_normal

HYBRID = Dict(pick=MultiDiscrete([2, 3], start=[-1, 5]), push=Box(0, 10, (2,)))


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_a_masked_hybrid_distribution_equals_torchs():
    output, log_std = randn(6, 7), randn(2)
    mask = torch.tensor([True, True, True, False, True]).expand(6, 5)
    layout = ActionLayout(Codec(HYBRID, is_action=True))
    ours = ActionDistribution(layout, output, log_std, mask)
    sample = ours.sample(randn(6, 7) * 3)
    first = reference.Categorical(logits=output[:, :2])
    second = reference.Categorical(logits=output[:, [2, 4]])
    normal = reference.Normal(output[:, 5:], log_std.exp())
    choice = sample["choice"]
    assert 1 not in choice[:, 1]
    assert_close(
        ours.log_prob(sample),
        first.log_prob(choice[:, 0])
        + second.log_prob(choice[:, 1] // 2)
        + normal.log_prob(sample["real"]).sum(1),
    )
    assert_close(ours.entropy(), first.entropy() + second.entropy() + normal.entropy().sum(1))


def test_samples_come_at_the_distributions_rates():
    policy = PPOPolicy(Box(0, 1, (1,)), HYBRID, hidden_sizes=(), initial_log_std=-2.0)
    with torch.no_grad():
        policy.actor[0].bias.copy_(torch.tensor([1, 3, 1, 2, 7, 1, 1]).log())
    action, _ = policy.collect(torch.zeros(20_000, 1))
    assert_close((action.pick[:, 0] == 0).float().mean().item(), 0.75, atol=0.01, rtol=0)
    rates = np.bincount(action.pick[:, 1] - 5) / 20_000
    np.testing.assert_allclose(rates, [0.1, 0.2, 0.7], atol=0.01)
    assert_close(action.push.mean().item(), 5.0, atol=0.02, rtol=0)
    assert_close(action.push.std().item(), 5 * float(np.exp(-2)), atol=0.02, rtol=0)


def test_the_squashed_normal_equals_torchs_and_stays_finite():
    mean, log_std, noise = randn(3, 5, 2).double()
    action, log_prob = squashed_normal(mean, log_std, noise)
    normal = reference.Normal(mean, log_std.exp())
    squashed = reference.TransformedDistribution(normal, reference.TanhTransform())
    assert_close(log_prob, squashed.log_prob(action).sum(1))
    for far in (mean + 50, mean - 50):
        raw = far + log_std.exp() * noise  # where 1 − tanh²x is 4·exp(−2|x|)
        expected = reference.Normal(far, log_std.exp()).log_prob(raw) - math.log(4) + 2 * raw.abs()
        found = squashed_normal(far.float(), log_std.float(), noise.float())[1]
        assert_close(found, expected.sum(1).float())
