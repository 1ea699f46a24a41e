"""Wrappers with running statistics: finding them, saving them, and handing them to the policy."""

from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorActionWrapper, VectorEnv, VectorRewardWrapper

from rlweave.envs.design import WithDesign
from rlweave.envs.layers import layers, replaced, saves_itself
from rlweave.envs.spaces import BoxToNormalize, Codec
from rlweave.envs.wrappers import SelectObservation
from rlweave.framework.errors import ConfigError

_NORMALIZERS = gym.wrappers.NormalizeObservation, gym.wrappers.vector.NormalizeObservation
_OBSERVATION_WRAPPERS = gym.ObservationWrapper, gym.vector.VectorObservationWrapper
_REWARD_WRAPPERS = gym.RewardWrapper, VectorRewardWrapper
_ACTION_WRAPPERS = gym.ActionWrapper, VectorActionWrapper
_REARRANGERS = (
    gym.wrappers.FrameStackObservation,
    gym.wrappers.FlattenObservation,
    gym.wrappers.ReshapeObservation,
    gym.wrappers.vector.FlattenObservation,
    SelectObservation,
    WithDesign,
)
_MOMENTS = "mean", "var", "count"
_INSTEAD = "or leave it out and set the policy's normalize_observations"


def _moments(layer: Any) -> dict[str, Any]:
    """Its `RunningMeanStd`s, whichever library they come from."""
    return {
        name: value
        for name, value in vars(layer).items()
        if getattr(value, "__dict__", {}).keys() >= {*_MOMENTS}
    }


def _wrappers(env: Any) -> list[Any]:
    return [*layers(env)][:-1]


def _space(layer: Any) -> Any:
    is_vector = isinstance(layer, VectorEnv)
    return layer.single_observation_space if is_vector else layer.observation_space


def _tracks_observations(layer: Any) -> bool:
    shapes = [np.shape(moments.mean) for moments in _moments(layer).values()]
    if isinstance(layer, _OBSERVATION_WRAPPERS):
        return bool(shapes)
    return any(shape and shape == _space(layer).shape for shape in shapes)


def reward_trackers(env: Any) -> list[Any]:
    """The wrappers whose rewards depend on what they have seen, outermost first."""
    return [
        layer
        for layer in _wrappers(env)
        if (_moments(layer) and not isinstance(layer, _OBSERVATION_WRAPPERS))
        or (isinstance(layer, _REWARD_WRAPPERS) and saves_itself(layer))
    ]


def without_observation_statistics(env: Any) -> tuple[Any, Any]:
    """The stack without `NormalizeObservation`, and the space that asks the policy to do its job.

    Only there do the statistics reach evaluation, policy files, workers and exported models.
    """
    wrappers = _wrappers(env)
    for k, layer in enumerate(wrappers):
        if _tracks_observations(layer) and getattr(layer, "update_running_mean", True):
            _require_policy_can_replace(layer, wrappers[:k])
            env, raw = without_observation_statistics(replaced(env, layer, layer.env))
            if not isinstance(raw, gym.spaces.Box) or Codec(raw).leaves[0].is_image:
                raise ConfigError(
                    f"the policy does {type(layer).__name__}'s job only for a Box that is no "
                    "image; leave it out, as the policy scales images and choices itself"
                )
            return env, BoxToNormalize(raw.low, raw.high, dtype=raw.dtype)
    return env, _space(env)


def _require_policy_can_replace(layer: Any, outer: list[Any]) -> None:
    lost = f"the statistics of {type(layer).__name__} would not reach evaluation or a saved policy"
    if type(layer) not in _NORMALIZERS:
        raise ConfigError(f"{lost}; use Gymnasium's NormalizeObservation, {_INSTEAD}")
    for above in outer:
        if not _keeps_values(above):
            raise ConfigError(
                f"{lost} from under {type(above).__name__}; make it the last wrapper, {_INSTEAD}, "
                "which also clips to ±10"
            )


def _keeps_values(layer: Any) -> bool:
    """Whether it is all the same to normalise before this wrapper or after it."""
    if type(layer) in _REARRANGERS:
        return True
    if isinstance(layer, _OBSERVATION_WRAPPERS) or _space(layer) is not _space(layer.env):
        return False
    is_known = type(layer).__module__.startswith(("gymnasium.", "rlweave."))
    return is_known or isinstance(layer, _REWARD_WRAPPERS + _ACTION_WRAPPERS)


class Statistics:
    """The running statistics in some stacks, and the sums that feed them."""

    def __init__(self, envs: list[Any]) -> None:
        self._stacks = [[x for x in _wrappers(env) if _moments(x)] for env in envs]
        self.exist = any(self._stacks)

    def save(self) -> list[Any]:
        return deepcopy([[_state(layer) for layer in stack] for stack in self._stacks])

    def load(self, saved: list[Any]) -> None:
        for stack, states in zip(self._stacks, deepcopy(saved), strict=True):
            for layer, state in zip(stack, states, strict=True):
                vars(layer).update(state["sums"])
                for name, moments in _moments(layer).items():
                    vars(moments).update(state["moments"][name])


def _state(layer: Any) -> dict[str, Any]:
    moments = {name: {k: vars(x)[k] for k in _MOMENTS} for name, x in _moments(layer).items()}
    numbers = np.ndarray | np.number | float | int
    sums = {name: value for name, value in vars(layer).items() if isinstance(value, numbers)}
    return {"moments": moments, "sums": sums}
