"""`rlweave resume`."""

import json
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import tyro

from rlweave.cli import runs
from rlweave.cli.flags import parse
from rlweave.framework import RlweaveWarning
from rlweave.framework.checkpoints import locked
from rlweave.recipes import save_config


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
    if is_extended:
        config = config.merged({**limits, "stop_value": None})
    with locked(folder, "run"), runs.build_task(config, folder) as task:
        _warn_of_other_versions(folder)
        task.resume(folder, missing_ok=True)
        if config.stop_value is not None and task.ctx.best_eval_value >= config.stop_value:
            print(f"{folder} has reached its stop value; to go on, give --max-env-steps")
            return
        if is_extended:
            save_config(config, folder / runs.CONFIG)
        runs.run_task(task, config, folder)


def _warn_of_other_versions(folder: Path) -> None:
    with suppress(OSError, ValueError):  # the record is only advice
        then, now = json.loads((folder / runs.VERSIONS).read_bytes()), runs.library_versions()
        changed = [f"{k} {v} is now {now[k]}" for k, v in then.items() if now.get(k, v) != v]
        if changed:
            message = f"{', '.join(changed)}, so the resumed run may round differently"
            warnings.warn(message, RlweaveWarning, stacklevel=2)
