"""Fault 69: the units of the observations or the rewards decide whether it learns."""

import re

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

from rlweave import OnlineRLContext, Task, repeat
from rlweave.cli import main
from rlweave.data import Demonstrations, ReplayBuffer, save_demonstrations
from rlweave.envs import make_env
from rlweave.middleware import collector, data_fetcher, data_pusher, epochs, gae_estimator, trainer
from rlweave.policies import BCPolicy, DQNPolicy, PPOPolicy, SACPolicy, TD3BCPolicy
from rlweave.testing import FakePolicy, run_middleware
from tests.faults.units import OTHERS, SAME, Drift, assert_same_learning, config_in
from tests.runs import train

EVERYWHERE = ["ppo", "dqn", "rainbow", "pqn", "sac", "td3", "tqc", "crossq"]
CASES = [
    *((recipe, kind) for recipe in EVERYWHERE for kind in ("gym", "tensor", "agents")),
    *[("pg", "gym"), ("pg", "tensor"), ("mappo", "agents")],
    *((recipe, "gym") for recipe in ("ppo-rnd", "safe-sac", "td3-vae", "hyar")),
]


@pytest.mark.parametrize(("recipe", "kind"), CASES)
def test_row_69_the_first_updates_are_the_same_in_any_units(recipe, kind, tmp_path):
    """Try: observations and rewards far larger and far smaller. Right: the same networks."""
    plain = train(config_in(SAME, recipe, kind), tmp_path / "plain")
    for k, units in enumerate(OTHERS):
        assert_same_learning(plain, train(config_in(units, recipe, kind), tmp_path / f"{k}"), units)


def recorded(units, folder):
    with make_env("tests.faults.units:Drift-v0", env_kwargs=units._asdict()) as env:
        played = run_middleware(collector(FakePolicy(), env, episodes=8, random_steps=10**6))
    spaces = env.observation_space, env.action_space
    save_demonstrations(Demonstrations(*spaces, played.episodes, ranks=range(8)), folder)
    return str(folder)


@pytest.mark.parametrize("recipe", ["bc", "iql", "td3-bc", "trex", "trex-sac"])
def test_row_69_the_same_holds_for_a_dataset(recipe, tmp_path):
    folders = [
        train(config_in(x, recipe, dataset=recorded(x, tmp_path / f"data{k}")), tmp_path / f"{k}")
        for k, x in enumerate([SAME, OTHERS[0]])
    ]
    assert_same_learning(*folders, OTHERS[0])


@pytest.mark.parametrize("units", OTHERS)
def test_row_69_and_for_a_hand_built_pipeline_with_networks_of_ones_own(units):
    def q_values(units):
        env, buffer = make_env(lambda: Drift(**units._asdict())), ReplayBuffer(100)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        policy = SACPolicy(env.observation_space, env.action_space, critic=critic)
        updates = repeat(data_fetcher(buffer, 16), trainer(policy), times=8)
        steps = collector(policy, env, steps=40, random_steps=40), data_pusher(buffer), updates
        Task(OnlineRLContext()).use(*steps).run(max_iterations=1)
        assert buffer[:].reward.mean() / units.rewards == pytest.approx(2, abs=0.5)  # raw
        return policy.q_values(buffer[:].obs, buffer[:].action) / units.rewards

    torch.testing.assert_close(q_values(units), q_values(SAME), rtol=1e-3, atol=0)


@pytest.mark.parametrize("top", [3, 255])
def test_row_69_small_codes_in_a_large_grid_are_told_apart(top):
    """Try: one cell of 1,024 says which action pays. Right: it is learned, whatever the codes."""
    grids = torch.ones(2, 32, 32, 1, dtype=torch.uint8)
    grids[:, 15, 15, 0] = torch.tensor([2, top])
    policy = DQNPolicy(Box(0, 255, (32, 32, 1), np.uint8), Discrete(2), hidden_sizes=())
    obs, action = grids[[0, 0, 1, 1]], torch.tensor([0, 1, 0, 1])
    batch = {"obs": obs, "next_obs": obs, "action": action, "reward": torch.eye(2).flatten()}
    for _ in range(150):
        policy.learn(batch | {"terminated": torch.ones(4, dtype=torch.bool)})
    torch.testing.assert_close(policy.q_values(grids), torch.eye(2), atol=0.1, rtol=0)


def test_row_69_a_feature_that_has_not_varied_is_not_amplified():
    policy, obs = (
        BCPolicy(Box(-9, 9, (3,)), Box(-1, 1, (1,))),
        np.float32([[-1, 0, 0.1], [1, 0, 0.1]]),
    )
    policy.fit_normalizer(obs.repeat(500, 0))
    assert policy.prepare(torch.tensor([[2.0, 1e-3, 0.2]])).tolist() == [[2, 0, 0]]


def test_row_69_a_goal_that_is_always_the_same_can_still_be_relabelled():
    goal = Box(-9, 9, (1,))
    policy = SACPolicy(Dict(achieved_goal=goal, desired_goal=goal), Box(-1, 1, (1,)))
    policy.fit_normalizer(
        {"achieved_goal": torch.zeros(2, 1), "desired_goal": torch.ones(2, 1) * 4}
    )
    assert policy.prepare({"desired_goal": torch.tensor([[0.0], [4]])})[
        "desired_goal"
    ].tolist() == [
        [-1],
        [1],
    ]


def test_row_69_td3_bc_learns_the_same_if_a_constant_is_added_to_endless_rewards():
    def weights(offset):
        policy = TD3BCPolicy(Box(-1, 1, (1,)), Box(-1, 1, (1,)), hidden_sizes=(8,))
        x = torch.linspace(-1, 1, 16)[:, None]
        batch = {"obs": x, "next_obs": -x, "action": x.sin(), "reward": x[:, 0] ** 3 + offset}
        for _ in range(8):
            policy.learn(batch | {"terminated": torch.zeros(16, dtype=torch.bool)})
        return dict(policy.named_parameters())

    torch.testing.assert_close(weights(-50.0), weights(0.0), atol=1e-4, rtol=0)


def test_row_69_and_so_does_ppo():
    def weights(offset):
        def make():
            env = gym.wrappers.TimeLimit(gym.make("Pendulum-v1"), 20)
            return gym.wrappers.TransformReward(env, lambda reward: reward + offset)

        env = make_env(make, 4)
        policy = PPOPolicy(env.observation_space, env.action_space, hidden_sizes=(8,))
        learn = gae_estimator(policy), epochs(trainer(policy), batch_size=32)
        Task(OnlineRLContext()).use(collector(policy, env, steps=16), *learn).run(max_iterations=3)
        return dict(policy.named_parameters())

    torch.testing.assert_close(weights(-100.0), weights(0.0), atol=1e-4, rtol=0)


def test_row_69_until_a_reward_has_varied_ppo_goes_on_exploring_evenly():
    """Try: -1 at every step, and no goal in reach. Right: rounding does not move the policy."""
    env = make_env("MountainCar-v0", 4)
    policy = PPOPolicy(env.observation_space, env.action_space, hidden_sizes=(8,))
    before = [weight.clone() for weight in policy.actor.parameters()]
    learn = gae_estimator(policy), epochs(trainer(policy), batch_size=128)
    Task(OnlineRLContext()).use(collector(policy, env, steps=128), *learn).run(max_iterations=5)
    assert all(map(torch.equal, before, policy.actor.parameters()))


class Ending(gym.Env):
    """Action 1 ends the episode. Every step gives the same reward."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)

    def __init__(self, reward):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.reward, bool(action), False, {}


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("reward", [1000.0, -1000.0])
def test_row_69_no_reward_is_shifted_so_its_sign_says_whether_to_end(reward, n_step):
    env, buffer = make_env(lambda: Ending(reward)), ReplayBuffer(1000, n_step=n_step)
    options = {"gamma": 0.5, "hidden_sizes": (), "learning_rate": 0.02, "target_period": 10}
    policy = DQNPolicy(env.observation_space, env.action_space, **options)
    updates = repeat(data_fetcher(buffer, 128), trainer(policy), times=400)
    steps = collector(policy, env, steps=1000, random_steps=1000), data_pusher(buffer), updates
    Task(OnlineRLContext()).use(*steps).run(max_iterations=1)
    # Three steps hold two random actions, each of which ends half of the episodes.
    best = 2.0 if reward > 0 else 1.0
    going_on = (
        1 + best / 2 if n_step == 1 else 1.625 + (1.625 / (1 - 1 / 32) if reward > 0 else 1) / 32
    )
    wanted = [going_on * reward, reward]
    assert policy.q_values(torch.zeros(1, 1))[0].tolist() == pytest.approx(wanted, rel=0.03)


def test_row_69_a_tiny_return_is_not_printed_as_zero(tmp_path, capsys):
    folder = train(config_in(OTHERS[1], "ppo"), tmp_path / "run")
    assert main(["eval", str(folder)]) == 0
    printed = capsys.readouterr()
    assert re.search(r"return [\d.]+e-0[89]", printed.err)
    assert re.search(r"mean return [\d.]+e-0[89]", printed.out)
