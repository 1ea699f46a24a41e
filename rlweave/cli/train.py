"""`rlweave train`."""

import glob
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from rlweave.cli import runs, sources
from rlweave.cli.learners import Learners
from rlweave.cli.overwrite import claimed
from rlweave.cli.recipe_flags import RecipeFlags, parse_recipe
from rlweave.cli.resume import go_on
from rlweave.cluster.group import USUAL_TIMEOUT
from rlweave.framework import ConfigError
from rlweave.framework.checkpoints import locked
from rlweave.recipes import RecipeConfig, save_config
from rlweave.recipes.config.files import config_text


@dataclass(frozen=True, kw_only=True)
class TrainFlags(RecipeFlags):
    run_dir: Path | None = None
    """Where to save the run; by default a new folder under runs/."""
    overwrite: bool = False
    """Delete the run that is already in that folder."""
    resume: bool = False
    """If this run has been started before, go on with it. A job's restart implies this."""
    profile: bool = False
    """At the end, print the time that each middleware took."""
    learner_timeout: float = USUAL_TIMEOUT
    """Under torchrun, seconds that a learner waits for another, as during an evaluation."""


def main(arguments: Sequence[str]) -> None:
    config, flags = parse_recipe(TrainFlags, "train", arguments)
    runs.require_time_to_learn(config)
    config = runs.anchored(config)
    inside = flags.run_dir or Path("runs")
    absent = [path for path in (inside, *inside.parents) if not path.exists()]
    for path in (inside, *inside.parents):
        if path.is_file():
            raise ConfigError(f"{path} is a file, so no run can go there; give --run-dir a folder")
    learners = Learners(config, flags.learner_timeout)
    if learners.is_restart() or flags.resume:
        begun = _begun_run(config, flags.run_dir) if learners.is_leader else None
        if begun := learners.leaders(begun):
            return go_on(begun, config, config, learners)
    with learners.one_voice(), ExitStack() as stack:
        folder = inside
        if learners.is_leader:
            folder = flags.run_dir or runs.default_folder(config)
            stack.callback(_remove_empty, absent if flags.run_dir else [folder, *absent])
        folder = learners.leaders(folder)
        task = stack.enter_context(runs.build_task(config, folder, profile=flags.profile))
        task = learners.joined(task)
        if learners.is_leader:
            stack.enter_context(locked(folder, "run"))
            stack.enter_context(claimed(folder, task, flags.overwrite))
            save_config(config, folder / runs.CONFIG)
            runs.save_versions(folder, learners.count)
            sources.record(config, folder)
        runs.run_task(task, config, folder)


def _begun_run(config: RecipeConfig, folder: Path | None) -> Path | None:
    """The given folder, or else the newest of those under runs/, that has this very config."""
    usual = Path("runs").glob(f"{glob.escape(runs.run_name(config))}*/{runs.CONFIG}")
    files = [folder / runs.CONFIG] if folder else sorted(usual, key=os.path.getmtime)
    text = config_text(config).encode()
    return next((x.parent for x in files[::-1] if x.is_file() and x.read_bytes() == text), None)


def _remove_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
