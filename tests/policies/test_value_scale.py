import math

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from pytest import approx

from rlweave.framework import map_leaves
from rlweave.policies import DQNPolicy, PPOPolicy, PQNPolicy, SACPolicy

T, LINE = torch.tensor, Box(-1, 1, (1,))


def fitted(batch, kind=DQNPolicy, actions=None, **options):
    scale = kind(LINE, actions or Discrete(2), hidden_sizes=(), **options).value_scale
    scale.fit(batch)
    return scale


def test_without_ends_the_offset_is_the_value_of_the_mean_reward():
    batch = {"reward": T([7.0, 13.0]), "terminated": T([False, False])}
    scale = fitted(batch, gamma=0.8)
    assert (scale.offset, scale.unit) == approx((10 / 0.2, 3 / math.sqrt(1 - 0.8**2)))
    assert scale.rewards(batch).tolist() == approx([-0.6, 0.6], abs=1e-6)


def test_a_target_in_the_critics_units_is_the_true_target():
    batch = {
        "reward": T([[1.0, 2.0], [5.0, 0.0], [-3.0, 4.0]]),
        "steps": T([2, 1, 2]),
        "terminated": T([False, True, True]),
    }
    scale = fitted(batch, SACPolicy, LINE, gamma=0.5, reward_scale=3)
    target = scale.rewards(batch) @ T([1, 0.5]) + T([0.25, 0, 0]) * scale.normalized(T(8.0))
    assert scale(target).tolist() == approx([1 + 1 + 2, 5, -1], abs=1e-5)


def test_returns_are_standardised_without_their_padding():
    scale = fitted({"returns": T([10.0, 30.0, 999.0]), "weight": T([1.0, 1, 0])}, PPOPolicy)
    assert scale.normalized(T([10.0, 30.0])).tolist() == [-1, 1]


def test_pqn_keeps_its_scale_when_returns_stop_varying_and_follows_a_wider_spread():
    policy = PQNPolicy(LINE, Discrete(2), hidden_sizes=())

    def scale_after(*returns):
        obs, action = torch.zeros(2, 1), T([0, 1])
        policy.learn({"obs": obs, "action": action, "returns": T(returns)})
        return float(policy.value_scale.offset), float(policy.value_scale.unit)

    assert scale_after(10.0, 30.0) == (20, 10)
    assert scale_after(24.0, 24.0) == (20, 10)
    assert scale_after(-38.0, 82.0) == approx((22, math.sqrt((100 + 4 + 3600) / 3)))


def test_a_rare_reward_stays_small_however_rare_it_is():
    returns = torch.zeros(100_000).index_fill(0, T([0]), 1e-3)
    assert fitted({"returns": returns}, PPOPolicy).normalized(returns).max() == approx(10, rel=0.01)


@pytest.mark.parametrize("gamma", [0.99, 1.0])
@pytest.mark.parametrize("reward", [0.0, 0.1])
def test_rewards_that_never_vary_give_finite_targets(reward, gamma):
    batch = {"reward": torch.full((4,), reward), "terminated": torch.zeros(4, dtype=torch.bool)}
    assert fitted(batch, gamma=gamma).rewards(batch).abs().max() < 0.05


def test_it_follows_rewards_that_change():
    scale = fitted({"returns": T([1.0, 3.0])}, PPOPolicy)
    scale.fit({"returns": T([5.0, 7.0])})
    assert scale.offset == 4


@pytest.mark.parametrize(
    ("advantage", "copies", "wanted"), [(8, 1, 1), (0.5, 64, 0.25), (0.5, 256, 0.5)]
)
def test_ppo_does_not_blow_up_small_advantages(advantage, copies, wanted):
    policy, obs = PPOPolicy(LINE, Discrete(2), hidden_sizes=()), torch.zeros(2, 1)
    collected = {"choice": T([[0], [1]]), "log_prob": T([0.5, 1.0]).log()}  # ratios of 1 and ½
    batch = {"obs": obs, "inference_output": collected, "returns": T([10.0, 30.0])}
    batch["advantage"] = T([-1.0, 1.0]) * advantage
    output = policy.learn(map_leaves(lambda x: x.repeat_interleave(copies, 0), batch))
    assert output.policy_loss.item() == approx(wanted / 4, rel=1e-5)
