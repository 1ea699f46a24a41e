"""A task for the test of combinations. It needs no torch, so its workers start quickly."""

import random

import gymnasium as gym
import numpy as np


class Wander(gym.Env):
    """A point is paid for its place. With `nested`, it has a Dict and forbids an action."""

    def __init__(self, discrete=False, nested=False):
        self.pay, self.nested, line = 1.0, nested, gym.spaces.Box(-9, 9, (2,))
        self.action_space = gym.spaces.Discrete(3) if discrete else gym.spaces.Box(-2, 2, (1,))
        parts = {"the-place": line, "action_mask": gym.spaces.MultiBinary(3)}
        self.observation_space = gym.spaces.Dict(parts) if nested else line

    def observe(self):
        mask = np.int8(np.arange(3) != self.np_random.integers(3))
        return {"the-place": self.place.copy(), "action_mask": mask} if self.nested else self.place

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.observe(), {}

    def step(self, action):
        self.place = np.float32(0.8 * self.place + 0.3 * (np.sum(action) - random.random()))
        return self.observe(), self.pay * self.place[0], bool(self.place[1] < -1), False, {}


for name, discrete in (("Wander", False), ("WanderDiscrete", True)):
    for ending, nested in (("", False), ("Dict", True)):
        keywords = {"discrete": discrete, "nested": nested}
        gym.register(f"{name}{ending}-v0", Wander, max_episode_steps=9, kwargs=keywords)
