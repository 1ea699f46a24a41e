"""`rlweave/GoalPoint-v0`: a goal environment with a sparse reward."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from rlweave.envs.tasks.drawing import draw_discs
from rlweave.framework.options import Positive, check


class GoalPoint(gym.Env):
    """A point with inertia must come within `radius` of a goal. Both start anywhere in ±1.

    The step that does so pays 0 and ends the episode, and every other pays −1. `observation` is
    the position and ten times the velocity, and `achieved_goal` is the position.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, radius: float = 0.02, render_mode: str | None = None) -> None:
        sizes = {"observation": 4, "achieved_goal": 2, "desired_goal": 2}
        boxes: Any = {key: gym.spaces.Box(-1.0, 1.0, (size,)) for key, size in sizes.items()}
        self.observation_space = gym.spaces.Dict(boxes)
        self.action_space = gym.spaces.Box(-1.0, 1.0, (2,))
        self.radius, self.render_mode = check("radius", radius, Positive), render_mode

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        gap = np.subtract(achieved_goal, desired_goal, dtype=np.float64)
        return (np.hypot(gap[..., 0], gap[..., 1]) <= self.radius) - 1.0

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> bool:
        return math.dist(achieved_goal.tolist(), desired_goal.tolist()) <= self.radius

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._position, self._goal = self.np_random.uniform(-1.0, 1.0, (2, 2))
        self._velocity = np.zeros(2)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        moved = self._position + 0.8 * self._velocity + 0.02 * np.clip(action, -1.0, 1.0)
        moved = moved.clip(-1.0, 1.0)  # a wall stops it
        self._position, self._velocity = moved, moved - self._position
        obs = self._observe()
        goals: Any = obs["achieved_goal"], obs["desired_goal"], {}
        arrived = self.compute_terminated(*goals)
        return obs, float(self.compute_reward(*goals)), arrived, False, {"is_success": arrived}

    def render(self) -> Any:
        if not self.render_mode:
            return None
        goal = self._goal, self.radius, (60, 170, 90)
        return draw_discs([goal, (self._position, 0.03, (30, 60, 160))], 1.05)

    def _observe(self) -> dict[str, np.ndarray]:
        state = np.concatenate([self._position, 10 * self._velocity], dtype=np.float32)
        goal = self._goal.astype(np.float32)
        return {"observation": state, "achieved_goal": state[:2].copy(), "desired_goal": goal}
