"""Policy snapshots: taking one of any policy, and `load_policy`."""

import copy
import os
from importlib import import_module
from pathlib import Path
from typing import Any

from rlweave.envs.spaces import space_from_data
from rlweave.framework.checkpoints import policy_path
from rlweave.framework.errors import CheckpointError, StateError
from rlweave.framework.files import read_file

# The policies that a snapshot may name, with their modules.
_STOCK = {
    "BCPolicy": "bc",
    "DQNPolicy": "dqn",
    "LatentActionPolicy": "latent",
    "PGPolicy": "pg",
    "PPOPolicy": "ppo",
    "PolicyWrapper": "wrapper",
    "SACPolicy": "sac",
    "ShieldedPolicy": "shield",
    "TD3Policy": "td3",
}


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
    snapshot = read_snapshot(path, best=best)
    if into is None:
        if snapshot["policy"] not in _STOCK:
            raise CheckpointError(
                f"{path} has a policy with its own class or networks; build it the same way, "
                "and call rlweave.load_policy(path, into=policy)"
            )
        into = build_policy(snapshot, device)
    if "options" not in snapshot:
        into.load_state_dict(snapshot["weights"])
        return into
    _require_alike(Path(path), snapshot, into)
    into.load_weights(snapshot["weights"])
    return into


def build_policy(blueprint: dict[str, Any], device: str = "cpu") -> Any:
    """A stock policy with new weights, from what its `blueprint` method gave."""
    name = blueprint["policy"]
    kind = getattr(import_module(f"rlweave.policies.{_STOCK[name]}"), name)
    if "inner" in blueprint:
        first = build_policy(blueprint["inner"], device)
    else:
        first = space_from_data(blueprint["observation_space"])
    actions, options = space_from_data(blueprint["action_space"]), blueprint["options"]
    return kind(first, action_space=actions, seed=blueprint["seed"], device=device, **options)


def _require_alike(file: Path, blueprint: dict[str, Any], policy: Any) -> None:
    """The weights' shapes show every other difference in the networks."""
    saved = blueprint["options"]["activation"], space_from_data(blueprint["action_space"])
    if saved != (policy.options.activation, policy.action_space):
        raise StateError(f"{file} has a policy with {saved[0]} and {saved[1]}; build it likewise")
    if "inner" in blueprint and hasattr(policy, "inner"):
        _require_alike(file, blueprint["inner"], policy.inner)
