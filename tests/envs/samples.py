"""Small environments for these tests. Workers import this module, so it stays free of torch."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv


class Counter(gym.Env):
    """Sees [steps taken], and is paid that number."""

    def __init__(self, length=3, truncate=False, overwrite=False):
        self.observation_space = spaces.Box(0, 1e6, (1,))
        self.action_space = spaces.Discrete(3)
        self.length, self.truncate, self.overwrite = length, truncate, overwrite
        self.array, self.t, self.closed = np.zeros(1, np.float32), 0, 0

    def observe(self):
        self.array[0] = self.t
        return self.array if self.overwrite else self.array.copy()

    def info(self):
        return {"t": self.t} | ({"odd": np.array([self.t, -self.t])} if self.t % 2 else {})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), self.info()

    def step(self, action):
        self.t += 1
        end = self.t == self.length
        flags = end and not self.truncate, end and self.truncate
        return self.observe(), float(self.t), *flags, self.info()

    def close(self):
        self.closed += 1


class InfoMasked(Counter):
    """Only action t is legal at step t, so none is at the end."""

    def info(self):
        return {"action_mask": (np.arange(3) == self.t).astype(np.int8)}


class ObsMasked(Counter):
    def __init__(self, key="action_mask", **options):
        super().__init__(**options)
        self.key = key
        self.observation_space = spaces.Dict(
            {"x": self.observation_space, key: spaces.MultiBinary(3)}
        )

    def observe(self):
        return {"x": super().observe(), self.key: (np.arange(3) == self.t).astype(np.int8)}


class Unseeded(Counter):
    """Differs in each instance, whatever its seed."""

    made: ClassVar[list[int]] = []

    def __init__(self):
        super().__init__(length=10)
        self.made.append(1)
        self.offset = 100 * len(self.made)

    def observe(self):
        return super().observe() + self.offset


class Saving(Counter):
    """Remembers across episodes and draws from `np_random`, so only its state restores it."""

    def __init__(self):
        super().__init__(length=1000)
        self.memory = np.zeros(1)

    def step(self, action):
        self.memory += action + self.np_random.random()
        return super().step(action)

    def observe(self):
        return self.memory.astype(np.float32)

    def state_dict(self):
        return {"memory": self.memory, "t": self.t}

    def load_state_dict(self, state):
        self.memory, self.t = state["memory"], state["t"]


def vector_of(factories, mode, asynchronous=False):
    return (AsyncVectorEnv if asynchronous else SyncVectorEnv)(factories, autoreset_mode=mode)


def play(env, steps, info_keys=()):
    """The transitions of some random steps."""
    transitions = []
    for _ in range(steps):
        obs, action = env.obs, env.random_action()
        transitions.append(
            {"obs": obs, "action": action, **env.step(action, info_keys=info_keys).transition}
        )
    return transitions


def real(transitions, index, *fields):
    """One environment's real transitions, as tuples of plain values."""
    return [
        tuple(step[field][index].squeeze().tolist() for field in fields)
        for step in transitions
        if step["valid"][index]
    ]
