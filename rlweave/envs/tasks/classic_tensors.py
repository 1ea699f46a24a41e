"""CartPole, Pendulum and Acrobot as batched simulators. They follow Gymnasium's step for step."""

import math
from typing import Any, ClassVar

import gymnasium as gym
import torch
from torch import Tensor

from rlweave.envs.tensor import PureSimulator
from rlweave.framework.options import check

Dynamics = tuple[Tensor, Tensor, Tensor]  # the next state, the reward, and whether it terminated


class _Task(PureSimulator):
    """Each variable of the state starts uniformly within ± its `spread`."""

    id: ClassVar[str]
    spread: ClassVar[tuple[float, ...]]

    def __init__(
        self, num_envs: int = 1, device: str = "cpu", max_episode_steps: int | None = None
    ) -> None:
        usual: Any = gym.spec(self.id).max_episode_steps
        super().__init__(
            num_envs, device, usual if max_episode_steps is None else max_episode_steps
        )
        with gym.make(self.id) as single:
            self.single_observation_space = single.observation_space
            self.single_action_space = single.action_space
        self.noise_size, self._spread = (
            len(self.spread),
            torch.tensor(self.spread, device=self.device),
        )

    def start(self, noise: Tensor) -> Tensor:
        return (2 * noise - 1) * self._spread


class CartPole(_Task):
    """Barto, Sutton and Anderson (1983), without friction, by Euler's method."""

    id, spread = "CartPole-v1", (0.05,) * 4
    gravity, masscart, masspole, force_mag, tau = 9.8, 1.0, 0.1, 10.0, 0.02
    length = 0.5  # from the hinge to the pole's centre

    def advance(self, state: Tensor, action: Tensor, noise: Tensor) -> Dynamics:
        _, speed, angle, spin = state.unbind(1)
        sin, cos, mass = angle.sin(), angle.cos(), self.masscart + self.masspole
        lever = self.masspole * self.length / mass
        push = (2 * action - 1) * (self.force_mag / mass) + lever * spin * spin * sin
        turning = (self.gravity * sin - cos * push) / (4 / 3 * self.length - lever * cos * cos)
        slope = torch.stack([speed, push - lever * turning * cos, spin, turning], 1)
        state = state + self.tau * slope
        has_fallen = (state[:, 0].abs() > 2.4) | (state[:, 2].abs() > math.radians(12))
        return state, torch.ones_like(speed), has_fallen


class Pendulum(_Task):
    """A rod on a motor that is too weak to lift it at once. The angle is from upright."""

    id, spread = "Pendulum-v1", (math.pi, 1.0)
    m, l, dt, max_torque, max_speed = 1.0, 1.0, 0.05, 2.0, 8.0  # noqa: E741 (Gymnasium's names)

    def __init__(
        self,
        num_envs: int = 1,
        device: str = "cpu",
        max_episode_steps: int | None = None,
        g: float = 10.0,
    ) -> None:
        super().__init__(num_envs, device, max_episode_steps)
        self.g = check("g", g, float)

    def advance(self, state: Tensor, action: Tensor, noise: Tensor) -> Dynamics:
        (angle, spin), torque = (
            state.unbind(1),
            action[:, 0].clamp(-self.max_torque, self.max_torque),
        )
        cost = _wrapped(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        turning = 1.5 * self.g / self.l * angle.sin() + 3 / (self.m * self.l**2) * torque
        spin = (spin + self.dt * turning).clamp(-self.max_speed, self.max_speed)
        state = torch.stack([_wrapped(angle + self.dt * spin), spin], 1)  # float32 is finest at 0
        return state, -cost, torch.zeros_like(cost, dtype=torch.bool)

    def observe(self, state: Tensor) -> Tensor:
        return torch.stack([state[:, 0].cos(), state[:, 0].sin(), state[:, 1]], 1)


class Acrobot(_Task):
    """Sutton and Barto (1998, section 11.3), by one step of Runge and Kutta's fourth-order rule.

    Each link has unit length, mass and inertia, and its centre of mass in its middle.
    """

    id, spread = "Acrobot-v1", (0.1,) * 4
    dt = 0.2

    def advance(self, state: Tensor, action: Tensor, noise: Tensor) -> Dynamics:
        state, torque = state.T, action - 1.0
        slopes: list[Tensor] = []
        for reach in (0.0, 0.5, 0.5, 1.0):
            ahead = state + reach * self.dt * slopes[-1] if slopes else state
            slopes.append(_acrobot_slope(ahead, torque))
        state = state + self.dt / 6 * (slopes[0] + 2 * (slopes[1] + slopes[2]) + slopes[3])
        upper, lower = _wrapped(state[:2])
        spins = [state[k].clamp(-x * math.pi, x * math.pi) for k, x in ((2, 4), (3, 9))]
        is_high = -upper.cos() - (upper + lower).cos() > 1
        return torch.stack([upper, lower, *spins], 1), is_high.float() - 1, is_high

    def observe(self, state: Tensor) -> Tensor:
        state = state.T
        cos, sin = state[:2].cos(), state[:2].sin()
        return torch.stack([cos[0], sin[0], cos[1], sin[1], state[2], state[3]], 1)


def _acrobot_slope(state: Tensor, torque: Tensor) -> Tensor:
    upper, lower, upper_spin, lower_spin = state
    sin, cos = lower.sin(), lower.cos()
    inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
    lower_load = 4.9 * (upper + lower).sin()
    upper_load = 14.7 * upper.sin() + lower_load - sin * lower_spin * (lower_spin / 2 + upper_spin)
    drive = torque + coupling / inertia * upper_load - sin * upper_spin**2 / 2 - lower_load
    lower_turning = drive / (1.25 - coupling**2 / inertia)
    upper_turning = -(coupling * lower_turning + upper_load) / inertia
    return torch.stack([upper_spin, lower_spin, upper_turning, lower_turning])


def _wrapped(angle: Tensor) -> Tensor:
    return (angle + math.pi).remainder(2 * math.pi) - math.pi
