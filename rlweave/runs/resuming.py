"""Goes on with a run."""

import json
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from rlweave.cluster.group import learner_count
from rlweave.framework import ConfigError, RlweaveWarning, StateError, Task
from rlweave.framework.checkpoints import (
    list_checkpoints,
    locked,
    policy_path,
    read_last_checkpoint,
)
from rlweave.framework.files import DamagedFileError
from rlweave.framework.process import process_restored
from rlweave.framework.schedules import COUNTERS
from rlweave.middleware.checkpoint import main_policies
from rlweave.policies import load_policy
from rlweave.recipes import RecipeConfig, save_config
from rlweave.recipes.config.files import lengthened
from rlweave.recipes.config.offline import OfflineConfig
from rlweave.runs import building, folders, sources
from rlweave.runs.folders import Folder
from rlweave.runs.learners import Learners
from rlweave.runs.trust import require_trust


@process_restored()
def resume(run: Folder, limits: dict[str, int | None], timeout: float, *, quiet: bool) -> None:
    stored, on_ray = run.config, building.uses_ray(run.config)
    require_trust(stored, stored, run.path, is_trusted=run.trust_code, uses_ray=on_ray)
    config = _extended(stored, limits, run.path)
    go_on(run.path, stored, config, Learners(config, timeout), quiet=quiet)


def go_on(
    folder: Path, stored: RecipeConfig, config: RecipeConfig, learners: Learners, *, quiet: bool
) -> None:
    """Train the run that has the config `stored` to the limits of `config`."""
    if not list_checkpoints(folder) and (count := folders.learners_of(folder)) != learner_count():
        raise StateError(f"the run began with {count} learners; resume it with as many")
    with learners.one_voice(), ExitStack() as stack:
        if learners.is_leader:
            stack.enter_context(locked(folder, "run"))
            _warn_of_other_versions(folder)
            sources.warn_if_changed(folder)  # first: it may be why the state does not fit
        task = learners.joined(stack.enter_context(building.build_task(config, folder)))
        if learners.is_leader:
            sources.warn_if_given_changed(config, folder)
        _load(task, config, folder)
        if building.has_reached_its_goal(config, task.ctx, folder):
            flag = f"--max-{config.unit.replace('_', '-')}"
            print(f"{folder} has reached its stop value; to go on, give {flag}")
            return
        if config != stored:
            for name, limit in config.limits().items():
                done = getattr(task.ctx, COUNTERS[name.removeprefix("max_")])
                if limit is not None and done >= limit:
                    print(f"{folder} is at {done:,} already; to go on, give a higher total")
                    return
        if learners.is_leader:
            if config != stored:
                save_config(config, folder / folders.CONFIG)
            sources.record(config, folder)
        building.run_task(task, config, folder, quiet=quiet)


def _extended(config: RecipeConfig, limits: dict[str, int | None], folder: Path) -> RecipeConfig:
    if all(limit is None for limit in limits.values()):
        return config
    if isinstance(config, OfflineConfig) and limits.pop("max_env_steps") is not None:
        raise ConfigError(
            f"{folder} learns from a dataset and takes no steps; give --max-train-iters"
        )
    changed = config.merged({**limits, "stop_value": None, "stop_success": None})
    return lengthened(config, changed, ())


def _load(task: Task[Any], config: RecipeConfig, folder: Path) -> None:
    if task.learners > 1:
        task.resume(folder, missing_ok=True)
        return
    saved = read_last_checkpoint(folder, missing_ok=True)
    if saved and not saved["objects"].get("checkpointer", {}).get("settings"):
        _check_format_1(task, config, folder, saved["objects"])
    task.load_state_dict(saved or task.state_dict())


def _check_format_1(task: Task[Any], config: RecipeConfig, folder: Path, objects: Any) -> None:
    """Its checkpoint holds no settings, so they are compared with what else the folder shows."""
    running = objects.get("env", {}).get("running")
    if running and running["mask"] is not None and config.mask_key is None:
        raise StateError("mask_key is now None, but the run has learned with masks; put it back")
    if policy_path(folder, "latest").is_file():
        with suppress(DamagedFileError):  # which has the policy's options and spaces
            load_policy(folder, into=next(filter(None, main_policies(task))))


def _warn_of_other_versions(folder: Path) -> None:
    with suppress(OSError, ValueError, AttributeError):  # the record is only advice
        then, now = json.loads((folder / folders.VERSIONS).read_bytes()), folders.library_versions()
        changed = [f"{k} {v} is now {now[k]}" for k, v in then.items() if now.get(k, v) != v]
        if changed:
            message = f"{', '.join(changed)}, so the resumed run may round differently"
            warnings.warn(message, RlweaveWarning, stacklevel=2)
