"""A run's policy, for the commands: built by its class, or else by the run's recipe."""

from pathlib import Path
from typing import Any

from rlweave.cli import runs, sources
from rlweave.cli.trust import require_trust
from rlweave.middleware.checkpoint import main_policies
from rlweave.middleware.methods.design import design_of
from rlweave.policies.core.loading import group_snapshot, load_into, read_snapshot
from rlweave.policies.stock import UnbuildableError, rebuilt, run_folder_of


def policy_and_design(
    path: Path, *, trust_code: bool, best: bool = False, group: str | None = None
) -> tuple[Any, list[float] | None]:
    """From one reading, since a live run may replace the file between two."""
    snapshot = read_snapshot(path, best=best)
    design = design_of(snapshot)
    if group is not None:
        snapshot = group_snapshot(snapshot, group, path)
    try:
        policy = rebuilt(snapshot, path, trust_code=trust_code)
    except UnbuildableError:
        folder = run_folder_of(path)
        if folder is None or not (folder / runs.CONFIG).is_file():
            raise
        policy = _recipes_policy(folder, trust_code)
        policy = policy if group is None else policy[group]
    sources.warn_if_changed(runs.home_of(path))
    return load_into(policy, snapshot, path), design


def _recipes_policy(folder: Path, trust_code: bool) -> Any:
    config = runs.stored_config(folder, trust_code=trust_code)
    require_trust(config, config, folder, is_trusted=trust_code)
    with runs.build_task(runs.local(config), folder) as task:
        return next(filter(None, main_policies(task)))
