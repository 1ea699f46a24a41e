import numpy as np
import torch
from gymnasium.spaces import Box

from rlweave.data import ReplayBuffer
from rlweave.framework import as_batch
from rlweave.middleware.restart import buffer_clearer, first_state_pusher, policy_restarter
from rlweave.policies import SACPolicy
from rlweave.testing import check_middleware
from tests.runs import differences


def trained(seed):
    policy = SACPolicy(Box(-1.0, 1.0, (2,)), Box(-1.0, 1.0, (1,)), hidden_sizes=(4,), seed=seed)
    obs, ones = torch.rand(5, 2, generator=torch.Generator().manual_seed(seed)), torch.ones(5)
    fields = {"obs": obs, "next_obs": obs, "action": obs[:, :1], "reward": ones}
    policy.learn(as_batch({**fields, "terminated": ones < 0}))
    return policy


def is_reset(policy):
    optimizers = policy.actor_optimizer, policy.critic_optimizer
    return not any(o.step or o.torch_optimizer.state for o in optimizers)


def test_a_restart_takes_the_sources_networks_and_targets_as_copies():
    policy, source = trained(0), trained(1)
    assert any("target_critic" in key for key in differences(policy.weights(), source.weights()))
    check_middleware(policy_restarter(policy, source))
    assert not differences(policy.weights(), source.weights())
    assert (is_reset(policy), is_reset(source)) == (True, False)
    next(policy.critic.parameters()).data.add_(1)
    assert len(differences(policy.weights(), source.weights())) == 1


def test_without_a_source_only_the_optimisers_restart():
    policy = trained(0)
    check_middleware(policy_restarter(policy))
    assert is_reset(policy)
    assert not differences(policy.weights(), trained(0).weights())


def test_first_states_are_kept_until_the_buffer_is_cleared():
    buffer = ReplayBuffer(9)
    step = first_state_pusher(buffer)
    trajectories = {
        "obs": {"x": np.array([[1, 2], [3, 4], [5, 6]])},
        "episode_step": np.array([[0, 7], [1, 0], [2, 0]]),
        "valid": np.array([[True, True], [True, False], [True, True]]),  # 4 is a phantom step
    }
    check_middleware(step, trajectories=trajectories)
    for steps in ([0, 1], [4, 5]):
        episode = as_batch({"obs": {"x": np.array([8, 9])}, "episode_step": np.array(steps)})
        check_middleware(step, episodes=[episode])
    check_middleware(step, episodes=[])
    assert buffer[:].obs.x.tolist() == [1, 6, 8]
    check_middleware(buffer_clearer(buffer))
    assert len(buffer) == 0
