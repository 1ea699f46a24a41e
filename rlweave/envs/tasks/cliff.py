"""`rlweave/Cliff-v0`: a task whose best reward lies at the edge of failure."""

from typing import Any

import gymnasium as gym
import numpy as np

_HEIGHT, _WIDTH, _MARGIN, _RADIUS = 256, 128, 28, 5  # pixels


class Cliff(gym.Env):
    """A point starts at rest at height 0.5, and sinks unless it pushes up.

    A step pays 1 − height, so lower is better. But a height below 0 pays −5, ends the episode
    and sets `info["failure"]`. The observation is the height and ten times the velocity.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        # Full thrust settles at a speed of 0.11, and the noise adds about 0.003.
        low, high = np.array([[-0.2, -2.0], [1.0, 2.0]], np.float32)
        self.observation_space = gym.spaces.Box(low, high)
        self.action_space = gym.spaces.Box(-1.0, 1.0, (1,))
        self.render_mode = render_mode

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._height, self._velocity = 0.5, 0.0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        thrust, noise = min(max(float(action[0]), -1.0), 1.0), self.np_random.normal(0.0, 0.002)
        self._velocity = 0.8 * self._velocity + 0.02 * thrust - 0.002 + noise
        self._height = min(self._height + self._velocity, 1.0)
        fell = self._height < 0
        return self._observe(), -5.0 if fell else 1 - self._height, fell, False, {"failure": fell}

    def render(self) -> Any:
        if not self.render_mode:
            return None
        image, edge = np.full((_HEIGHT, _WIDTH, 3), 255, np.uint8), _HEIGHT - _MARGIN
        image[edge:] = 200, 60, 50
        rows, columns = np.ogrid[:_HEIGHT, :_WIDTH]
        row = edge - self._height * (edge - _MARGIN)
        image[np.hypot(rows - row, columns - _WIDTH / 2) <= _RADIUS] = 30, 60, 160
        return image

    def _observe(self) -> np.ndarray:
        return np.array([self._height, 10 * self._velocity], np.float32)
