"""Reads a task's own rewards from under the wrappers that rescale them for learning."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from rlweave.envs.atari.wrappers import QuickReset, VectorLives
from rlweave.envs.gym.normalizing import reward_trackers
from rlweave.envs.layers import is_from, layers, replaced
from rlweave.envs.values import as_number, as_numbers
from rlweave.framework.errors import ConfigError


@dataclass(slots=True)
class Tally:
    """What the latest step earned, and whether learning should take it for an episode's end."""

    score: Any = 0.0
    lost_life: Any = None


class Meter(gym.Wrapper):
    """Adds up the rewards that pass, since a wrapper above may take several steps for one."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._total = 0.0

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self._total += as_number("reward", outcome[1])
        return outcome


class Tallied(gym.Wrapper):
    """Goes around a whole stack, and fills in the tally at each step."""

    def __init__(self, env: gym.Env, meter: Meter, tally: Tally, ale: Any) -> None:
        super().__init__(env)
        self._meter, self._tally, self._ale, self._ends_lives = meter, tally, ale, False
        for layer in layers(env) if ale else ():
            if isinstance(layer, gym.wrappers.AtariPreprocessing) and layer.terminal_on_life_loss:
                # It would start a new game. The manager ends the episode, and plays on.
                layer.terminal_on_life_loss, self._ends_lives = False, True

    def step(self, action: Any) -> Any:
        self._meter._total, lives = 0.0, self._ale and self._ale.lives()
        outcome = self.env.step(action)
        self._tally.score = self._meter._total
        has_lost = bool(lives) and 0 < self._ale.lives() < lives
        if has_lost and outcome[2] and not self._ale.game_over():
            raise ConfigError(
                "a wrapper ends the episode when a life is lost, so scores would not be whole "
                "games; use episodic_life=True in env_kwargs, or AtariPreprocessing's "
                "terminal_on_life_loss"
            )
        self._tally.lost_life = has_lost and self._ends_lives
        return outcome


def tallied(env: gym.Env, *, as_is: bool) -> tuple[gym.Env, Tally | None]:
    """The stack with a tally, or unchanged and without one if its rewards are its scores."""
    base: Any = env.unwrapped
    if is_from(base, "ale_py") and not as_is:
        if not any(isinstance(layer, QuickReset) for layer in layers(env)):
            env = replaced(env, base, QuickReset(base))
        task, ale = base, base.ale
    elif trackers := reward_trackers(env):
        task, ale = trackers[-1].env, None
    else:
        return env, None
    meter, tally = Meter(task), Tally()
    return Tallied(replaced(env, task, meter), meter, tally, ale), tally


class VectorMeter(VectorWrapper):
    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self._total = np.zeros(env.num_envs)

    def step(self, actions: Any) -> Any:
        outcome = self.env.step(actions)
        self._total += as_numbers("reward", outcome[1], self.num_envs)
        return outcome

    def take(self) -> Tally:
        score, self._total = self._total, np.zeros(self.num_envs)
        return Tally(score, self.env.lost_life if isinstance(self.env, VectorLives) else None)


def metered(env: VectorEnv) -> tuple[VectorEnv, VectorMeter | None]:
    games = [layer for layer in layers(env) if isinstance(layer, VectorLives)]
    if not (tasks := games or [tracker.env for tracker in reward_trackers(env)]):
        return env, None
    meter = VectorMeter(tasks[-1])
    return replaced(env, tasks[-1], meter), meter
