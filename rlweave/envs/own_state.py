"""Finds whether environments save their own state, so that a resume need replay no actions."""

from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from rlweave.envs.layers import layers, saves_itself
from rlweave.envs.scores import Meter, Tallied, VectorMeter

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
