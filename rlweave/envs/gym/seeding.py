"""Puts under an episode's seed what `reset(seed=…)` leaves out.

That is the spaces' generators, and Box2D's world.
"""

import hashlib
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from rlweave.envs.layers import is_from, layers
from rlweave.framework.errors import ConfigError

_KEEP_THEIR_WORLD = "gymnasium.envs.box2d.bipedal_walker", "gymnasium.envs.box2d.car_racing"


class _SpaceGenerator(np.random.Generator):
    """Marks the spaces that belong to some environment already."""


class Seeding:
    """Gives all of one environment's spaces one generator, which is quick to seed."""

    def __init__(self, env: Any) -> None:
        self.bits = np.random.PCG64(0)
        generator = _SpaceGenerator(self.bits)
        own: list[Any] = []
        copies: dict[int, Any] = {}
        for layer in layers(env):
            for name, space in _spaces_of(layer).items():
                # One that a class or a module holds would mix the draws of several environments.
                if any(type(part._np_random) is _SpaceGenerator for part in _parts(space)):
                    space = vars(layer)[name] = deepcopy(space, copies)
                own += _parts(space)
        for part in own:
            part._np_random = generator
        base = env.unwrapped
        self._box2d = base if any(is_from(base, name) for name in _KEEP_THEIR_WORLD) else None

    def begin(self, seed: int) -> None:
        """Call this before `reset`. `Space.seed` would take longer than a short episode."""
        state = int.from_bytes(hashlib.blake2b(seed.to_bytes(4), digest_size=16).digest())
        self.bits.state = {
            "bit_generator": "PCG64",
            "state": {"state": state, "inc": 1},
            "has_uint32": 0,
            "uinteger": 0,
        }
        if (env := self._box2d) is not None:
            # A used world solves its contacts in an order that earlier episodes decided.
            env._destroy()
            env.world = type(env.world)(gravity=tuple(env.world.gravity))


def require_seeded_task(spec: EnvSpec, kwargs: dict[str, Any]) -> None:
    given = spec.kwargs | kwargs
    if "frozen_lake" in str(spec.entry_point) and not (given.get("map_name", 1) or "desc" in given):
        raise ConfigError(
            "with map_name=None, each FrozenLake draws a map of its own, whatever the seed; give "
            "one as desc, such as from generate_random_map(seed=0)"
        )


def _spaces_of(layer: Any) -> dict[str, Any]:
    of_class = {x: getattr(type(layer), x, None) for x in ("observation_space", "action_space")}
    return {k: x for k, x in (of_class | vars(layer)).items() if isinstance(x, spaces.Space)}


def _parts(space: Any) -> Iterator[Any]:
    yield space
    if isinstance(space, spaces.Dict | spaces.Tuple | spaces.OneOf):
        for child in space.values() if isinstance(space, spaces.Dict) else space.spaces:
            yield from _parts(child)
