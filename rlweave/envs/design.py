"""Environments whose design, such as a robot's leg lengths, can be changed between episodes."""

from collections.abc import Sequence
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from rlweave.framework.errors import ConfigError


class Designable(Protocol):
    """What an environment, or one of its wrappers, must have. It need not inherit from this."""

    design_space: gym.spaces.Box  # one axis of real numbers, with finite bounds

    def set_design(self, design: np.ndarray) -> None:
        """Take a design within `design_space`. `reset` is always called next."""


class WithDesign(gym.ObservationWrapper):
    """Gives a `Designable` environment a design, and appends that to its flattened observations.

    There it is scaled to [-1, 1]. It starts with `design`, or else with the centre of the space.
    """

    def __init__(self, env: gym.Env, design: Sequence[float] | None = None) -> None:
        super().__init__(env)
        self.design_space = space = _design_space_of(env)
        flat: Any = gym.spaces.flatten_space(env.observation_space)
        ones = np.ones(space.shape)
        low, high = self._joined(flat.low, -ones), self._joined(flat.high, ones)
        self.observation_space = gym.spaces.Box(low, high)
        self.set_design((space.low + space.high) / 2 if design is None else design)

    def set_design(self, design: Any) -> None:
        self.design = checked_design(design, self.design_space)
        self.env.get_wrapper_attr("set_design")(self.design.copy())
        self._observed = observed_design(self.design, self.design_space)

    def observation(self, observation: Any) -> np.ndarray:
        flat = gym.spaces.flatten(self.env.observation_space, observation)
        return self._joined(flat, self._observed)

    @staticmethod
    def _joined(state: Any, design: np.ndarray) -> np.ndarray:
        return np.concatenate([state, design], dtype=np.float32)


def observed_design(design: np.ndarray, space: gym.spaces.Box) -> np.ndarray:
    """Designs [..., size] as observations hold them: each range is mapped to [-1, 1].

    Numbers that are all positive act as a bias. A critic whose values are rising then learns that
    larger is better, and the swarm runs to the upper bounds.
    """
    low, high = space.low.astype(float), space.high.astype(float)
    return (2 * design - (low + high)) / np.where(high > low, high - low, np.inf)


def design_wrapper(design: Sequence[float] | None = None) -> str:
    """`WithDesign` as text, for a config's `wrappers`."""
    return f"{__name__}:WithDesign({None if design is None else [*map(float, design)]})"


def _design_space_of(env: gym.Env) -> gym.spaces.Box:
    name = env.spec.id if env.spec else type(env.unwrapped).__name__
    if missing := [x for x in ("design_space", "set_design") if not env.has_wrapper_attr(x)]:
        raise ConfigError(
            f"{name} has no {' and no '.join(missing)}, so its design cannot be changed; give it "
            "a Box called design_space and a method set_design(design), as rlweave/DesignPoint-v0 "
            "has"
        )
    space = env.get_wrapper_attr("design_space")
    is_real = isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating)
    if not (is_real and len(space.shape) == 1 and space.shape[0] and space.is_bounded()):
        raise ConfigError(
            f"the design_space of {name} is {space}; make it a Box of real numbers with one axis "
            "and finite bounds, such as Box(0.0, 1.0, (2,))"
        )
    return space


def checked_design(design: Any, space: gym.spaces.Box) -> np.ndarray:
    """`design` as an array of the space's dtype, or a `ConfigError` if it lies outside."""
    try:
        array = np.array(design, space.dtype)  # rounded as the bounds were
    except (TypeError, ValueError):
        array = np.zeros(0, space.dtype)
    if array not in space:
        low, high = (", ".join(f"{x:g}" for x in bound) for bound in (space.low, space.high))
        raise ConfigError(
            f"{design} is not a design of this environment; give {space.shape[0]} numbers, from "
            f"[{low}] to [{high}]"
        )
    return array
