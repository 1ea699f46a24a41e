"""A run's policy: built by its class, or else by the run's recipe."""

from pathlib import Path
from typing import Any

from rlweave.middleware.checkpoint import main_policies
from rlweave.middleware.methods.design import design_of
from rlweave.policies.core.loading import group_snapshot, load_into, read_snapshot
from rlweave.policies.stock import UnbuildableError, rebuilt, run_folder_of
from rlweave.runs import building, folders, sources
from rlweave.runs.folders import Folder
from rlweave.runs.trust import require_trust


def policy_and_design(
    run: Folder, *, best: bool = False, group: str | None = None
) -> tuple[Any, list[float] | None]:
    """From one reading, since a live run may replace the file between two."""
    path, snapshot = run.path, read_snapshot(run.path, best=best)
    design = design_of(snapshot)
    if group is not None:
        snapshot = group_snapshot(snapshot, group, path)
    try:
        policy = rebuilt(snapshot, path, trust_code=run.trust_code)
    except UnbuildableError:
        folder = run_folder_of(path)
        if folder is None or not (folder / folders.CONFIG).is_file():
            raise
        policy = _recipes_policy(run, folder)
        policy = policy if group is None else policy[group]
    sources.warn_if_changed(folders.home_of(path))
    return load_into(policy, snapshot, path), design


def _recipes_policy(run: Folder, folder: Path) -> Any:
    require_trust(config := run.config, config, folder, is_trusted=run.trust_code)
    with building.build_task(building.local(config), folder) as task:
        return next(filter(None, main_policies(task)))
