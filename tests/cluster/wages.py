"""An environment whose evaluation return is known beforehand, for each kind and seed."""

import itertools
import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

from rlweave.envs.gym.backend import episode_seed
from rlweave.middleware.evaluate import EVAL_SEED_OFFSET

WAGES = {
    "steady": [10, 11, 13, 14],
    "lucky": [1, 2, 4, 1000],  # the highest mean, and the highest single run
    "broken": [500, "raise", 500, 500],
    "shaky": [20, 21, "die once", 26],
    "doomed": [900, "die", 900, 900],
}
RUN_SEEDS = {episode_seed(seed + EVAL_SEED_OFFSET, 0, 0): seed for seed in range(4)}


class Wage(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, kind="steady"):
        self.wages, self.wage = WAGES[kind], 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wage = self.wages[RUN_SEEDS[seed]] if seed in RUN_SEEDS else 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if self.wage == "raise":
            raise RuntimeError("the till is empty")
        if self.wage == "die" or (self.wage == "die once" and not Path("died").exists()):
            Path("died").touch()
            os._exit(1)
        return (
            np.zeros(1, np.float32),
            23 if self.wage == "die once" else self.wage,
            True,
            False,
            {},
        )


class Gate(gym.Wrapper):
    """The first environment to reach its 500th step stays there, until its process is ended."""

    def __init__(self, env, folder):
        super().__init__(env)
        # The count is of this process, so it is no number that a checkpoint would record.
        self.mark, self.steps = Path(folder, "reached"), itertools.count(1)

    def step(self, action):
        if next(self.steps) == 500 and not self.mark.exists():
            self.mark.touch()
            time.sleep(600)
        return self.env.step(action)


gym.register("Wage-v0", Wage)
