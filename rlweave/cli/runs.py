"""Run folders, as the commands make, fill and find them."""

import inspect
import itertools
import json
import platform
import re
import shlex
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from rlweave.cli.trust import require_trust
from rlweave.data.datasets import find_dataset, save_demonstrations
from rlweave.data.demonstrations import Demonstrations
from rlweave.framework import (
    CheckpointError,
    ConfigError,
    EnvError,
    RlweaveWarning,
    Task,
    tune_process,
)
from rlweave.framework.errors import SIGNAL_CODES
from rlweave.framework.files import replacing
from rlweave.framework.origins import is_run
from rlweave.framework.user_code import located
from rlweave.middleware.checkpoint import main_policies
from rlweave.middleware.logfiles import METRICS, logged_rows
from rlweave.policies.core.loading import read_snapshot
from rlweave.policies.core.options import ALL
from rlweave.policies.stock import run_folder_of
from rlweave.recipes import (
    OffPolicyConfig,
    RecipeConfig,
    RunConfig,
    load_config,
    preset_config,
)
from rlweave.recipes.catalog import find_recipe, recipe_name, recipe_target
from rlweave.recipes.config.files import CONFIG, require_own_recipe, with_compile_decided
from rlweave.recipes.config.offline import DatasetOptions
from rlweave.recipes.config.toml import read_toml
from rlweave.runs import diagnose

VERSIONS = "versions.json"
_LIBRARIES = (
    "rlweave",
    "torch",
    "numpy",
    "gymnasium",
    "mujoco",
    "Box2D",
    "ale-py",
    "envpool",
    "pettingzoo",
    "mpe2",
)


def build_task(config: RecipeConfig, folder: Path, *, profile: bool = False) -> Task[Any]:
    """Build and check the recipe's pipeline. It writes nothing until it runs."""
    tune_process(threads=config.threads)
    name = recipe_name(config)
    build = find_recipe(name).build
    with unbuildable_as_bad_input(), located((recipe_target(name) or "").partition(":")[0]):
        task = _called(build, config, folder, name)
    task.check()
    return Task(task.ctx, profile=True).use(*task.steps) if profile else task


def _called(build: Any, config: RecipeConfig, folder: Path, name: str) -> Task[Any]:
    code = getattr(build, "__code__", None)
    place = f"{code.co_filename}, line {code.co_firstlineno}" if code else name
    try:
        inspect.signature(build).bind(config, folder)
    except TypeError:
        raise ConfigError(f"{place}: build must take two arguments, config and run_dir") from None
    if not isinstance(task := build(config, folder), Task):
        raise ConfigError(f"{place}: build must return a Task, not {type(task).__name__}")
    return task


def local(config: RecipeConfig) -> RecipeConfig:
    """To build a pipeline here on the CPU, wherever it is meant to run."""
    here = {"device": "cpu", "compile": False, "env_workers": 0, "env_restart": False}
    return config.merged(here)


def describe(config: RecipeConfig) -> str:
    """The pipeline as a tree."""
    config = local(config)
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(config, DatasetOptions) and config.dataset is None:
            _write_example_dataset(config, scratch)
            config = config.merged({"dataset": scratch})
        with build_task(config, Path("runs") / run_name(config)) as task:
            return f"{task.describe()}\n{_who_sees_what(task)}".rstrip("\n")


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
    print(_who_sees_what(task), end="")
    try:
        ctx = task.run(**config.limits())
    except (KeyboardInterrupt, SystemExit) as stop:
        if isinstance(stop, KeyboardInterrupt) or stop.code in SIGNAL_CODES:
            command = "rlweave" if task.learners == 1 else "torchrun … -m rlweave"
            print(
                f"interrupted; to go on, run: {command} resume {_quoted(folder)}", file=sys.stderr
            )
        raise
    if task.profile:
        print(task.profile)
    steps = f"{ctx.env_step:,} steps and " if hasattr(ctx, "env_step") else ""
    print(f"{steps}{ctx.train_iter:,} updates; saved in {folder}")
    if ctx.train_iter or 0 in config.limits().values():
        advice = "score it, run: rlweave eval" if config.env else "export it, run: rlweave export"
        print(f"to {advice} {_quoted(folder)}")
    else:
        warnings.warn(untrained(config), RlweaveWarning, stacklevel=2)
    for finding in diagnose(folder) if (folder / METRICS).is_file() else ():
        print(f"\n{finding}")


def _who_sees_what(task: Task[Any]) -> str:
    policy = next(filter(None, main_policies(task)), None)
    options = getattr(getattr(policy, "inner", policy), "options", None)
    seen = {
        x: getattr(options, f"{x}_keys")
        for x in ("actor", "critic")
        if hasattr(options, f"{x}_keys")
    }
    parts = [f"the {name} sees {', '.join(keys) or 'all groups'}" for name, keys in seen.items()]
    return f"{'; '.join(parts)}\n" if any(seen.values()) else ""


def has_reached_its_goal(config: RecipeConfig, ctx: Any, folder: Path) -> bool:
    if config.stop_value is not None and ctx.best_eval_value >= config.stop_value:
        return True
    if config.stop_success is None:
        return False
    # Only the log holds the rate. A row after the checkpoint is about to be taken back.
    rates = (row.get("eval/success") for row in logged_rows(folder, ctx.iteration))
    return any(rate is not None and rate >= config.stop_success for rate in rates)


def untrained(config: RecipeConfig) -> str:
    message = "the run ended before its first update, so its policy is untrained"
    if not isinstance(config, OffPolicyConfig):
        return f"{message}; give it more steps"
    return f"{message}; learning starts after {config.random_steps:,} random steps and one batch"


def require_time_to_learn(config: RecipeConfig) -> None:
    """Refuse a warm-up that the user made as long as the run. A short trial run may go ahead."""
    if not isinstance(config, OffPolicyConfig) or not config.max_env_steps:
        return
    usual: Any = preset_config(recipe_name(config), config.env)
    warm_up = min(config.random_steps, config.buffer_size)
    if warm_up > config.max_env_steps and config.random_steps > usual.random_steps:
        raise ConfigError(
            f"random_steps is {config.random_steps:,} and max_env_steps {config.max_env_steps:,}, "
            "so the run would make no update; lower the first, or raise the second"
        )


def uses_ray(config: RecipeConfig) -> bool:
    return bool(config.workers) or config.remote_eval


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


def stored_config(folder: Path, *, trust_code: bool) -> RecipeConfig:
    """Only to read. Before anything is built from it, call `require_trust`."""
    file = config_path(folder)
    if not trust_code:
        require_own_recipe(file, is_runs=True)
    config = load_config(file, trust_code=True)
    is_old = config.vector == "tensor" and read_toml(file).get("format", 3) < 3
    return config.merged(_keys_of_format_2(config, folder)) if is_old else config


def _keys_of_format_2(config: RecipeConfig, folder: Path) -> dict[str, Any]:
    """A simulator's groups were shared out by another rule, which only the policy's file shows."""
    changes: dict[str, Any] = {}
    with suppress(CheckpointError):  # then there is nothing to keep
        snapshot = read_snapshot(folder)
        held = snapshot.get("inner", snapshot).get("options", {})
        for name, part in vars(config).items():
            own = held if name == "policy" else {}
            names = [x for x in ("actor_keys", "critic_keys") if hasattr(part, x)]
            if names and snapshot["observation_space"]["kind"] == "Dict":
                changes[name] = {x: own.get(x) or (ALL,) for x in names}
    return changes


def home_of(path: Path) -> Path:
    """The run that a policy's file is in, or else the path itself."""
    return run_folder_of(path) or path


def playing_config(flags: Any) -> RecipeConfig:
    """Where `eval` and `demos` play a run's policy: its own environment, as the flags change it."""
    has_config = (home_of(flags.dir) / CONFIG).is_file()
    stored = stored_config(home_of(flags.dir), trust_code=flags.trust_code) if has_config else None
    if stored is None and flags.env is None:
        raise ConfigError(f"{flags.dir} has no {CONFIG} to name its environment; add --env ID")
    changes = {name: getattr(flags, name) for name in ("env", "env_kwargs", "wrappers")}
    start = stored or RunConfig(env="")
    config = start.merged({name: value for name, value in changes.items() if value is not None})
    is_bundled = ":" not in config.env  # a simulator of the user's may need the run's device
    config = config.merged(
        {"device": getattr(flags, "device", None) or ("cpu" if is_bundled else config.device)}
    )
    folder = flags.dir.absolute().parent.parent if flags.dir.is_file() else flags.dir
    if stored is None and not is_run(folder):
        folder = None
    require_trust(config, start, folder, is_trusted=flags.trust_code)
    return config


def anchored(config: RecipeConfig) -> RecipeConfig:
    """With whole paths and `compile` decided, so that the run resumes alike from anywhere."""
    config = with_compile_decided(config)
    if config.init_from is not None:
        config = config.merged({"init_from": str(Path(config.init_from).absolute())})
    if not isinstance(config, DatasetOptions) or config.dataset is None:
        return config
    return config.merged({"dataset": str(find_dataset(config.dataset))})


def run_name(config: RecipeConfig) -> str:
    words = recipe_name(config).removesuffix(":recipe"), config.env, f"seed{config.seed}"
    return "-".join(re.sub(r"[^\w.-]+", "-", word) for word in words if word)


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


def library_versions() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def learners_of(folder: Path) -> int:
    """How many trained the run."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        return int(json.loads((folder / VERSIONS).read_bytes())["learners"])
    return 1


def save_versions(folder: Path, learners: int = 1) -> None:
    record = library_versions() | ({"learners": learners} if learners > 1 else {})
    with replacing(folder / VERSIONS) as file:
        file.write(json.dumps(record, indent=2).encode() + b"\n")
