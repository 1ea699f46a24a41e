"""Run folders, as the commands make, fill and find them."""

import itertools
import json
import platform
import re
import shlex
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from rlweave.data.datasets import find_dataset, save_demonstrations
from rlweave.data.demonstrations import Demonstrations
from rlweave.framework import ConfigError, EnvError, RlweaveWarning, Task, tune_process
from rlweave.framework.checkpoints import list_checkpoints, locked
from rlweave.framework.files import replacing
from rlweave.middleware.design import DESIGNS
from rlweave.policies.algorithms.reward_ensemble import REWARD_FILE
from rlweave.recipes import RECIPES, RecipeConfig, RunConfig, load_config
from rlweave.recipes.catalog import recipe_name
from rlweave.recipes.offline import DatasetOptions

CONFIG, VERSIONS = "config.toml", "versions.json"
ASIDE = ".overwritten"
_CONTENTS = (
    *(CONFIG, VERSIONS, "metrics.jsonl", "log.txt", "run-id.txt", "wandb-id.txt"),
    *("tensorboard/events.out.tfevents.0", "checkpoints/iteration-*", "policies/iteration-*.pt"),
    *("policies/latest.pt", "policies/best.pt", "policy.onnx", "policy-best.onnx"),
    *(REWARD_FILE, DESIGNS),  # what single recipes add
)
_LIBRARIES = ("rlweave", "torch", "numpy", "gymnasium", "mujoco", "Box2D", "ale-py", "envpool")


def build_task(config: RecipeConfig, folder: Path, *, profile: bool = False) -> Task[Any]:
    """Build and check the recipe's pipeline. It writes nothing until it runs."""
    tune_process(threads=config.threads)
    with unbuildable_as_bad_input():
        task = RECIPES[recipe_name(config)].build(config, folder)
    task.check()
    return Task(task.ctx, profile=True).use(*task.steps) if profile else task


def describe(config: RecipeConfig) -> str:
    """The pipeline as a tree. It is built here on the CPU, wherever it is meant to run."""
    here = {"device": "cpu", "compile": False, "env_workers": 0, "env_restart": False}
    config = config.merged(here)
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(config, DatasetOptions) and config.dataset is None:
            _write_example_dataset(config, scratch)
            config = config.merged({"dataset": scratch})
        with build_task(config, Path("runs") / run_name(config)) as task:
            return task.describe()


def _write_example_dataset(config: RecipeConfig, folder: str) -> None:
    """Made-up episodes of one step, which are enough to build a pipeline on."""
    with unbuildable_as_bad_input(), config.make_env(1) as env:
        step = {"obs": env.obs, **env.step(env.random_action()).transition}
    shown = Demonstrations(env.observation_space, env.action_space, [step] * 20, ranks=range(20))
    save_demonstrations(shown, folder)


@contextmanager
def unbuildable_as_bad_input() -> Iterator[None]:
    """An environment that cannot be built has most often been given wrong arguments."""
    try:
        yield
    except EnvError as error:
        raise ConfigError(f"{error}; check --env-kwargs, --wrappers and that code") from error


def run_task(task: Task[Any], config: RecipeConfig, folder: Path) -> None:
    if isinstance(config, RunConfig):
        _warn_if_learning_ends(config)
    try:
        ctx = task.run(**config.limits())
    except (KeyboardInterrupt, SystemExit):
        print(f"interrupted; to go on, run: rlweave resume {_quoted(folder)}", file=sys.stderr)
        raise
    if task.profile:
        print(task.profile)
    steps = f"{ctx.env_step:,} steps and " if hasattr(ctx, "env_step") else ""
    print(f"{steps}{ctx.train_iter:,} updates; saved in {folder}")
    print(f"to score it, run: rlweave eval {_quoted(folder)}")


def _warn_if_learning_ends(config: RunConfig) -> None:
    end, limit = config.decay_env_steps, config.max_env_steps
    if end is not None and not config.decay_to and (limit is None or limit > end):
        message = (
            f"the learning rate reaches 0 at {end:,} steps, and nothing is learned after that; "
            "for a longer run, train with a higher --decay-env-steps or --decay-to"
        )
        warnings.warn(message, RlweaveWarning, stacklevel=2)


def _quoted(folder: Path) -> str:
    return shlex.quote(str(folder))


def config_path(folder: Path) -> Path:
    if not (folder / CONFIG).is_file():
        raise ConfigError(
            f"there is no {CONFIG} in {folder}; give a folder that `rlweave train` made"
        )
    return folder / CONFIG


def stored_config(folder: Path) -> RecipeConfig:
    return load_config(config_path(folder))


def playing_config(
    folder: Path, env: str | None, env_kwargs: dict[str, Any], wrappers: tuple[str, ...]
) -> RecipeConfig:
    """Where to play a run's policy: in its own environment, with these changes."""
    if (folder / CONFIG).is_file():
        config = stored_config(folder)
    elif env is None:
        raise ConfigError(f"{folder} has no {CONFIG} to name its environment; add --env ID")
    else:
        config = RunConfig(env=env)
    changes = {"env": env or config.env, "wrappers": wrappers or config.wrappers}
    return config.merged({**changes, "env_kwargs": env_kwargs})


def anchored(config: RecipeConfig) -> RecipeConfig:
    """With its dataset's whole path, so that the run can be resumed from any directory."""
    if not isinstance(config, DatasetOptions) or config.dataset is None:
        return config
    return config.merged({"dataset": str(find_dataset(config.dataset))})


def run_name(config: RecipeConfig) -> str:
    env = re.sub(r"[^\w.-]+", "-", config.env)
    return f"{recipe_name(config)}-{env}-seed{config.seed}"


def default_folder(config: RecipeConfig, stem: str | None = None) -> Path:
    """Make a new folder under runs/. Jobs that start together get different ones."""
    stem = stem or run_name(config)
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


@contextmanager
def claimed(folder: Path, task: Task[Any], overwrite: bool) -> Iterator[None]:
    """Hold the folder for a new run. Only a run's own files are ever deleted.

    The old run waits aside until the new one ends, and comes back if that one fails before its
    first checkpoint. A run that fails at once leaves nothing.
    """
    old, aside = _run_files(folder), folder / ASIDE
    if old and not overwrite:
        raise ConfigError(
            f"{folder} already holds a run; go on with it by `rlweave resume {_quoted(folder)}`, "
            "choose another --run-dir, or add --overwrite"
        )
    if old:
        with locked(folder, "logs"), locked(folder, "checkpoints"):
            shutil.rmtree(aside, ignore_errors=True)  # left by a kill
            _move_run(folder, aside)

    try:
        yield
    except BaseException:
        if not list_checkpoints(folder) and (old or not task.ctx.iteration):
            _delete_run(folder)
            _move_run(aside, folder)
            for lock in () if old else folder.glob(".*.lock"):
                lock.unlink()
        shutil.rmtree(aside, ignore_errors=True)  # not if moving it back failed
        raise
    shutil.rmtree(aside, ignore_errors=True)


def clear(folder: Path) -> None:
    """Delete the run in a folder, if there is one and it is not in use."""
    if _run_files(folder):
        with locked(folder, "logs"), locked(folder, "checkpoints"):
            _delete_run(folder)


def _move_run(source: Path, target: Path) -> None:
    for path in _run_files(source):
        (new := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        path.replace(new)
    _delete_run(source)


def _run_files(folder: Path) -> list[Path]:
    return [path for pattern in _CONTENTS for path in folder.glob(pattern) if path.is_file()]


def _delete_run(folder: Path) -> None:
    for path in _run_files(folder):
        path.unlink()
    for name in ("tensorboard", "checkpoints", "policies"):
        with suppress(OSError):  # a user's own files keep it
            (folder / name).rmdir()


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def save_versions(folder: Path) -> None:
    with replacing(folder / VERSIONS) as file:
        file.write(json.dumps(library_versions(), indent=2).encode() + b"\n")
