"""One task in any units, as each kind of environment, and a comparison of runs on it."""

from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

from rlweave import load_policy
from rlweave.policies import BCPolicy, Team
from rlweave.recipes import RECIPES
from tests.runs import logged, tiny_config


class Units(NamedTuple):
    factor: float = 1.0
    shift: float = 0.0
    rewards: float = 1.0

    def of(self, state):
        """The second feature is also a thousand times smaller than the first, if any is changed."""
        factors = [self.factor, self.factor * (1 if self == SAME else 1e-3), self.factor]
        return np.float32((state + self.shift) * factors)


SAME = Units()
OTHERS = [Units(700.0, 3.0, 30_000.0), Units(1e-5, -2.0, 1e-9)]
SEEN = Box(-np.inf, np.inf, (3,))


def actions(is_discrete):
    return Discrete(3) if is_discrete else Box(-1, 1, (1,))


def moved(state, action, is_discrete):
    """The next states and the rewards of rows. The third feature never varies."""
    push = np.reshape(action, (-1, 1)) - 1.0 * is_discrete
    state = np.concatenate([0.8 * state[:, 1::-1] + 0.3 * push, state[:, 2:]], 1)
    return state, 2 - state[:, 0] ** 2 + state[:, 1]


def first(rng, rows):
    return np.concatenate([rng.uniform(-1, 1, (rows, 2)), np.full((rows, 1), 0.5)], 1)


class Drift(gym.Env):
    observation_space = SEEN

    def __init__(self, is_discrete=False, **units):
        self.action_space, self.is_discrete = actions(is_discrete), is_discrete
        self.units = Units(**units)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = first(self.np_random, 1)
        return self.units.of(self.state)[0], {}

    def step(self, action):
        self.state, reward = moved(self.state, action, self.is_discrete)
        ends = self.np_random.random() < 0.1
        return self.units.of(self.state)[0], reward[0] * self.units.rewards, ends, False, {}


gym.register("Drift-v0", Drift, max_episode_steps=9)


class TensorDrift:
    single_observation_space = SEEN

    def __init__(self, num_envs, device="cpu", is_discrete=False, **units):
        self.num_envs, self.device, self.units = num_envs, device, Units(**units)
        self.single_action_space, self.is_discrete = actions(is_discrete), is_discrete

    def reset(self, *, seed=None):
        self.rng = np.random.default_rng(seed)
        self.state = first(self.rng, self.num_envs)
        return torch.tensor(self.units.of(self.state)), {}

    def step(self, action):
        last, reward = moved(self.state, action.numpy(), self.is_discrete)
        ends = self.rng.random(self.num_envs) < 0.2
        self.state = np.where(ends[:, None], first(self.rng, self.num_envs), last)
        parts = (
            self.units.of(self.state),
            np.float32(reward * self.units.rewards),
            ends,
            ends & False,
        )
        return *map(torch.tensor, parts), {"final_obs": torch.tensor(self.units.of(last))}


class parallel_env(ParallelEnv):
    possible_agents, metadata = ("red", "blue"), {}

    def __init__(self, is_discrete=False, **units):
        self.is_discrete, self.units = is_discrete, Units(**units)

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return actions(self.is_discrete)

    def by_agent(self, rows):
        return dict(zip(self.possible_agents, rows, strict=True))

    def reset(self, seed=None, options=None):
        self.places, self.steps = first(np.random.default_rng(seed), 2), 0
        self.agents = list(self.possible_agents)
        return self.by_agent(self.units.of(self.places)), self.by_agent([{}, {}])

    def step(self, chosen):
        self.places, reward = moved(self.places, [*chosen.values()], self.is_discrete)
        self.steps += 1
        self.agents = self.agents if self.steps < 7 else []
        ends = [not self.agents] * 2
        parts = self.units.of(self.places), reward * self.units.rewards, ends, [False] * 2, [{}, {}]
        return tuple(map(self.by_agent, parts))


KINDS = {
    "gym": {"env": f"{__name__}:Drift-v0"},
    "tensor": {"env": f"{__name__}:TensorDrift", "vector": "tensor"},
    "agents": {"env": f"pettingzoo/{__name__}", "groups": {"red": "red", "blue": "blue"}},
}


def config_in(units, recipe, kind="gym", **changes):
    """Small, but with the recipe's own way of scaling."""
    config, usual = tiny_config(recipe), RECIPES[recipe].config(env="")
    keywords = {"is_discrete": recipe in ("dqn", "rainbow", "pqn", "pg"), **units._asdict()}
    changes |= {"env_kwargs": keywords, "max_train_iters": 8, **KINDS[kind]}
    if hasattr(usual, "normalize_rewards"):
        changes["normalize_rewards"] = usual.normalize_rewards
    if hasattr(usual, "prioritized"):  # a rounded priority could sample another row
        changes["prioritized"] = False
    # A gradient that is truly 0, as before a batch norm, is rounding, which Adam would blow up.
    learners = [name for name in ("policy", "reward") if hasattr(config, name)]
    return config.merged(changes | {name: {"adam_epsilon": 1e-4} for name in learners})


def assert_same_learning(one, other, units):
    """The same networks, which give the same actions, and values in each task's own units."""
    policies = [load_policy(folder) for folder in (one, other)]
    members = [list(x.policies.values()) if isinstance(x, Team) else [x] for x in policies]
    for plain, changed in zip(*members, strict=True):
        assert getattr(plain, "inner", plain).value_scale.fits or type(plain) is BCPolicy
        weights = [dict(each.named_parameters()) for each in (plain, changed)]
        torch.testing.assert_close(*weights, rtol=0, atol=1e-4)  # one step of Adam is 1e-3
        if plain.acts_on.space == SEEN:
            for state in first(np.random.default_rng(0), 4):
                np.testing.assert_allclose(
                    plain.act(SAME.of(state)), changed.act(units.of(state)), atol=1e-3
                )
    last, changed = (logged(folder)[-1] for folder in (one, other))
    assert last["train_iter"] >= 8, last
    for key in (key for key in last if key.endswith(("train/q", "train/value"))):
        # These two learn the values of rewards of their own making.
        unit = 1 if "rnd/loss" in last or (one / "reward.pt").exists() else units.rewards
        np.testing.assert_allclose(changed[key] / unit, last[key], rtol=1e-3, atol=1e-4)
