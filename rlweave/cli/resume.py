"""`rlweave resume`."""

import json
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from rlweave.cli import runs
from rlweave.cli.curves import METRICS, find_runs
from rlweave.cli.flags import parse
from rlweave.framework import ConfigError, RlweaveWarning
from rlweave.framework.checkpoints import locked
from rlweave.recipes import RecipeConfig, save_config
from rlweave.recipes.offline import OfflineConfig


@dataclass(frozen=True)
class ResumeFlags:
    """Go on with a run from its last whole checkpoint, exactly as it would have gone."""

    dir: tyro.conf.Positional[Path]
    """The run's folder."""
    max_env_steps: int | None = None
    """A new total of transitions. A new limit replaces the old ones and the stop value."""
    max_train_iters: int | None = None
    """A new total of updates."""


def main(arguments: Sequence[str]) -> None:
    flags = parse(ResumeFlags, "resume", arguments)
    folder, config = flags.dir, runs.stored_config(flags.dir)
    limits = {"max_env_steps": flags.max_env_steps, "max_train_iters": flags.max_train_iters}
    is_extended = any(limit is not None for limit in limits.values())
    if isinstance(config, OfflineConfig) and limits.pop("max_env_steps") is not None:
        raise ConfigError(
            f"{folder} learns from a dataset and takes no steps; give --max-train-iters"
        )
    if is_extended:
        config = config.merged({**limits, "stop_value": None, "stop_success": None})
    with locked(folder, "run"), runs.build_task(config, folder) as task:
        _warn_of_other_versions(folder)
        task.resume(folder, missing_ok=True)
        if _has_reached_its_goal(config, task.ctx, folder):
            flag = f"--max-{config.unit.replace('_', '-')}"
            print(f"{folder} has reached its stop value; to go on, give {flag}")
            return
        if is_extended:
            save_config(config, folder / runs.CONFIG)
        runs.run_task(task, config, folder)


def _has_reached_its_goal(config: RecipeConfig, ctx: Any, folder: Path) -> bool:
    if config.stop_value is not None and ctx.best_eval_value >= config.stop_value:
        return True
    if config.stop_success is None or not (folder / METRICS).is_file():
        return False
    # Only the log holds the rate. A row after the checkpoint is about to be taken back.
    (run,) = find_runs([folder / METRICS])
    iterations, rates = run.curve("iteration", "eval/success")
    return bool((rates[iterations <= ctx.iteration] >= config.stop_success).any())


def _warn_of_other_versions(folder: Path) -> None:
    with suppress(OSError, ValueError):  # the record is only advice
        then, now = json.loads((folder / runs.VERSIONS).read_bytes()), runs.library_versions()
        changed = [f"{k} {v} is now {now[k]}" for k, v in then.items() if now.get(k, v) != v]
        if changed:
            message = f"{', '.join(changed)}, so the resumed run may round differently"
            warnings.warn(message, RlweaveWarning, stacklevel=2)
