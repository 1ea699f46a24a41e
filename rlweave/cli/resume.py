"""`rlweave resume`."""

import json
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from rlweave.cli import runs, sources
from rlweave.cli.flags import parse
from rlweave.cli.learners import Learners
from rlweave.cli.sweep import stages
from rlweave.cli.trust import require_trust
from rlweave.cluster.group import USUAL_TIMEOUT, learner_count
from rlweave.framework import ConfigError, RlweaveWarning, StateError, Task
from rlweave.framework.checkpoints import (
    list_checkpoints,
    locked,
    policy_path,
    read_last_checkpoint,
)
from rlweave.framework.files import DamagedFileError
from rlweave.framework.origins import SWEEP
from rlweave.framework.schedules import COUNTERS
from rlweave.middleware.checkpoint import main_policies
from rlweave.policies import load_policy
from rlweave.recipes import RecipeConfig, save_config
from rlweave.recipes.config.files import lengthened
from rlweave.recipes.config.offline import OfflineConfig


@dataclass(frozen=True)
class ResumeFlags:
    """Go on with a run from its last whole checkpoint, or with a sweep, as it would have gone."""

    dir: tyro.conf.Positional[Path]
    """The folder of the run or the sweep."""
    max_env_steps: int | None = None
    """A new total of transitions. A new limit replaces the old ones and the stop value."""
    max_train_iters: int | None = None
    """A new total of updates."""
    trust_code: bool = False
    """Run whatever code the run's config names."""
    learner_timeout: float = USUAL_TIMEOUT
    """Under torchrun, seconds that a learner waits for another, as during an evaluation."""


def main(arguments: Sequence[str]) -> None:
    flags = parse(ResumeFlags, "resume", arguments)
    if (flags.dir / SWEEP).is_file():
        if (flags.max_env_steps, flags.max_train_iters) != (None, None):
            raise ConfigError("a sweep keeps its limits; give a new one to any one of its runs")
        return stages.resume(flags.dir, trust_code=flags.trust_code)
    folder, stored = flags.dir, runs.stored_config(flags.dir, trust_code=flags.trust_code)
    require_trust(
        stored, stored, folder, is_trusted=flags.trust_code, uses_ray=runs.uses_ray(stored)
    )
    config = _extended(stored, flags)
    go_on(folder, stored, config, Learners(config, flags.learner_timeout))


def go_on(folder: Path, stored: RecipeConfig, config: RecipeConfig, learners: Learners) -> None:
    """Train the run that has the config `stored` to the limits of `config`."""
    if not list_checkpoints(folder) and (count := runs.learners_of(folder)) != learner_count():
        raise StateError(f"the run began with {count} learners; resume it with as many")
    with learners.one_voice(), ExitStack() as stack:
        if learners.is_leader:
            stack.enter_context(locked(folder, "run"))
            _warn_of_other_versions(folder)
            sources.warn_if_changed(folder)  # first: it may be why the state does not fit
        task = learners.joined(stack.enter_context(runs.build_task(config, folder)))
        _load(task, config, folder)
        if runs.has_reached_its_goal(config, task.ctx, folder):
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
                save_config(config, folder / runs.CONFIG)
            sources.record(config, folder)
        runs.run_task(task, config, folder)


def _extended(config: RecipeConfig, flags: ResumeFlags) -> RecipeConfig:
    limits = {"max_env_steps": flags.max_env_steps, "max_train_iters": flags.max_train_iters}
    if all(limit is None for limit in limits.values()):
        return config
    if isinstance(config, OfflineConfig) and limits.pop("max_env_steps") is not None:
        raise ConfigError(
            f"{flags.dir} learns from a dataset and takes no steps; give --max-train-iters"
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
        then, now = json.loads((folder / runs.VERSIONS).read_bytes()), runs.library_versions()
        changed = [f"{k} {v} is now {now[k]}" for k, v in then.items() if now.get(k, v) != v]
        if changed:
            message = f"{', '.join(changed)}, so the resumed run may round differently"
            warnings.warn(message, RlweaveWarning, stacklevel=2)
