"""Starts a run."""

import glob
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from rlweave.cluster.group import USUAL_TIMEOUT
from rlweave.framework import ConfigError
from rlweave.framework.checkpoints import locked
from rlweave.framework.process import process_restored
from rlweave.recipes import Recipe, RecipeConfig, save_config
from rlweave.recipes.config.files import config_text
from rlweave.runs import building, folders, sources
from rlweave.runs.configuring import make_config
from rlweave.runs.folders import PathLike
from rlweave.runs.given import given_files, keep
from rlweave.runs.learners import Learners
from rlweave.runs.overwrite import claimed
from rlweave.runs.resuming import go_on
from rlweave.runs.run import Run


@process_restored()
def train(
    recipe: str | Recipe | RecipeConfig | None = None,
    *,
    run_dir: PathLike | None = None,
    overwrite: bool = False,
    resume: bool = False,
    profile: bool = False,
    quiet: bool = False,
    learner_timeout: float = USUAL_TIMEOUT,
    **settings: Any,
) -> Run:
    """Train a recipe, and return the run. Its folder is the one that `rlweave train` writes.

    Args:
        recipe: A name such as "ppo" or "module:name", a `Recipe`, or a whole config.
        run_dir: Where to save the run; by default a new folder under runs/.
        overwrite: Delete the run that is already in that folder.
        resume: If this run has been started before, go on with it. A job's restart implies this.
        profile: At the end, print the time that each middleware took.
        quiet: Show no progress and no findings. Warnings still appear.
        learner_timeout: Under torchrun, seconds that a learner waits for another, as during an
            evaluation.
        settings: The fields of the recipe's config, which `help(rlweave.recipes.PPOConfig)` lists
            for "ppo", such as `max_env_steps=100_000` or `policy={"gamma": 0.9}`. Four also take
            objects: `env` a class or a function that builds one environment, `edit` a function
            that changes the Task, `dataset` what `dataset_from_arrays` gives, and `init_from` a
            run or a policy, whose options are then the defaults. Beside them, `config` is a TOML
            file of settings, `preset` names the preset or "none", `trust_code` runs whatever code
            that file names, and `download` fetches a Minari dataset.
    """
    config = make_config(recipe, **settings)
    building.require_time_to_learn(config)
    config, chosen = folders.anchored(config), None if run_dir is None else Path(run_dir)
    inside = chosen or Path("runs")
    absent = [path for path in (inside, *inside.parents) if not path.exists()]
    for path in (inside, *inside.parents):
        if path.is_file():
            raise ConfigError(f"{path} is a file, so no run can go there; give --run-dir a folder")
    learners = Learners(config, learner_timeout)
    if learners.is_restart() or resume:
        begun = _begun_run(config, chosen) if learners.is_leader else None
        if begun := learners.leaders(begun):
            go_on(begun, config, config, learners, quiet=quiet)
            return Run(begun, True, folders.given_in(config))
    with learners.one_voice(), ExitStack() as stack:
        folder = inside
        if learners.is_leader:
            folder = chosen or folders.default_folder(config)
            stack.callback(_remove_empty, absent if chosen else [folder, *absent])
        folder = learners.leaders(folder)
        task = stack.enter_context(building.build_task(config, folder, profile=profile))
        task = learners.joined(task)
        if learners.is_leader:
            files = given_files(config)
            stack.enter_context(locked(folder, "run"))
            stack.enter_context(claimed(folder, task, overwrite))
            keep(files, folder)
            files.clear()  # a dataset may be large
            save_config(config, folder / folders.CONFIG)
            folders.save_versions(folder, learners.count)
            sources.record(config, folder)
        building.run_task(task, config, folder, quiet=quiet)
    return Run(folder, True, folders.given_in(config))


def _begun_run(config: RecipeConfig, folder: Path | None) -> Path | None:
    """The given folder, or else the newest of those under runs/, that has this very config."""
    usual = Path("runs").glob(f"{glob.escape(folders.run_name(config))}*/{folders.CONFIG}")
    files = [folder / folders.CONFIG] if folder else sorted(usual, key=os.path.getmtime)
    text = config_text(config).encode()
    return next((x.parent for x in files[::-1] if x.is_file() and x.read_bytes() == text), None)


def _remove_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
