import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

from rlweave.framework import RlweaveWarning
from rlweave.policies import DQNPolicy, PPOPolicy, TD3Policy


def test_a_users_module_may_read_python_state():
    class Gain(nn.Module):
        gain = 0.0

        def forward(self, x):
            return x * self.gain

    policy = TD3Policy(Box(-1, 1, (1,)), Box(-1, 1, (1,)), actor=(actor := Gain()))
    assert policy.act([0.5]) == 0
    actor.gain = 100.0
    assert policy.act([0.5]) == 1


def test_weights_that_are_given_new_memory_are_noticed():
    policy = TD3Policy(Box(-1, 1, (1,)), Box(-1, 1, (1,)), hidden_sizes=())
    policy.act([0.0])
    nn.utils.vector_to_parameters(torch.tensor([0.0, -100.0]), policy.actor.parameters())
    assert policy.act([0.0]) == -1


def test_act_takes_a_mask_and_warns_without_one():
    policy = DQNPolicy(Discrete(2), Discrete(3), hidden_sizes=())
    policy.collect(np.array([0]), action_mask=np.ones((1, 3), bool))
    assert [policy.act(0, action_mask=mask) for mask in np.eye(3)] == [0, 1, 2]
    with pytest.warns(RlweaveWarning, match="learned with masks"):
        policy.act(0)


def test_act_remembers_until_it_is_reset():
    policy = PPOPolicy(Box(-1, 1, (1,)), Box(-1, 1, (1,)), lstm_size=4)
    first, second = policy.act([1.0]), policy.act([1.0])
    policy.reset()
    assert first != second
    assert policy.act([1.0]) == first


@pytest.mark.parametrize("shape", [(1,), (5,), (5, 3), (1, 3)])
def test_next_values_are_reused_only_where_the_observation_is_the_same(shape):
    policy = PPOPolicy(Dict(a=Box(-9, 9, (2,)), b=Discrete(3)), Discrete(2), hidden_sizes=(4,))
    obs = {"a": policy.normal(*shape, 2), "b": torch.zeros(shape, dtype=torch.int64)}
    later = {key: x.roll(-1, 0) for key, x in reversed(obs.items())}  # in another order
    later["b"][0] = 2  # as a relabelling middleware might
    later["a"][-1] += 1
    _, got = policy.values({"obs": obs, "next_obs": later, "reward": torch.zeros(shape)})
    alone, _ = policy.values({"obs": later, "next_obs": obs, "reward": torch.zeros(shape)})
    torch.testing.assert_close(got, alone)
