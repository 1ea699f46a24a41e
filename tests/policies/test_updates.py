"""Each algorithm's whole loss, on networks whose outputs are set by hand."""

import math

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from pytest import approx
from torch import tensor

from rlweave.policies import DQNPolicy, PGPolicy, PPOPolicy, SACPolicy, TD3Policy
from tests.policies.cases import RAW, make_batch, make_policy

STATES, PUSH = Box(-1, 1, (1,)), Box(0, 4, (1,))
OBS = torch.zeros(2, 1)
REPLAYED = {
    "obs": OBS,
    "next_obs": OBS,
    "reward": tensor([1.0, 2.0]),
    "terminated": tensor([False, True]),
}
ROLLED_OUT = {
    "obs": OBS,
    "inference_output": {"choice": tensor([[0], [1]]), "log_prob": tensor([0.5, 0.5]).log()},
    "advantage": tensor([1.0, 2.0]),
    "returns": tensor([1.0, -4.0]),
}
ENTROPY = -(0.25 * math.log(0.25) + 0.75 * math.log(0.75))


@torch.no_grad()
def give(network, *outputs, slope=0.0):
    """Make a one-layer network return `outputs`, plus `slope` times its last input."""
    weight, bias = network.parameters()
    weight.zero_()[:, -1] = slope
    bias.copy_(tensor(outputs))


def test_pg():
    policy = PGPolicy(STATES, Discrete(2), hidden_sizes=(), **RAW)
    give(policy.actor, 0.0, math.log(3))
    output = policy.learn(ROLLED_OUT)
    expected = -(math.log(0.25) + 2 * math.log(0.75)) / 2
    assert output.policy_loss.item() == approx(expected)
    assert output.loss.item() == approx(expected - 0.01 * ENTROPY)
    assert (output.max_abs_return.item(), output.learning_rate.item()) == approx((4.0, 1e-3))


def test_ppo():
    policy = PPOPolicy(STATES, Discrete(2), hidden_sizes=(), normalize_advantage=False, **RAW)
    give(policy.actor, 0.0, math.log(3))  # ratios 0.5 and 1.5
    give(policy.critic, -1.0)
    output = policy.learn(ROLLED_OUT, entropy_weight=0.1, clip_range=0.25)
    assert output.policy_loss.item() == approx(-(0.5 * 1 + 1.25 * 2) / 2)
    assert output.value_loss.item() == approx((4 + 9) / 2)
    assert output.loss.item() == approx(-1.5 + 0.5 * 6.5 - 0.1 * ENTROPY)


@pytest.mark.parametrize(
    ("double", "mask", "next_value"),
    [
        (False, None, 10.0),
        (False, [False, True], 6.0),
        (True, None, 6.0),
        (True, [True, False], 10.0),
    ],
)
def test_dqn(double, mask, next_value):
    policy = DQNPolicy(
        STATES, Discrete(2, start=5), hidden_sizes=(), gamma=0.5, double=double, huber=False, **RAW
    )
    give(policy.critic, 1.0, 3.0)
    give(policy.target, 10.0, 6.0)
    masks = {"next_action_mask": tensor([mask] * 2)} if mask else {}
    output = policy.learn({**REPLAYED, "action": tensor([5, 6]), **masks})
    errors = [0.5 * next_value, 1.0]
    assert output.priority.tolist() == errors
    assert output.loss.item() == (errors[0] ** 2 + 1) / 2


def test_dueling_values():
    policy = DQNPolicy(STATES, Discrete(2), hidden_sizes=(), dueling=True, **RAW)
    give(policy.critic, 10.0, 1.0, 3.0)
    assert policy.q_values(OBS).tolist() == [[9.0, 11.0]] * 2


def test_td3():
    options = {"gamma": 0.5, "target_noise": 0, "actor_period": 1, "critic_learning_rate": 0}
    policy = TD3Policy(STATES, PUSH, hidden_sizes=(), **RAW, **options)
    give(policy.actor, math.atanh(0.25))
    give(policy.target_actor, math.atanh(0.5))
    give(policy.critic.first, 1.0, slope=2.0)
    give(policy.critic.second, 0.0)
    give(policy.target_critic.network.first, 9.0)
    give(policy.target_critic.network.second, 4.0, slope=4.0)  # the lower: 6, so targets 4 and 2
    action = tensor([[4.0], [0.0]])  # 1 and -1 inside
    assert policy.q_values(OBS, action).tolist() == [[3.0, -1.0], [0.0, 0.0]]
    output = policy.learn({**REPLAYED, "action": action})
    assert output.critic_loss.item() == approx((1 + 9) / 2 + (16 + 4) / 2)
    assert output.actor_loss.item() == approx(-1.5)


def test_sac():
    options = {"gamma": 0.5, "temperature": 0.5, "reward_scale": 3.0, "critic_learning_rate": 0}
    policy = SACPolicy(STATES, PUSH, hidden_sizes=(), **RAW, **options)
    policy.normal = lambda *shape: torch.zeros(shape)
    give(policy.actor, math.atanh(0.5), -1.0)
    for critics, values in ((policy.critic, (1, 2)), (policy.target_critic.network, (9, 6))):
        give(critics.first, float(values[0]))
        give(critics.second, float(values[1]))
    log_prob = -0.5 * math.log(2 * math.pi) + 1 - math.log(0.75)
    target = 3 + 0.5 * (6 - 0.5 * log_prob)
    output = policy.learn({**REPLAYED, "action": OBS})
    squares = (target - 1) ** 2 + (target - 2) ** 2 + 25 + 16
    assert output.critic_loss.item() == approx(squares / 2)
    assert output.actor_loss.item() == approx(0.5 * log_prob - 1)
    assert policy.temperature() < 0.5  # the entropy, -0.37, is above its target, -1


@pytest.mark.parametrize(
    ("name", "options", "watched"),
    [
        ("dqn", {"target_period": 3}, "target"),
        ("sac", {"target_period": 3}, "target_critic"),
        ("td3", {"actor_period": 3}, "target_critic"),
        ("td3", {"actor_period": 3}, "actor"),
    ],
)
def test_periods_count_the_policys_own_updates(name, options, watched):
    policy, batch, moved = make_policy(name, **options), make_batch(name), []
    weight = next(getattr(policy, watched).parameters())
    for _ in range(6):
        before = weight.clone()
        policy.learn(batch)
        moved.append(not torch.equal(weight, before))
    assert moved == [False, False, True] * 2


def test_a_fixed_temperature_stays_and_can_be_scheduled():
    policy, batch = make_policy("sac", learn_temperature=False, temperature=0.25), make_batch("sac")
    seen = [policy.learn(batch, **kw).temperature.item() for kw in ({}, {"temperature": 2.0}, {})]
    assert seen == [0.25, 2.0, 0.25]
