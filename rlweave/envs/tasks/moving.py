"""`rlweave/Moving-v0`: three choices, two of which have a parameter of their own."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from rlweave.envs.tasks.drawing import draw_discs

_RADIUS, _STEPS = 0.1, 200
_ACCELERATE, _TURN = 0, 1


class Moving(gym.Env):
    """Drive to the target and stop on it: accelerate by x₀, turn by x₁, or brake.

    A step pays the fall in the distance, less 0.001, and stopping on the target 1 more. Leaving
    the square, or a 201st step, ends the episode with -1.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        # x, y, speed, cos θ, sin θ, the target's x and y, distance, whether on the target, time.
        # The last step may overshoot the square and the time.
        low = np.array([-2, -2, 0, -1, -1, -1, -1, 0, 0, 0], np.float32)
        high = np.array([2, 2, 101, 1, 1, 1, 1, 4, 1, 2], np.float32)
        self.observation_space = gym.spaces.Box(low, high)
        parameters = gym.spaces.Box(np.array([0, -1], np.float32), np.ones(2, np.float32))
        self.action_space = gym.spaces.Tuple((gym.spaces.Discrete(3), parameters))
        self.render_mode = render_mode

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 2)
        self.heading = self.np_random.uniform(0, 2 * math.pi)
        self.target = self.np_random.uniform(-0.9, 0.9, 2)
        self.speed, self.steps = 0.0, 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        choice, (throttle, turn) = action[0], map(float, action[1])
        if choice == _ACCELERATE:
            self.speed += 0.5 * min(max(throttle, 0.0), 1.0)
        elif choice == _TURN:
            self.heading += math.pi / 2 * min(max(turn, -1.0), 1.0)
        else:  # rounded, or five brakings would leave 3e-17 of a speed of 0.5
            self.speed = max(round(self.speed - 0.1, 12), 0.0)
        before = self._distance()
        self.position = self.position + 0.005 * self.speed * self._direction()
        self.steps += 1
        distance = self._distance()
        arrived = distance < _RADIUS and self.speed == 0
        failed = not arrived and (self.steps > _STEPS or max(map(abs, self.position.tolist())) > 1)
        reward = -1.0 if failed else before - distance - 0.001 + arrived
        return self._observe(), reward, arrived or failed, False, {"is_success": arrived}

    def render(self) -> Any:
        if not self.render_mode:
            return None
        target, body = (self.target, _RADIUS, (80, 180, 100)), (self.position, 0.04, (40, 70, 200))
        nose = self.position + 0.045 * self._direction(), 0.02, (220, 60, 50)
        return draw_discs((target, body, nose), reach=1.0)

    def _direction(self) -> np.ndarray:
        return np.array([math.cos(self.heading), math.sin(self.heading)])

    def _distance(self) -> float:
        return math.dist(self.position, self.target)

    def _observe(self) -> np.ndarray:
        distance = self._distance()
        own = *self.position, self.speed, *self._direction()
        task = *self.target, distance, distance <= _RADIUS, self.steps / _STEPS
        return np.array([*own, *task], np.float32)
