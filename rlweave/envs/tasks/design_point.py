"""`rlweave/DesignPoint-v0`: a quick task whose best design is known."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rlweave.envs.design import checked_design


class DesignPoint(gym.Env):
    """A point on a line, rewarded with its position. An action a moves it by 0.1·g·a.

    The design ξ sets the gain, g = exp(−4·‖ξ − best_design‖²). With g = 1, the best mean return
    of 20 steps is 21.
    """

    def __init__(self, best_design: Sequence[float] = (0.3, 0.7)) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = gym.spaces.Box(-1.0, 1.0, (1,))
        self.design_space = gym.spaces.Box(0.0, 1.0, (2,), np.float64)
        self._best = checked_design(best_design, self.design_space)
        self.set_design((0.5, 0.5))

    def set_design(self, design: Any) -> None:
        gap = checked_design(design, self.design_space) - self._best
        self._gain = float(np.exp(-4 * gap @ gap))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._position = self.np_random.uniform(-0.2, 0.2)
        return np.array([self._position], np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._position += 0.1 * self._gain * min(max(float(action[0]), -1.0), 1.0)
        return np.array([self._position], np.float32), self._position, False, False, {}
