"""`rlweave/Catch-v0`: a task that is learned from pixels in about a minute."""

from typing import Any

import gymnasium as gym
import numpy as np

_CELLS, _PIXELS = 8, 3


class Catch(gym.Env):
    """A ball falls down one of eight columns. Move the paddle (left, stay, right) under it.

    The last of the seven steps pays 1 for a catch and -1 for a miss. Random play scores -0.75.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 6}  # noqa: RUF012

    def __init__(self, channels_first: bool = False, render_mode: str | None = None) -> None:
        side = _CELLS * _PIXELS
        shape = (3, side, side) if channels_first else (side, side, 3)
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.action_space = gym.spaces.Discrete(3)
        self.render_mode, self._channels_first = render_mode, channels_first

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._row = 0
        self._column, self._paddle = self.np_random.integers(_CELLS, size=2).tolist()
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._paddle = min(max(self._paddle + int(action) - 1, 0), _CELLS - 1)
        self._row += 1
        landed = self._row == _CELLS - 1
        reward = (1.0 if self._paddle == self._column else -1.0) if landed else 0.0
        return self._observe(), reward, landed, False, {}

    def render(self) -> Any:
        return self._draw(32) if self.render_mode else None

    def _observe(self) -> np.ndarray:
        image = self._draw(_PIXELS)
        return image.transpose(2, 0, 1) if self._channels_first else image

    def _draw(self, pixels: int) -> np.ndarray:
        grid = np.zeros((_CELLS, _CELLS, 3), np.uint8)
        grid[self._row, self._column, 0] = grid[-1, self._paddle, 1] = 255
        return grid.repeat(pixels, axis=0).repeat(pixels, axis=1)
