"""A user's own designable environment. Workers import this module, so it stays free of torch."""

import gymnasium as gym
import numpy as np


class Lever(gym.Env):
    """Each step adds action · length to a total, from a random start. Action -1 breaks it."""

    design_space = gym.spaces.Box(0.8, 4.0, (1,))
    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-1.0, 1.0, (1,))

    def __init__(self):
        self.length, self.history = 1.0, []

    def set_design(self, design):
        if design[0] > 100:
            raise ValueError("too long")
        self.length = float(design[0])

    def scale(self, factor):
        self.length *= factor

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.total = self.np_random.random()
        return np.array([self.total], np.float32), {}

    def step(self, action):
        if action[0] == -1:
            raise RuntimeError("it broke")
        push = float(action[0]) * self.length
        self.total += push
        return np.array([self.total], np.float32), push, False, False, {}
