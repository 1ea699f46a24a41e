"""An environment whose past parameters show in its observation, and whose info is nested."""

import gymnasium as gym
import numpy as np


class Windy(gym.Env):
    """It pays `wind` at each step, and drifts by it from `start`. An action of -1 raises."""

    def __init__(self, length=5, bound=1.0, size=1):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,))
        self.action_space = gym.spaces.Box(-bound, bound, (1,))
        self.wind, self.start, self.length, self.is_fragile = 1.0, 0.0, length, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = self.start + self.np_random.random(), 0
        return self.observed(), {"terms": {"time": -99}}

    def step(self, action):
        assert not self.is_fragile or action[0] != -1
        self.place, self.time = self.place + self.wind, self.time + 1
        info = {"terms": {"time": self.time}, "name": "windy"}
        if self.time == 2:
            info["terms"]["bonus"] = 7.0
        if has_ended := self.time >= self.length:
            info["result"] = {"steps": self.time, "pair": np.array([1.0, 3.0])}
        return self.observed(), self.wind, False, has_ended, info

    def observed(self):
        return np.full(self.observation_space.shape, self.place, np.float32)


gym.register("Windy-v0", Windy)
WINDY = f"{__name__}:Windy-v0"
