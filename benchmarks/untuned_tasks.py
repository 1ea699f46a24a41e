"""Small tasks that no preset knows, each with a good policy that is written by hand.

A rule takes the unwrapped environment, so it reads the state in the task's first units.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TransformObservation, TransformReward

Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class OwnTask(gym.Env):
    """A task with no end of its own. A subclass writes `begin`, `advance` and `sense`."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self.begin(self.np_random)
        return np.float32(self.sense()), {}

    def step(self, action: Any) -> Step:
        reward = self.advance(self.np_random, np.ravel(action)[0])
        return np.float32(self.sense()), float(reward), False, False, {}


class Warehouse(OwnTask):
    """Order pallets of 50 units for tomorrow. The reward is a day's profit in euros."""

    observation_space, action_space = Box(0, 3000, (2,)), Discrete(9)

    def begin(self, rng: np.random.Generator) -> None:
        self.stock, self.ordered = rng.uniform(0, 400), 150.0

    def advance(self, rng: np.random.Generator, pallets: int) -> float:
        on_hand, demand = min(self.stock + self.ordered, 3000), rng.gamma(9, 17)
        sold = min(on_hand, demand)
        self.stock, self.ordered = on_hand - sold, 50.0 * pallets
        return 60 * sold - 25 * self.ordered - 5 * self.stock - 15 * (demand - sold)

    def sense(self) -> list[float]:
        return [self.stock, self.ordered]

    def rule(self) -> int:
        left = max(self.stock + self.ordered - 153, 0)
        return int(np.clip(round((245 - left) / 50), 0, 8))


class Heating(OwnTask):
    """Heat a house, in watts, a quarter of an hour at a time. Kelvin in, and dollars lost out."""

    observation_space, action_space = Box(240, 330, (2,)), Box(0, 8000, (1,))

    def begin(self, rng: np.random.Generator) -> None:
        self.inside, self.outside = rng.uniform(289, 297), rng.uniform(268, 284)

    def advance(self, rng: np.random.Generator, watts: float) -> float:
        self.inside += (watts - 200 * (self.inside - self.outside)) * 900 / 4e6
        self.outside += rng.normal(0, 0.3)
        return -0.12 * watts / 4000 - 0.05 * abs(self.inside - 294)

    def sense(self) -> list[float]:
        return [self.inside, self.outside]

    def rule(self) -> np.ndarray:
        watts = 200 * (self.inside - self.outside) + (294 - self.inside) * 4e6 / 900
        return np.float32([np.clip(watts, 0, 8000)])


class Autoscaler(OwnTask):
    """Stop or start up to two servers a minute. The reward is the minute's cost in dollars."""

    observation_space = Box(np.float32([0, 1, 0]), np.float32([50_000, 40, 2000]))
    action_space = Discrete(5)

    def begin(self, rng: np.random.Generator) -> None:
        self.requests, self.servers = rng.uniform(4000, 20_000), int(rng.integers(5, 30))

    def advance(self, rng: np.random.Generator, choice: int) -> float:
        self.servers = int(np.clip(self.servers + choice - 2, 1, 40))
        drift = 0.02 * (12_000 - self.requests) + rng.normal(0, 500)
        self.requests = float(np.clip(self.requests + drift, 1000, 30_000))
        dropped = max(self.requests - 1000 * self.servers, 0)
        return -0.004 * self.servers - 5e-5 * self.milliseconds() - 2e-5 * dropped

    def milliseconds(self) -> float:
        return 20 / max(1 - self.requests / (1000 * self.servers), 0.01)

    def sense(self) -> list[float]:
        return [self.requests, self.servers, self.milliseconds()]

    def rule(self) -> int:
        return int(np.clip(round(self.requests / 880 + 0.7) - self.servers, -2, 2)) + 2


class Infusion(OwnTask):
    """Infuse a drug, in mg an hour, to hold 4 µmol/L where it acts. It senses mol/L and kg."""

    observation_space = Box(np.float32([0, 0, 40]), np.float32([1e-4, 1e-4, 120]))
    action_space = Box(0, 600, (1,))

    def begin(self, rng: np.random.Generator) -> None:
        self.plasma, self.effect, self.kilograms = 0.0, 0.0, rng.uniform(50, 110)

    def gain(self) -> float:
        """The mol/L that a step at 1 mg an hour adds."""
        return 1e-3 / 60 / 178 / (0.25 * self.kilograms)

    def advance(self, rng: np.random.Generator, rate: float) -> float:
        self.plasma += rate * self.gain() - rng.uniform(0.08, 0.12) * self.plasma
        self.effect += 0.3 * (self.plasma - self.effect)
        return -abs(self.effect - 4e-6)

    def sense(self) -> list[float]:
        return [self.plasma, self.effect, self.kilograms]

    def rule(self) -> np.ndarray:
        wanted = 4e-6 + 1.5 * (4e-6 - self.effect)
        return np.float32([np.clip((wanted - 0.9 * self.plasma) / self.gain(), 0, 600)])


class ControlSuite(gym.Env):
    """A task of dm_control, with each action held for four of its steps."""

    def __init__(self, domain: str, task: str) -> None:
        os.environ.setdefault("MUJOCO_GL", "disable")
        from dm_control import suite

        self.inner = suite.load(domain, task, environment_kwargs={"flat_observation": True})
        shape = self.inner.observation_spec()["observations"].shape
        self.observation_space = Box(-np.inf, np.inf, shape)
        self.action_space = Box(-1, 1, self.inner.action_spec().shape)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self.inner.task.random.seed(self.np_random.integers(2**32))
        return np.float32(self.inner.reset().observation["observations"]), {}

    def step(self, action: np.ndarray) -> Step:
        task, physics, reward = self.inner.task, self.inner.physics, 0.0
        task.before_step(action, physics)
        for _ in range(4):
            physics.step()
            reward += task.get_reward(physics)
        obs = np.concatenate([np.ravel(x) for x in task.get_observation(physics).values()])
        return np.float32(obs), float(reward), False, False, {}


def in_other_units(name: str, factors: Any = 1, shift: Any = 0, rewards: float = 1) -> gym.Env:
    env = gym.make(name).unwrapped
    if isinstance(env.observation_space, Box):
        space = Box(-np.inf, np.inf, env.observation_space.shape)
        env = TransformObservation(env, lambda obs: np.float32(obs * factors + shift), space)
    return TransformReward(env, lambda reward: reward * rewards)


def balance_cart(env: Any) -> int:
    return int(np.dot(env.state, [0.1, 0.5, 10, 2]) > 0)


def swing_pendulum(env: Any) -> np.ndarray:
    angle, speed = (env.state[0] + np.pi) % (2 * np.pi) - np.pi, env.state[1]
    lacking = 15 * (1 - np.cos(angle)) - speed**2 / 2  # of the energy that it has at the top
    torque = -12 * angle - 2.5 * speed if np.cos(angle) > 0.85 else lacking * (speed + 1e-3)
    return np.float32([np.clip(torque, -2, 2)])


def swing_acrobot(env: Any) -> int:
    return 2 * int(env.state[3] - env.state[2] > 0)


def balance_pole(env: Any) -> np.ndarray:
    return np.float32([np.clip(np.dot([*env.data.qpos, *env.data.qvel], [0.5, 7, 0.7, 1]), -3, 3)])


def balance_suite_pole(env: Any) -> np.ndarray:
    state = [*env.inner.physics.data.qpos, *env.inner.physics.data.qvel]
    return np.float32([np.clip(np.dot(state, [0.3, 4, 0.4, 1]), -1, 1)])


def reach(env: Any) -> np.ndarray:
    """Inverse kinematics of two links of 12 cm, and a PD controller."""
    physics = env.inner.physics
    x, y = physics.named.data.geom_xpos["target", :2]
    elbow = np.copysign(2 * np.arccos(min(np.hypot(x, y) / 0.24, 1)), physics.data.qpos[1])
    error = np.array([np.arctan2(y, x) - elbow / 2, elbow]) - physics.data.qpos
    error[0] = (error[0] + np.pi) % (2 * np.pi) - np.pi
    return np.float32(np.clip(2 * error - 0.05 * physics.data.qvel, -1, 1))


@functools.cache
def _best_moves(size: int) -> np.ndarray:
    """By value iteration."""
    model = gym.make("FrozenLake-v1", map_name=f"{size}x{size}").unwrapped.P
    value = np.zeros(size * size)
    for _ in range(1000):
        q = [
            [sum(p * (r + 0.999 * value[s] * (not end)) for p, s, r, end in x) for x in by.values()]
            for by in model.values()
        ]
        value = np.max(q, 1)
    return np.argmax(q, 1)


def cross_lake(env: Any) -> int:
    return int(_best_moves(env.nrow)[env.s])


class Task(NamedTuple):
    make: Callable[[], gym.Env]
    episode_steps: int
    rule: Callable[[Any], Any]
    is_discrete: bool
    episodes: int = 50  # to score on


def _units(*arguments: Any, **keywords: Any) -> Callable[[], gym.Env]:
    return functools.partial(in_other_units, *arguments, **keywords)


def _suite(domain: str, task: str) -> Callable[[], gym.Env]:
    return functools.partial(ControlSuite, domain, task)


TUNING = {
    "Warehouse": Task(Warehouse, 60, Warehouse.rule, True),
    "Heating": Task(Heating, 96, Heating.rule, False),
    "Cart": Task(_units("CartPole-v1", [1e3, 1e3, 57, 57], 300, 1e-3), 500, balance_cart, True, 20),
    "Swing": Task(_units("Pendulum-v1", [500, 500, 0.01], 20, 1e3), 200, swing_pendulum, False),
    "Lake4": Task(_units("FrozenLake-v1"), 100, cross_lake, True, 300),
    "Balance": Task(_suite("cartpole", "balance"), 250, balance_suite_pole, False, 10),
}
REPORTED = {
    "Autoscaler": Task(Autoscaler, 120, Autoscaler.rule, True),
    "Infusion": Task(Infusion, 60, Infusion.rule, False),
    "Gymnast": Task(_units("Acrobot-v1", 100, -50, 250), 500, swing_acrobot, True, 30),
    "Pole": Task(_units("InvertedPendulum-v5", 1e-3, 0, 40), 1000, balance_pole, False, 10),
    "Lake8": Task(_units("FrozenLake8x8-v1"), 200, cross_lake, True, 200),
    "Reach": Task(_suite("reacher", "easy"), 250, reach, False, 30),
}
TASKS = TUNING | REPORTED

for _name, _task in TASKS.items():
    gym.register(f"{_name}-v0", _task.make, max_episode_steps=_task.episode_steps)
