"""Policy snapshots: taking one of any policy, reading it, and loading it."""

import copy
import os
from pathlib import Path
from typing import Any

from rlweave.framework.checkpoints import RESCUED, policy_path
from rlweave.framework.errors import CheckpointError, ConfigError, StateError, suggest
from rlweave.framework.files import read_file
from rlweave.policies.core import format1, format2
from rlweave.policies.core.meaning import is_fact


def class_path(kind: type) -> str:
    """How a file names a policy's class. Ours go without their modules, so that they may move."""
    is_ours = kind.__module__.startswith("rlweave.")
    return kind.__name__ if is_ours else f"{kind.__module__}:{kind.__qualname__}"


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
        rescued = policy_path(folder, RESCUED)
        fix = (
            f"its run failed, and left {rescued}"
            if rescued.is_file()
            else "give the folder of a saved run"
        )
        raise CheckpointError(f"there is no policy in {folder}; {fix}")
    return read_file(file, "policy")


def group_snapshot(snapshot: dict[str, Any], group: str | None, path: Path) -> dict[str, Any]:
    """One policy's snapshot out of a team's. A lone group needs no name."""
    if (members := snapshot.get("members")) is None:
        if group is not None:
            raise ConfigError(f"{path} has one policy, and no groups; leave out the group")
        return snapshot
    if group is None and len(members) > 1:
        raise ConfigError(f"{path} has a policy for each of {', '.join(members)}; name one group")
    if (group := group or next(iter(members))) not in members:
        raise ConfigError(f"{path} has no group {group!r}; {suggest(group, members)}")
    if members[group] is None:
        raise CheckpointError(f"in {path}, {group} was scripted, and so it has nothing to load")
    return members[group]


def load_into(policy: Any, snapshot: dict[str, Any], path: Path) -> Any:
    if hasattr(type(policy), "load_snapshot"):
        policy.load_snapshot(snapshot, path)
        return policy
    snapshot = group_snapshot(snapshot, None, path)
    weights = snapshot["weights"]
    try:
        if "options" not in snapshot:
            policy.load_state_dict(weights)
        elif any(map(is_fact, format2.upgraded(dict(weights)))):
            policy.load_weights(weights)
        else:
            policy.load_weights(weights | format1.file_facts(snapshot, policy))
    except StateError as error:
        raise StateError(f"{path}: {error}") from error
    return policy
