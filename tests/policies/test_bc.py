import math

import gymnasium as gym
import numpy as np
import pytest
import torch

from rlweave.framework import as_batch
from rlweave.policies.algorithms.bc import BCPolicy
from tests.datasets import LINE, PUSH
from tests.runs import differences

HYBRID = gym.spaces.Tuple([gym.spaces.Discrete(3, start=5), gym.spaces.Box(10, 30, (1,))])


def test_the_loss_is_the_negative_log_likelihood():
    policy = BCPolicy(LINE, HYBRID, hidden_sizes=(), normalize_observations=False)
    action = {"0": np.array([5, 7]), "1": np.float32([[30], [20]])}
    loss = policy.learn(as_batch({"obs": np.zeros((2, 2), np.float32), "action": action})).loss
    # Even choices, and a standard normal at the scaled actions 1 and 0.
    assert loss.item() == pytest.approx(math.log(3) + math.log(2 * math.pi) / 2 + 0.25)


def test_it_copies_choices_and_numbers_in_the_environments_units():
    side = np.random.default_rng(0).choice([-1, 1], 64)
    obs = np.float32(np.stack([1000 + side, 0 * side], 1))
    action = {"0": 6 + side, "1": np.float32(22 + 5 * side[:, None])}
    policy = BCPolicy(LINE, HYBRID, hidden_sizes=(8,), learning_rate=0.02)
    policy.fit_normalizer(obs)
    for _ in range(80):
        policy.learn(as_batch({"obs": obs, "action": action}))
    for seen, choice, number in (([999, 0], 5, 17), ([1001, 0], 7, 27)):
        assert policy.act(seen) == (choice, pytest.approx([number], abs=0.5))


def test_actions_that_never_vary_leave_the_loss_bounded():
    options = {"hidden_sizes": (), "normalize_observations": False, "learning_rate": 1.0}
    policy = BCPolicy(LINE, PUSH, **options)
    for _ in range(20):
        loss = policy.learn(as_batch({"obs": torch.zeros(4, 2), "action": torch.zeros(4, 1)})).loss
    assert loss.item() == pytest.approx(math.log(2 * math.pi) / 2 - 5)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::rlweave.framework.RlweaveWarning")
def test_the_compiled_update_agrees():
    obs = torch.linspace(-1, 1, 8).view(4, 2)
    batch = as_batch(
        {"obs": obs, "action": {"0": torch.tensor([5, 6, 7, 5]), "1": 20 + obs[:, :1]}}
    )
    options = {"hidden_sizes": (8,), "normalize_observations": False, "initial_log_std": -6}
    eager, compiled = (BCPolicy(LINE, HYBRID, compile=on, **options) for on in (False, True))
    start = {key: x.clone() for key, x in eager.weights().items()}
    for _ in range(3):
        eager.learn(batch), compiled.learn(batch)
    assert differences(start, compiled.weights())
    torch.testing.assert_close(compiled.weights(), eager.weights(), atol=1e-4, rtol=1e-4)
