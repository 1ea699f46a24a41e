"""Which keys of a Dict observation the actor sees, and which the critic."""

import warnings
from collections.abc import Sequence
from typing import Any

from gymnasium import Space, spaces

from rlweave.envs.spaces import PrivilegedDict
from rlweave.framework.errors import ConfigError, RlweaveWarning, suggest

ALL = "*"
_NAMES = ("actor_keys", "critic_keys")


def settled_keys(space: Space, options: Any) -> dict[str, tuple[str, ...]]:
    """The two options, checked and in the space's order. A simulator's groups fill empty ones."""
    settled: dict[str, tuple[str, ...]] = {}
    if getattr(space, "doubtful_keys", ()) and getattr(options, "actor_keys", None) == ():
        warnings.warn(
            f"the actor sees only {', '.join(space.actor_keys)}, and not "  # type: ignore[attr-defined]
            f"{', '.join(space.doubtful_keys)}, which may be privileged; to choose, give "  # type: ignore[attr-defined]
            "actor_keys (--policy.actor-keys), or give the simulator obs_groups",
            RlweaveWarning,
            stacklevel=2,
        )
    for name in (name for name in _NAMES if hasattr(options, name)):
        default = getattr(space, name) if isinstance(space, PrivilegedDict) else ()
        if not (keys := getattr(options, name) or default) or ALL in keys:
            settled[name] = ()
            continue
        if not isinstance(space, spaces.Dict):
            raise ConfigError(
                f"{name} chooses among the keys of a Dict observation, but this one is {space}; "
                "leave it out"
            )
        known = [*map(str, space.spaces)]
        for key in (key for key in keys if key not in known):
            raise ConfigError(f"{name}: the observation has no {key!r}; {suggest(key, known)}")
        settled[name] = tuple(key for key in known if key in keys)
    return settled


def part_of(space: Any, keys: Sequence[str]) -> Space:
    """The space with only these keys, or all of it if there are none."""
    return spaces.Dict([(k, x) for k, x in space.items() if str(k) in keys]) if keys else space
