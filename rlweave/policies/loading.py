"""Policy snapshots: taking one of any policy, and `load_policy`."""

import copy
import os
from pathlib import Path
from typing import Any

from rlweave.envs.spaces import space_from_data
from rlweave.framework.checkpoints import policy_path
from rlweave.framework.errors import CheckpointError, StateError
from rlweave.framework.files import read_file
from rlweave.policies.dqn import DQNPolicy
from rlweave.policies.pg import PGPolicy
from rlweave.policies.ppo import PPOPolicy
from rlweave.policies.sac import SACPolicy
from rlweave.policies.td3 import TD3Policy

_STOCK = {kind.__name__: kind for kind in (DQNPolicy, PGPolicy, PPOPolicy, SACPolicy, TD3Policy)}


def take_snapshot(policy: Any) -> dict[str, Any] | None:
    """A copy of the policy as it is now, or `None` if it has no state to save."""
    if hasattr(type(policy), "snapshot"):  # not one that a wrapper passes on, which would omit it
        return policy.snapshot()
    if hasattr(policy, "state_dict"):
        return {"policy": None, "weights": copy.deepcopy(policy.state_dict())}
    return None


def load_policy(
    path: str | os.PathLike[str], *, best: bool = False, into: Any = None, device: str = "cpu"
) -> Any:
    """A run folder's latest or best policy, or the one in a snapshot file, ready to `act`.

    Snapshots hold no code. So for a policy class or a network of your own, build the policy
    again and pass it as `into`.
    """
    file = folder = Path(path)
    if not file.is_file():
        file = policy_path(folder, "best" if best else "latest")
    if not file.is_file():
        if best and policy_path(folder, "latest").is_file():
            raise CheckpointError(
                f"{folder} has no best policy, because it was never evaluated; load the latest one"
            )
        raise CheckpointError(f"there is no policy in {folder}; give the folder of a saved run")
    snapshot = read_file(file, "policy")
    if into is None:
        if snapshot["policy"] not in _STOCK:
            raise CheckpointError(
                f"{file} is of a policy with its own class or networks; build it the same way, "
                "and call rlweave.load_policy(path, into=policy)"
            )
        spaces = [space_from_data(snapshot[key]) for key in ("observation_space", "action_space")]
        kind: Any = _STOCK[snapshot["policy"]]
        into = kind(*spaces, seed=snapshot["seed"], device=device, **snapshot["options"])
    if "options" not in snapshot:
        into.load_state_dict(snapshot["weights"])
        return into
    # The weights' shapes show every other difference in the networks.
    saved = snapshot["options"]["activation"], space_from_data(snapshot["action_space"])
    if saved != (into.options.activation, into.action_space):
        raise StateError(f"{file} is of a policy with {saved[0]} and {saved[1]}; build it likewise")
    into.load_weights(snapshot["weights"])
    return into
