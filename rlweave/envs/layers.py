"""An environment as a stack of wrappers, single or vector."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper

ENDLESS = 2**31 - 1  # as a limit in C++


def layers(env: Any) -> Iterator[Any]:
    """From the outermost wrapper to the environment itself."""
    yield env
    if isinstance(env, gym.Wrapper | VectorWrapper):
        yield from layers(env.env)


def replaced(env: Any, old: Any, new: Any) -> Any:
    """The stack, with `new` where the layer `old` was."""
    if env is old:
        return new
    next(layer for layer in layers(env) if layer.env is old).env = new
    return env


def source_of(env: Any) -> int:
    """The identity of the object that holds the episode."""
    base = env.unwrapped
    return id(next(base.inner_layers()) if hasattr(type(base), "inner_layers") else base)


def saves_itself(layer: Any) -> bool:
    return hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")


def is_from(layer: Any, package: str) -> bool:
    """Whether its class is, or derives from, one in `package`, which need not be installed."""
    return any(f"{kind.__module__}.".startswith(f"{package}.") for kind in type(layer).__mro__)


def step_limit(env: Any) -> int | None:
    """A number of steps within which each episode ends, if the stack is known to have one."""
    return min(filter(None, map(_own_limit, layers(env))), default=None)


def _own_limit(layer: Any) -> int | None:
    if isinstance(layer, gym.wrappers.TimeLimit):
        return layer._max_episode_steps
    if isinstance(layer, SyncVectorEnv):
        return step_limit(layer.envs[0])
    if is_from(layer, "envpool"):
        limit = layer.config["max_episode_steps"]
        return limit if limit < ENDLESS else None
    if is_from(layer, "ale_py.env"):
        return layer.ale.getInt("max_num_frames_per_episode")
    return vars(layer).get("max_episode_steps") if isinstance(layer, VectorEnv) else None
