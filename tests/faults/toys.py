"""Environments for the fault tests. Workers import this file, so it must not load torch."""

import copy

import gymnasium as gym
import numpy as np


class Toy(gym.Env):
    """Episodes of `length` steps. The observation counts the steps, and each earns 1.

    `observe(env)`, `reward(env, action)` and `mask(env)` replace those parts. `steps` counts in
    the episode and `total` over all of them. `log` has each (observation, action, mask).
    """

    def __init__(
        self,
        action_space,
        observation_space=None,
        *,
        length=3,
        ending=(True, False),
        observe=None,
        reward=None,
        mask=None,
    ):
        self.action_space = action_space
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
        if observation_space is not None:
            self.observation_space = copy.deepcopy(observation_space)
        self.length, self.ending = length, ending
        self.observe, self.reward, self.mask = observe or counter, reward, mask
        self.steps, self.total, self.log = 0, 0, []

    def look(self):
        self.obs = self.observe(self)
        self.info = {"action_mask": self.mask(self)} if self.mask else {}
        return self.obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look(), self.info

    def step(self, action):
        self.log.append((self.obs, action, self.info.get("action_mask")))
        reward = self.reward(self, action) if self.reward else 1.0
        self.steps += 1
        self.total += 1
        ending = self.ending if self.steps == self.length else (False, False)
        return self.look(), reward, *ending, self.info


def counter(env):
    return np.array([env.steps], np.float32)


def constant(env):
    return np.ones(1, np.float32)


def noise(env):
    return env.np_random.standard_normal(1, np.float32)


def any_value(env):
    if not env.total:
        env.observation_space.seed(int(env.np_random.integers(2**31)))
    return env.observation_space.sample()


def one_array(env):
    """The counter, written again and again into the same memory."""
    array = vars(env).setdefault("array", np.zeros(1, np.float32))
    array[:] = env.steps
    return array
