"""From a config to its Task, and from there to a finished run."""

import inspect
import shlex
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from rlweave.data.dataset_writer import save_demonstrations
from rlweave.data.demonstrations import Demonstrations
from rlweave.framework import (
    ConfigError,
    EnvError,
    RlweaveWarning,
    Task,
)
from rlweave.framework.errors import SIGNAL_CODES
from rlweave.framework.given import Given, given_value, is_only_a_name
from rlweave.framework.process import process_restored
from rlweave.framework.user_code import import_target, is_target, located
from rlweave.middleware.checkpoint import main_policies
from rlweave.middleware.display import Display
from rlweave.middleware.logfiles import METRICS, logged_rows
from rlweave.policies import PGPolicy, policy_for
from rlweave.recipes import (
    DistillConfig,
    OffPolicyConfig,
    RecipeConfig,
    RunConfig,
    preset_config,
)
from rlweave.recipes.catalog import find_recipe, recipe_name, recipe_target
from rlweave.recipes.config.offline import DatasetOptions
from rlweave.runs.diagnosis import diagnose
from rlweave.runs.folders import given_in, run_name


def build_task(config: RecipeConfig, folder: Path, *, profile: bool = False) -> Task[Any]:
    """Build and check the recipe's pipeline. It writes nothing until it runs."""
    torch.set_num_threads(config.threads)
    name = recipe_name(config)
    build, edit = find_recipe(name).build, edit_of(config)
    with unbuildable_as_bad_input(), located((recipe_target(name) or "").partition(":")[0]):
        task = _called(build, config, folder, name)
    with ExitStack() as stack:
        stack.callback(task.close)
        if edit:
            with unbuildable_as_bad_input(), located(str(getattr(edit, "__module__", ""))):
                task = edited if isinstance(edited := edit(task), Task) else task
        task.check()
        stack.pop_all()
    return Task(task.ctx, profile=True).use(*task.steps) if profile else task


def edit_of(config: RecipeConfig) -> Any:
    edit = given_value("edit", config.edit)
    if isinstance(edit, str) and is_target(edit):
        edit = import_target(edit)
    if edit is not None and not callable(edit):
        raise ConfigError(f"edit is a function of the task, or module:function, not {edit!r}")
    return edit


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


@process_restored()
def describe(config: RecipeConfig) -> str:
    """The pipeline of this `config` as a tree, with the names that `Task.insert` takes."""
    config = local(config)
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(config, DatasetOptions) and config.dataset is None:
            _write_example_dataset(config, scratch)
            config = config.merged({"dataset": scratch})
        if isinstance(config, DistillConfig) and config.teacher is None:
            with unbuildable_as_bad_input(), config.make_env(1) as env:
                config = config.merged({"teacher": Given("<any>", policy_for(env, PGPolicy))})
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


def run_task(task: Task[Any], config: RecipeConfig, folder: Path, *, quiet: bool) -> None:
    """Train to the config's limits, and say how it went."""
    if isinstance(config, RunConfig):
        _warn_if_learning_ends(config)
    say: Any = (lambda *_, **__: None) if quiet else print
    for used in task.objects.values() if quiet else ():
        if isinstance(display := getattr(used, "display", None), Display):
            display.console = False
    say(_who_sees_what(task), end="")
    try:
        ctx = task.run(**config.limits())
    except (KeyboardInterrupt, SystemExit) as stop:
        if isinstance(stop, KeyboardInterrupt) or stop.code in SIGNAL_CODES:
            command = "rlweave" if task.learners == 1 else "torchrun … -m rlweave"
            how = f"{command} resume {shlex.quote(str(folder))}"
            if given := [
                f", {x}=…" for x in given_in(config) if is_only_a_name(getattr(config, x))
            ]:
                how = f"rlweave.open_run({str(folder)!r}{''.join(given)}).resume()"
            print(f"interrupted; to go on, run: {how}", file=sys.stderr)
        raise
    if task.profile:
        print(task.profile)
    steps = f"{ctx.env_step:,} steps and " if hasattr(ctx, "env_step") else ""
    say(f"{steps}{ctx.train_iter:,} updates; saved in {folder}")
    if not (ctx.train_iter or 0 in config.limits().values()):
        warnings.warn(untrained(config), RlweaveWarning, stacklevel=2)
    elif not is_only_a_name(config.env):
        advice = "score it, run: rlweave eval" if config.env else "export it, run: rlweave export"
        say(f"to {advice} {shlex.quote(str(folder))}")
    for finding in diagnose(folder) if (folder / METRICS).is_file() else ():
        say(f"\n{finding}")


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
