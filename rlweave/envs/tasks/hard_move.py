"""`rlweave/HardMove-v0`: very many choices that share one parameter (Li et al., ICLR 2022)."""

import math
from typing import Annotated, Any

import gymnasium as gym
import numpy as np

from rlweave.envs.tasks.drawing import draw_discs
from rlweave.framework.options import Range, check

_RADIUS = 0.2  # of the target


class HardMove(gym.Env):
    """Push a point onto a target with any subset of `actuators`, which point evenly all round.

    An action is the subset, as a bit mask, and one force in ±1. The observation is the velocity
    and the way to the target. A step costs the squared distance, and arriving pays 20.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, actuators: int = 4, render_mode: str | None = None) -> None:
        count = check("actuators", actuators, Annotated[int, Range("between 1 and 16", 1, 16)])
        angles = 2 * np.pi * np.arange(count) / count
        is_active = np.arange(2**count)[:, None] >> np.arange(count) & 1
        pushes = is_active @ np.stack([np.cos(angles), np.sin(angles)], 1)
        self._pushes = pushes / np.linalg.norm(pushes, axis=1).max()
        # There are no walls, so only the velocity has real bounds.
        high = np.array([1, 1, *[np.finfo(np.float32).max] * 2], np.float32)
        self.observation_space = gym.spaces.Box(-high, high)
        force = gym.spaces.Box(-1.0, 1.0, (1,))
        self.action_space = gym.spaces.Tuple((gym.spaces.Discrete(2**count), force))
        self.render_mode = render_mode

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position, self.target = self.np_random.uniform(-1, 1, (2, 2))
        self.velocity = np.zeros(2)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        force = min(max(float(action[1][0]), -1.0), 1.0)
        self.velocity = 0.75 * self.velocity + 0.2 * force * self._pushes[action[0]]
        self.position = self.position + 0.1 * self.velocity
        distance = math.dist(self.position, self.target)
        arrived = distance <= _RADIUS
        return self._observe(), 20 * arrived - distance**2, arrived, False, {"is_success": arrived}

    def render(self) -> Any:
        if not self.render_mode:
            return None
        discs = (self.target, _RADIUS, (80, 180, 100)), (self.position, 0.06, (40, 70, 200))
        return draw_discs(discs, reach=1.5)

    def _observe(self) -> np.ndarray:
        return np.concatenate([self.velocity, self.target - self.position], dtype=np.float32)
