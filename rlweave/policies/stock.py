"""Builds policies again from what their files say: a class's name, options and spaces."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rlweave.envs.agents.groups import Group
from rlweave.envs.spaces import space_from_data
from rlweave.framework.errors import CheckpointError, ConfigError
from rlweave.framework.origins import is_elsewhere, is_run, require_own_module
from rlweave.framework.user_code import import_users, is_target, located
from rlweave.policies import algorithms
from rlweave.policies.core import Policy, PolicyWrapper
from rlweave.policies.core.loading import group_snapshot, load_into, read_snapshot
from rlweave.policies.core.team import Team

# The policies that a file may name without a module. Their names are a part of the file format.
_STOCK: dict[str, Any] = {"PolicyWrapper": PolicyWrapper} | {
    name: getattr(algorithms, name) for name in algorithms.__all__ if name.endswith("Policy")
}


class UnbuildableError(CheckpointError):
    """A policy that its file does not say how to build."""


def load_policy(
    path: str | os.PathLike[str],
    *,
    best: bool = False,
    group: str | None = None,
    into: Any = None,
    device: str = "cpu",
    trust_code: bool = False,
) -> Any:
    """A run folder's latest or best policy, or the one in a snapshot file, ready to `act`.

    Snapshots hold no code. A subclass of `Policy` of your own is imported from your installation
    or working directory, and from the run's folder only with `trust_code`. For a policy that was
    given networks, build it again and pass it as `into`.

    A run of several agents gives a `Team`, or with `group` that group's policy.

    A policy that is built here has its networks on `device`.
    """
    snapshot = read_snapshot(path, best=best)
    if group is not None:
        snapshot = group_snapshot(snapshot, group, Path(path))
    if into is None:
        into = rebuilt(snapshot, Path(path), device=device, trust_code=trust_code)
    return load_into(into, snapshot, Path(path))


def rebuilt(
    snapshot: dict[str, Any], path: Path, *, device: str = "cpu", trust_code: bool = False
) -> Any:
    """A policy for the weights of the snapshot that was read from `path`."""
    if members := snapshot.get("members"):
        if scripted := [name for name, member in members.items() if member is None]:
            why = f"has a team in which {scripted[0]} is scripted; load one other group, or"
            raise UnbuildableError(f"{path} {why} build the team again and pass it as `into`")
        build = partial(rebuilt, path=path, device=device, trust_code=trust_code)
        groups = {name: Group.from_data(data) for name, data in snapshot["groups"].items()}
        return Team(groups, {name: build(member) for name, member in members.items()})
    if not can_build(snapshot):
        raise _unbuildable(path, "has a policy with its own networks, hooks or arguments")
    find = partial(_find_class, path=path, trust_code=trust_code)
    try:
        with located(snapshot["policy"].rpartition(":")[0]):
            return build_policy(snapshot, find, device)
    except TypeError as error:  # in the call itself, or it would have been located
        raise _unbuildable(path, f"has a policy that needs other arguments ({error})") from error


def _unbuildable(path: Path, why: str) -> UnbuildableError:
    return UnbuildableError(
        f"{path} {why}; build it the same way, and call rlweave.load_policy(path, into=policy)"
    )


def run_folder_of(path: Path) -> Path | None:
    """The run that a folder is, or that a snapshot file belongs to."""
    if not path.is_file():
        return path
    parent = path.absolute().parent
    return parent.parent if parent.name == "policies" and is_run(parent.parent) else None


def _find_class(name: str, *, path: Path, trust_code: bool) -> Any:
    home, colon, qualified = name.partition(":")
    if not colon:
        if name not in _STOCK:
            raise CheckpointError(f"this rlweave has no {name}; upgrade rlweave")
        return _STOCK[name]
    if not is_target(name):
        raise _unbuildable(path, f"has a {name}, which cannot be imported")
    if not (trust_code or home == "__main__"):  # which is running already
        _require_own(name, path)
    try:
        kind: Any = sys.modules[home] if home == "__main__" else import_users(home)
    except ConfigError as error:
        raise ConfigError(f"{path} has a {name}: {error}") from error
    for part in qualified.split("."):
        kind = getattr(kind, part, None)
    if not (isinstance(kind, type) and issubclass(kind, Policy)):
        raise _unbuildable(path, f"has a {name}, and there is no such subclass of Policy")
    return kind


def _require_own(name: str, path: Path) -> None:
    folder, parent = run_folder_of(path), path.absolute().parent
    if folder is None and (is_run(parent) or is_elsewhere(parent)):
        folder = parent
    require_own_module(path, folder, "policy", name, name)


def can_build(blueprint: dict[str, Any]) -> bool:
    is_named = isinstance(blueprint["policy"], str)
    return is_named and ("inner" not in blueprint or can_build(blueprint["inner"]))


def build_policy(blueprint: dict[str, Any], find: Callable[[str], Any], device: str = "cpu") -> Any:
    """A policy with new weights, from what its `blueprint` gave. `find` gives a class by name."""
    kind = find(blueprint["policy"])
    if "inner" in blueprint:
        first: Any = build_policy(blueprint["inner"], find, device)
    else:
        first = space_from_data(blueprint["observation_space"])
    actions = space_from_data(blueprint["action_space"])
    keywords = {"seed": blueprint["seed"], "device": device, **blueprint["options"]}
    if "inner" not in blueprint:
        return kind(first, actions, **keywords)
    # Otherwise it is left out, as it was, so that the wrapper passes on the inner q_values.
    if issubclass(kind, algorithms.LatentActionPolicy) or actions != first.action_space:
        keywords["action_space"] = actions
    return kind(first, **keywords)
