"""Asks a goal environment, in Gymnasium-Robotics' convention, how steps fare under any goal."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from rlweave.envs.spaces import Codec
from rlweave.envs.values import as_flag
from rlweave.framework.errors import ConfigError, EnvError, NonFiniteError
from rlweave.framework.tree import Tree

_KEYS = ("achieved_goal", "desired_goal")


class GoalRules:
    """An environment's `compute_reward` and `compute_terminated`, on rows of stored goals.

    `info` is a dict of arrays with one row for each goal. The environment is never stepped.
    """

    def __init__(self, env: gym.Env) -> None:
        if not isinstance(env, gym.Env):
            raise ConfigError(
                f"goals are judged by one Gymnasium environment, not by {type(env).__name__}; "
                "give one of its own, such as gymnasium.make(ID)"
            )
        self._name, space = type(env.unwrapped).__name__, env.observation_space
        if not isinstance(space, gym.spaces.Dict) or set(_KEYS) - set(space):
            raise ConfigError(
                f"{self._name} is no goal environment: its observations must be a Dict with "
                f"achieved_goal and desired_goal, and are {' '.join(str(space).split())}"
            )
        achieved, self._codec = (Codec(space[key]) for key in _KEYS)
        if _form(achieved) != _form(self._codec):
            raise ConfigError(
                f"{self._name}'s achieved_goal, {achieved.space}, cannot stand in for its "
                f"desired_goal, {self._codec.space}; give them the same shape and dtype"
            )
        self._reward = _method(env, "compute_reward")
        self._terminated = _method(env, "compute_terminated")
        self.knows_termination = self._terminated is not None
        if self._reward is None:
            raise ConfigError(
                f"{self._name} is no goal environment: give it the method "
                "compute_reward(achieved_goal, desired_goal, info), for batches of goals"
            )

    def rewards(self, achieved: Tree, desired: Tree, info: dict[str, Any]) -> np.ndarray:
        """float32 [rows], from one call."""
        leaves = [self._codec.from_tree(goal) for goal in (achieved, desired)]
        given = self._call("compute_reward", self._reward, *map(self._codec.nest, leaves), info)
        rewards, rows = np.asarray(given, np.float32), len(leaves[0][0])
        if rewards.shape != (rows,):
            raise EnvError(
                f"{self._name}.compute_reward gave shape {rewards.shape} for {rows} goals; it must "
                "give one reward for each, as np.linalg.norm(…, axis=-1) does, and "
                "no wrapper may stack or reshape the goals"
            )
        if not np.isfinite(rewards).all():
            raise NonFiniteError(f"{self._name}.compute_reward gave a reward that is not finite")
        return rewards

    def terminations(self, achieved: Tree, desired: Tree, info: dict[str, Any]) -> np.ndarray:
        """bool [rows], from a call for each: Gymnasium-Robotics gives one answer for any batch."""
        steps = list(zip(self._rows(achieved), self._rows(desired), strict=True))
        infos = [{key: rows[k] for key, rows in info.items()} for k in range(len(steps))]
        ask: Any = self._terminated
        return self._call(
            "compute_terminated",
            lambda: np.array(
                [as_flag("its answer", ask(*s, i)) for s, i in zip(steps, infos, strict=True)], bool
            ),
        )

    def _rows(self, goals: Tree) -> Any:
        if self._codec.is_plain:
            return goals
        return map(self._codec.nest, zip(*self._codec.from_tree(goals), strict=True))

    def _call(self, name: str, function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except (Exception, SystemExit) as error:
            raise EnvError(
                f"{self._name}.{name} failed ({type(error).__name__}: {error}); compute_reward "
                "gets a batch of goals and compute_terminated one, and their info holds only the "
                "collector's info_keys"
            ) from error


def _form(codec: Codec) -> dict[Any, Any]:
    return {leaf.path: (leaf.shape, leaf.dtype) for leaf in codec.leaves}


def _method(env: gym.Env, name: str) -> Callable[..., Any] | None:
    """`None` if it is missing, or left abstract in a subclass of `GoalEnv`."""
    method = env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return None if getattr(method, "__isabstractmethod__", False) else method
