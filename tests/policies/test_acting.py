"""The NumPy and C forms of acting are the torch form."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import nn
from torch.testing import assert_close

from rlweave.framework import RlweaveWarning
from rlweave.framework.batch import as_arrays, as_batch, as_dict
from rlweave.framework.tree import map_leaves
from rlweave.policies import DQNPolicy, PGPolicy, PPOPolicy, SACPolicy, TD3Policy
from rlweave.policies.accel.lowering import lower

MIXED = Dict(a=Box(-9, 9, (2, 3)), b=Discrete(4, start=-1), c=MultiDiscrete([2, 3]))
MIXED["d"] = Tuple([MultiBinary(3), Box(0, 9, (), np.int32)])
HYBRID = Tuple([MultiDiscrete([2, 3], start=[-1, 4]), Box(-np.inf, 3, (2,))])
PUSH = Box(np.float32([0, -100]), np.float32([1, 50]))


@pytest.mark.parametrize(
    ("kind", "actions", "options"),
    [
        (PGPolicy, Discrete(3), {"activation": "elu"}),
        (PPOPolicy, HYBRID, {"lstm_size": 5, "normalize_observations": True}),
        (DQNPolicy, Discrete(5, start=2), {"dueling": True}),
        (TD3Policy, PUSH, {"activation": "silu"}),
        (TD3Policy, Box(-3, 1, (2, 2)), {}),
        (SACPolicy, PUSH, {"normalize_observations": True}),
    ],
)
@pytest.mark.parametrize("in_c", [False, True])
def test_the_recording_holds_for_other_inputs_and_later_weights(kind, actions, options, in_c):
    policy, rng = kind(MIXED, actions, hidden_sizes=(8,), **options), np.random.default_rng(0)

    def inputs():
        mask = torch.from_numpy(rng.random((7, policy.layout.logits)) < 0.8)
        mask[:, ::2] = True
        return (
            as_dict(as_batch(policy.observations.sample(rng, 7, None))),
            policy.normal(7, policy.noise_size),
            mask if policy.layout.logits else None,
            policy.normal(7, policy.state_size) if policy.state_size else None,
        )

    lowered = lower(policy.choose, inputs(), in_c=in_c)
    assert lowered.is_native == (in_c and "activation" not in options)  # ELU and SiLU stay NumPy
    with torch.no_grad():
        for weight in policy.parameters():
            weight.add_(policy.normal(*weight.shape) * 0.1) if weight.dim() else None
        given = inputs()
        expected = policy.choose(*given)
    got = lowered.run(*[x if x is None else as_arrays(x) for x in given])
    got = [x if x is None else map_leaves(torch.from_numpy, x) for x in got]
    assert_close(got, list(expected), atol=1e-4, rtol=1e-5)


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


@pytest.mark.parametrize("in_c", [False, True])
def test_a_computed_index_is_computed_again_at_each_call(in_c):
    table = torch.tensor([[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]])

    def select(x):
        return table.index_select(0, x.argmax(1)), (x >= 1.0) & (x < 2.0)

    def subscript(x):
        return (table[x.argmax(1)],)

    first, later = torch.eye(3)[:2], np.float32([[0, 1, 2], [1, 0, 0]])
    rows, between = lower(select, [first], in_c=in_c).run(later)
    assert between.tolist() == [[False, True, False], [True, False, False]]
    for got in (rows, lower(subscript, [first], in_c=in_c).run(later)[0]):
        assert got.tolist() == [[4, 5], [0, 1]]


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
