"""An environment as a stack of wrappers, single or vector."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorWrapper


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


def saves_itself(layer: Any) -> bool:
    return hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")


def is_from(layer: Any, package: str) -> bool:
    """Whether its class is, or derives from, one in `package`, which need not be installed."""
    return any(f"{kind.__module__}.".startswith(f"{package}.") for kind in type(layer).__mro__)
