"""Policy snapshots: taking one of any policy, and `load_policy`."""

import copy
import os
from pathlib import Path
from typing import Any

from rlweave.envs.spaces import Codec, space_from_data
from rlweave.framework.checkpoints import policy_path
from rlweave.framework.errors import CheckpointError, StateError
from rlweave.framework.files import read_file
from rlweave.policies.algorithms.bc import BCPolicy
from rlweave.policies.algorithms.dqn import DQNPolicy
from rlweave.policies.algorithms.latent import LatentActionPolicy
from rlweave.policies.algorithms.pg import PGPolicy
from rlweave.policies.algorithms.ppo import PPOPolicy
from rlweave.policies.algorithms.sac import SACPolicy
from rlweave.policies.algorithms.shield import ShieldedPolicy
from rlweave.policies.algorithms.td3 import TD3Policy
from rlweave.policies.core.wrapper import PolicyWrapper

# The policies that a snapshot may name. Their names are a part of the file format.
_STOCK: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(BCPolicy, DQNPolicy, PGPolicy, PPOPolicy, SACPolicy, TD3Policy),
        *(LatentActionPolicy, PolicyWrapper, ShieldedPolicy),
    )
}
# The options that change how a policy acts, but not the shape of any weight.
_ACTING_OPTIONS = ("activation", "squash", "threshold")


def take_snapshot(policy: Any) -> dict[str, Any] | None:
    """A copy of the policy as it is now, or `None` if it has no state to save."""
    if hasattr(type(policy), "snapshot"):  # not one that a wrapper passes on, which would omit it
        return policy.snapshot()
    if hasattr(policy, "state_dict"):
        return {"policy": None, "weights": copy.deepcopy(policy.state_dict())}
    return None


def read_snapshot(path: str | os.PathLike[str], *, best: bool = False) -> dict[str, Any]:
    """What a snapshot file holds, or a run folder's latest or best one."""
    file = folder = Path(path)
    if best and file.is_file():
        raise CheckpointError(f"{file} is one policy; for a run's best one, give the run's folder")
    if not file.is_file():
        file = policy_path(folder, "best" if best else "latest")
    if not file.is_file():
        if best and policy_path(folder, "latest").is_file():
            raise CheckpointError(
                f"{folder} has no best policy, because no evaluation chose one; load the latest one"
            )
        raise CheckpointError(f"there is no policy in {folder}; give the folder of a saved run")
    return read_file(file, "policy")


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
        if snapshot["policy"] is None:
            raise CheckpointError(
                f"{path} has a policy with its own class or networks; build it the same way, "
                "and call rlweave.load_policy(path, into=policy)"
            )
        into = build_policy(snapshot, device)
    if "options" not in snapshot:
        into.load_state_dict(snapshot["weights"])
        return into
    _require_alike(path, snapshot, into)
    into.load_weights(snapshot["weights"])
    return into


def build_policy(blueprint: dict[str, Any], device: str = "cpu") -> Any:
    """A stock policy with new weights, from what its `blueprint` method gave."""
    if (kind := _STOCK.get(blueprint["policy"])) is None:
        raise CheckpointError(f"this rlweave has no {blueprint['policy']}; upgrade rlweave")
    if "inner" in blueprint:
        first: Any = build_policy(blueprint["inner"], device)
    else:
        first = space_from_data(blueprint["observation_space"])
    actions: Any = space_from_data(blueprint["action_space"])
    if "inner" in blueprint and kind is not LatentActionPolicy and actions == first.action_space:
        actions = None  # as it was built, so that it passes on the inner policy's q_values
    return kind(
        first, action_space=actions, seed=blueprint["seed"], device=device, **blueprint["options"]
    )


def _require_alike(file: Path, blueprint: dict[str, Any], policy: Any) -> None:
    """The weights' shapes show every other difference in the networks."""
    differs = "{} has a policy with the {} {!r}; build it likewise".format
    for name, saved in blueprint["options"].items():
        if name in _ACTING_OPTIONS and saved != getattr(policy.options, name, None):
            raise StateError(differs(file, name, saved))
    # Observations' bounds do not matter.
    for name, form in (("observation_space", "shape"), ("action_space", "space")):
        saved = space_from_data(blueprint[name])
        if _in_order(saved, form) != _in_order(getattr(policy, name), form):
            raise StateError(differs(file, name, saved))
    if "inner" in blueprint and hasattr(policy, "inner"):
        _require_alike(file, blueprint["inner"], policy.inner)


def _in_order(space: Any, form: str) -> list[Any]:
    """Leaf by leaf, because Dict spaces are equal in any order."""
    return [(leaf.path, getattr(leaf, form)) for leaf in Codec(space).leaves]
