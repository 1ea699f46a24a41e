"""Run folders, as the commands make, fill and find them."""

import itertools
import json
import platform
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from rlweave.framework import ConfigError, EnvError, Task, tune_process
from rlweave.framework.checkpoints import list_checkpoints, locked
from rlweave.framework.files import replacing
from rlweave.recipes import RECIPES, RunConfig, load_config
from rlweave.recipes.catalog import recipe_name

CONFIG, VERSIONS = "config.toml", "versions.json"
_CONTENTS = (
    *(CONFIG, VERSIONS, "metrics.jsonl", "log.txt", "run-id.txt", "wandb-id.txt"),
    *("tensorboard/events.out.tfevents.0", "checkpoints/iteration-*", "policies/iteration-*.pt"),
    *("policies/latest.pt", "policies/best.pt"),
)
_LIBRARIES = ("rlweave", "torch", "numpy", "gymnasium", "mujoco", "Box2D", "ale-py", "envpool")


def build_task(config: RunConfig, folder: Path, *, profile: bool = False) -> Task[Any]:
    """Build and check the recipe's pipeline. It writes nothing until it runs."""
    if config.stop_value is not None and config.eval_env_steps is None:
        raise ConfigError("stop_value needs evaluations; set eval_env_steps too")
    tune_process(threads=config.threads)
    with unbuildable_as_bad_input():
        task = RECIPES[recipe_name(config)].build(config, folder)
    task.check()
    return Task(task.ctx, profile=True).use(*task.steps) if profile else task


def describe(config: RunConfig) -> str:
    """The pipeline as a tree. It is built here on the CPU, wherever it is meant to run."""
    here = {"device": "cpu", "compile": False, "env_workers": 0, "env_restart": False}
    with build_task(config.merged(here), Path("runs") / run_name(config)) as task:
        return task.describe()


@contextmanager
def unbuildable_as_bad_input() -> Iterator[None]:
    """An environment that cannot be built has most often been given wrong arguments."""
    try:
        yield
    except EnvError as error:
        raise ConfigError(f"{error}; check --env-kwargs, --wrappers and that code") from error


def run_task(task: Task[Any], config: RunConfig, folder: Path) -> None:
    try:
        ctx = task.run(config.max_env_steps, config.max_train_iters)
    except (KeyboardInterrupt, SystemExit):
        print(f"interrupted; to go on, run: rlweave resume {_quoted(folder)}", file=sys.stderr)
        raise
    if task.profile:
        print(task.profile)
    print(f"{ctx.env_step:,} steps and {ctx.train_iter:,} updates; saved in {folder}")
    print(f"to score it, run: rlweave eval {_quoted(folder)}")


def _quoted(folder: Path) -> str:
    return shlex.quote(str(folder))


def config_path(folder: Path) -> Path:
    if not (folder / CONFIG).is_file():
        raise ConfigError(
            f"there is no {CONFIG} in {folder}; give a folder that `rlweave train` made"
        )
    return folder / CONFIG


def stored_config(folder: Path) -> RunConfig:
    return load_config(config_path(folder))


def run_name(config: RunConfig) -> str:
    env = re.sub(r"[^\w.-]+", "-", config.env)
    return f"{recipe_name(config)}-{env}-seed{config.seed}"


def default_folder(config: RunConfig) -> Path:
    """Make a new folder under runs/. Jobs that start together get different ones."""
    stem = run_name(config)
    for number in itertools.count(1):
        folder = Path("runs") / (stem if number == 1 else f"{stem}-{number}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise ConfigError(f"cannot make {folder}: {error.strerror}; give --run-dir") from error
        break
    return folder


def claim(folder: Path, overwrite: bool) -> None:
    """Make sure that the folder holds no run. Only a run's own files are ever deleted."""
    if not _run_files(folder):
        return
    if not overwrite:
        raise ConfigError(
            f"{folder} already holds a run; go on with it by `rlweave resume {_quoted(folder)}`, "
            "choose another --run-dir, or add --overwrite"
        )
    with locked(folder, "logs"), locked(folder, "checkpoints"):
        _delete_run(folder)


def _run_files(folder: Path) -> list[Path]:
    return [path for pattern in _CONTENTS for path in folder.glob(pattern) if path.is_file()]


def _delete_run(folder: Path) -> None:
    for path in _run_files(folder):
        path.unlink()
    for name in ("tensorboard", "checkpoints", "policies"):
        with suppress(OSError):  # a user's own files keep it
            (folder / name).rmdir()


def discard_if_empty(folder: Path, task: Task[Any]) -> None:
    """Take back the files of a run that failed before it had done anything."""
    if not task.ctx.iteration and not list_checkpoints(folder):
        _delete_run(folder)
        for lock in folder.glob(".*.lock"):
            lock.unlink()


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def save_versions(folder: Path) -> None:
    with replacing(folder / VERSIONS) as file:
        file.write(json.dumps(library_versions(), indent=2).encode() + b"\n")
