"""Finds whether environments save their own state, so that a resume need replay no actions."""

import zlib
from collections import deque
from random import Random
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from rlweave.envs.gym.scores import Meter, Tallied, VectorMeter
from rlweave.envs.layers import layers, saves_itself

# Their only state that matters is the step count, or statistics that are saved apart.
_STOCK_WRAPPERS = (
    gym.wrappers.TimeLimit,
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
    gym.wrappers.NormalizeReward,
    Meter,
    Tallied,
)

_STOCK_VECTOR_WRAPPERS = (
    VectorMeter,
    gym.wrappers.vector.NormalizeReward,
    gym.wrappers.vector.ClipReward,
    gym.wrappers.vector.DtypeObservation,
    gym.wrappers.vector.FlattenObservation,
)


def saves_all(env: gym.Env) -> bool:
    """Whether the environment's own `state_dict`s hold everything, so that no replay is needed."""
    return all(saves_itself(layer) or type(layer) in _STOCK_WRAPPERS for layer in layers(env))


def own_vector_state(env: VectorEnv) -> Any:
    """What has the `state_dict` and `load_state_dict` of the whole stack, or `None`."""
    layer = next(layer for layer in layers(env) if type(layer) not in _STOCK_VECTOR_WRAPPERS)
    if saves_itself(layer):
        return layer
    is_cartpole = type(layer).__module__ == "gymnasium.envs.classic_control.cartpole"
    return _CartPoles(layer) if is_cartpole else None


class _CartPoles:
    """Gymnasium's own vector version of CartPole."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def state_dict(self) -> dict[str, Any]:
        arrays = {name: getattr(self._env, name) for name in ("state", "steps", "prev_done")}
        return {"arrays": arrays, "np_random": self._env.np_random.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._env).update(state["arrays"])
        self._env.np_random.bit_generator.state = state["np_random"]


def fingerprints(env: Any) -> dict[str, int]:
    """Checksums of the numbers and generators in the attributes of layers that nothing saves.

    A replay brings back only what one episode sets. These show whether anything else was there.
    """
    inner = env.unwrapped.inner_layers() if hasattr(env.unwrapped, "inner_layers") else ()
    found = {}
    for layer in () if saves_itself(env.unwrapped) else (*layers(env), *inner):
        if type(layer).__module__.startswith(("gymnasium.", "rlweave.")) or saves_itself(layer):
            continue
        for name, value in vars(layer).items():
            if (numbers := _numbers(value)) is not None:
                found[f"{type(layer).__name__}.{name}"] = zlib.crc32(numbers)
    return found


def _numbers(value: Any) -> bytes | None:
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state).encode()
    if isinstance(value, Random | np.random.RandomState):
        return repr(value.getstate() if isinstance(value, Random) else value.get_state()).encode()
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.dtype.kind in "biuf" else None
    items = value.values() if isinstance(value, dict) else value
    items = [*items] if isinstance(value, dict | list | set | deque) else [value]
    is_plain = all(isinstance(item, int | float | np.number) for item in items)
    return repr(items).encode() if is_plain else None
