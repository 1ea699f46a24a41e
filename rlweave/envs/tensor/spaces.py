"""A simulator's spaces as Gymnasium's, whatever classes it has for them, or none."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from rlweave.envs.spaces import PrivilegedDict
from rlweave.framework.devices import dtype_of
from rlweave.framework.errors import ConfigError

# Where these two are all the groups, mjlab's and MuJoCo Playground's trainers give one to each.
_PAIRS = (("actor", "critic"), ("state", "privileged_state"))
_ACTORS = ("actor", "policy")


def as_space(space: Any) -> spaces.Space:
    if isinstance(space, spaces.Space):
        return space
    if isinstance(getattr(space, "spaces", None), dict):
        return spaces.Dict([(key, as_space(part)) for key, part in space.spaces.items()])
    if all(hasattr(space, name) for name in ("low", "high", "shape")):
        dtype: Any = np.dtype(getattr(space, "dtype", np.float32))
        low, high = (np.broadcast_to(x, tuple(space.shape)) for x in (space.low, space.high))
        if dtype.kind == "f":  # Gymnasium would warn of the rounding
            low, high = low.astype(dtype), high.astype(dtype)
        return spaces.Box(low, high, dtype=dtype)
    raise ConfigError(
        f"the simulator's space {space!r} is of no kind that is known; give it Gymnasium's spaces "
        "as single_observation_space and single_action_space"
    )


def space_of(obs: Any) -> spaces.Space:
    """For a simulator that declares none, from a batch of its observations."""
    if not isinstance(obs, Tensor):
        if not hasattr(obs, "keys"):
            raise ConfigError(f"a simulator's observations are tensors, not {type(obs).__name__}")
        return spaces.Dict([(key, space_of(part)) for key, part in obs.items()])
    dtype: Any = np.dtype(np.float32) if obs.is_floating_point() else dtype_of(obs)
    low, high = {"b": (0, 1), "u": (0, 255)}.get(dtype.kind, (-np.inf, np.inf))
    return spaces.Box(low, high, tuple(obs.shape[1:]), dtype)


def with_groups(space: spaces.Space, assigned: Mapping[str, Sequence[str]]) -> spaces.Space:
    """Marks who sees which group: as it is `assigned`, or else by the groups' names.

    A name cannot tell whether a critic's group replaces the actor's or adds to it. Seeing more
    does a critic no harm, so it gets them all.
    """
    if not isinstance(space, spaces.Dict):
        return space
    marked, names = PrivilegedDict([*space.items()]), [*map(str, space.keys())]
    public = [x for x in names if x not in ("critic", "teacher") and "privileged" not in x]
    actors = next((assigned[x] for x in _ACTORS if x in assigned), None)
    if actors is None:
        actors = [x for x in _ACTORS if x in names][:1] or public or names
        marked.doubtful_keys = tuple(x for x in public if x not in actors)
    critics = next(([y] for x, y in _PAIRS if {x, y} == {*names}), names)
    marked.actor_keys, marked.critic_keys = tuple(actors), tuple(assigned.get("critic", critics))
    return space if {*marked.actor_keys} == {*marked.critic_keys} == {*names} else marked


def bounded(space: Any, bound: float) -> spaces.Space:
    """The action space, with ±`bound` wherever a Box goes beyond that."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, bounded(part, bound)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(bounded(part, bound) for part in space)
    if not isinstance(space, spaces.Box):
        return space
    low, high = (x.clip(-bound, bound).astype(space.dtype) for x in (space.low, space.high))
    if (low < space.low).any() or (high > space.high).any():
        raise ConfigError(f"action_bound {bound} leaves nothing of {space}; raise it")
    return spaces.Box(low, high, dtype=space.dtype)
