"""What PPO logs about its updates, and how it holds their KL divergence in check."""

import math

import pytest
import torch
from gymnasium.spaces import Discrete
from pytest import approx

from rlweave import OnlineRLContext, Task
from rlweave.cli import main
from rlweave.envs import make_env
from rlweave.framework import ConfigError, as_batch
from rlweave.middleware import collector, epochs, gae_estimator, trainer
from rlweave.policies import PPOPolicy
from rlweave.policies.algorithms.ppo import adapted_rate
from rlweave.testing import FakePolicy
from tests.policies.cases import make_policy
from tests.policies.test_updates import ROLLED_OUT, STATES, give
from tests.runs import assert_same_run, logged, tiny_config, train

KL = (0.5 - 1 - math.log(0.5) + 1.5 - 1 - math.log(1.5)) / 2


def at_known_ratios(**options):
    policy = PPOPolicy(STATES, Discrete(2), hidden_sizes=(), **options)
    give(policy.actor, 0.0, math.log(3))  # 0.5 and 1.5
    return policy


@pytest.mark.parametrize(
    ("log_probs", "weight", "expected"),
    [([0.5, 0.5], [1, 1], 1), ([0.25, 0.5], [1, 1], 0.5), ([0.25, 0.5], [1, 0], 0)],
)
def test_the_clip_fraction_counts_real_rows(log_probs, weight, expected):
    output = ROLLED_OUT["inference_output"] | {"log_prob": torch.tensor(log_probs).log()}
    batch = ROLLED_OUT | {"inference_output": output, "weight": torch.tensor(weight).float()}
    assert at_known_ratios().learn(batch).clip_fraction == expected


def test_explained_variance_is_of_the_whole_rollouts_real_steps():
    class Critic:
        gamma = 0.9

        def values(self, data):
            return torch.tensor([[1.0], [1.0], [4.0], [99.0]]), torch.zeros(4, 1)

    ended, reward = torch.ones(4, 1, dtype=torch.bool), torch.tensor([[0.0], [2.0], [4.0], [9.0]])
    data = {"reward": reward, "terminated": ended, "truncated": ~ended, "valid": reward < 9}
    gae_estimator(Critic())(ctx := OnlineRLContext(trajectories=as_batch(data)))
    assert ctx.metrics.summary()["train/explained_variance"].mean == approx(1 - 2 / 8)


@pytest.mark.parametrize(("target", "stops"), [(KL / 1.4, False), (KL / 1.6, True)])
def test_the_kl_may_pass_its_target_by_half(target, stops):
    assert at_known_ratios(target_kl=target).learn(ROLLED_OUT).stop_epochs == stops


@pytest.mark.parametrize(("target", "updates"), [(1e-9, 2), (1e9, 12)])
def test_target_kl_ends_each_rollouts_epochs(target, updates):
    policy = make_policy("ppo", target_kl=target, learning_rate=0.01)
    second = trainer(FakePolicy(), name="second", counts=False)
    with Task(OnlineRLContext()) as task:
        task.use(collector(policy, make_env("Pendulum-v1"), steps=32), gae_estimator(policy))
        task.use(epochs(trainer(policy), second, times=3, batch_size=8))
        assert task.run(max_iterations=2).train_iter == 2 * updates


@pytest.mark.parametrize(("wanted", "factor"), [(KL / 2.1, 1 / 1.5), (KL, 1), (KL * 2.1, 1.5)])
def test_the_rate_adapts_to_the_kl(wanted, factor):
    policy = at_known_ratios(adaptive_kl=wanted, learning_rate=1e-3)
    rates = [policy.learn(ROLLED_OUT).learning_rate.item() for _ in range(2)]
    assert rates == approx([1e-3, 1e-3 * factor])
    with pytest.raises(ConfigError, match="remove the rate's schedule"):
        policy.learn(ROLLED_OUT, learning_rate=0.1)


def test_the_adapted_rate_keeps_its_bounds():
    assert [adapted_rate(9e-3, 0.1, 1), adapted_rate(1.1e-5, 9, 1)] == [1e-2, 1e-5]
    assert [adapted_rate(0.1, 0.1, 1), adapted_rate(1e-6, 9, 1)] == [0.1, 1e-6]


def test_a_run_with_both_resumes_exactly(tmp_path):
    config = tiny_config("ppo", policy={"adaptive_kl": 1e-3, "target_kl": 2e-3})
    whole = train(config.merged({"max_env_steps": 260}), tmp_path / "whole")
    parts = train(config.merged({"max_env_steps": 130}), tmp_path / "parts")
    assert main(["resume", str(parts), "--max-env-steps", "260"]) == 0
    assert_same_run(whole, parts)
    rows = logged(whole)
    assert len({row["train/learning_rate"] for row in rows}) > 2
    assert {"train/clip_fraction", "train/explained_variance"} <= rows[-1].keys()
