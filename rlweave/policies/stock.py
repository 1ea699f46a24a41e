"""Builds policies again from what their files say, which for the stock ones is a name."""

import os
from pathlib import Path
from typing import Any

from rlweave.envs.spaces import space_from_data
from rlweave.framework.errors import CheckpointError
from rlweave.policies import algorithms
from rlweave.policies.core import PolicyWrapper
from rlweave.policies.core.loading import load_into, read_snapshot

# The policies that a file may name without a module. Their names are a part of the file format.
_STOCK: dict[str, Any] = {"PolicyWrapper": PolicyWrapper} | {
    name: getattr(algorithms, name) for name in algorithms.__all__ if name.endswith("Policy")
}


def load_policy(
    path: str | os.PathLike[str], *, best: bool = False, into: Any = None, device: str = "cpu"
) -> Any:
    """A run folder's latest or best policy, or the one in a snapshot file, ready to `act`.

    Snapshots hold no code. So for a policy class or a network of your own, build the policy
    again and pass it as `into`.
    """
    return policy_from(read_snapshot(path, best=best), Path(path), into, device)


def policy_from(snapshot: dict[str, Any], path: Path, into: Any = None, device: str = "cpu") -> Any:
    if into is None:
        if not can_build(snapshot):
            raise CheckpointError(
                f"{path} has a policy with its own class, networks or hooks; build it the same "
                "way, and call rlweave.load_policy(path, into=policy)"
            )
        into = build_policy(snapshot, device)
    return load_into(into, snapshot, path)


def can_build(blueprint: dict[str, Any]) -> bool:
    is_named = blueprint["policy"] is not None and ":" not in blueprint["policy"]
    return is_named and ("inner" not in blueprint or can_build(blueprint["inner"]))


def build_policy(blueprint: dict[str, Any], device: str = "cpu") -> Any:
    """A stock policy with new weights, from what its `blueprint` method gave."""
    if (kind := _STOCK.get(blueprint["policy"])) is None:
        raise CheckpointError(f"this rlweave has no {blueprint['policy']}; upgrade rlweave")
    if "inner" in blueprint:
        first: Any = build_policy(blueprint["inner"], device)
    else:
        first = space_from_data(blueprint["observation_space"])
    actions: Any = space_from_data(blueprint["action_space"])
    if (
        "inner" in blueprint
        and kind is not algorithms.LatentActionPolicy
        and actions == first.action_space
    ):
        actions = None  # as it was built, so that it passes on the inner policy's q_values
    return kind(
        first, action_space=actions, seed=blueprint["seed"], device=device, **blueprint["options"]
    )
