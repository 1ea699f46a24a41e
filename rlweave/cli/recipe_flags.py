"""The command lines that take a recipe. Flags override --config, which overrides the preset."""

import argparse
import dataclasses
import sys
from collections.abc import Collection, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import tyro

from rlweave.cli import ParserExit, runs
from rlweave.cli.datasets import with_dataset_env
from rlweave.cli.flags import flag_of, parse
from rlweave.cli.trust import require_trust
from rlweave.framework.errors import ConfigError
from rlweave.framework.origins import use_working_directory
from rlweave.recipes import RecipeConfig, load_config, preset_config
from rlweave.recipes.catalog import find_recipe, recipe_name, recipe_names, recipe_target
from rlweave.recipes.config.files import lengthened, origin_of, require_own_recipe

_FOR_WORKERS = (
    "workers",
    "remote_eval",
    "worker_cpus",
    "worker_timeout",
    "asynchronous",
    "max_lag",
)
# Settings that act only if one of these others is on.
_NEEDS = {
    **dict.fromkeys(("ray_address", "worker_cpus", "worker_timeout"), ("workers", "remote_eval")),
    **dict.fromkeys(
        ("priority_alpha", "priority_beta", "priority_beta_env_steps"), ("prioritized",)
    ),
    "max_lag": ("workers",),
    "init_random": ("init_from",),
    "curriculum_episodes": ("curriculum",),
    "sequence_length": ("policy.lstm_size",),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecipeFlags:
    """The flags of any command that takes a recipe, beside the recipe's own."""

    config: Path | None = None
    """A TOML file of settings, such as an earlier run's config.toml."""
    preset: str | None = None
    """The preset to start from, or 'none'. By default the environment's, if it has one."""
    trust_code: bool = False
    """Run whatever code a run's config names."""
    download: bool = False
    """Download the Minari dataset that --dataset names by its id, unless it is here."""


F = TypeVar("F", bound=RecipeFlags)


class _EarlyParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)


def parse_recipe(
    kind: type[F],
    command: str,
    arguments: Sequence[str],
    *,
    needs_env: bool = True,
    is_folder: bool = False,
) -> tuple[Any, F]:
    """Read `[RECIPE] [flags]` into the recipe's config and the command's own flags.

    Args:
        is_folder: The user gave a run's folder, which `--config` stands for.
    """
    name = arguments[0] if arguments and not arguments[0].startswith("-") else None
    arguments = with_dataset_env(name, arguments[name is not None :])
    # These three decide the other flags' defaults, so they are read first.
    parser = _EarlyParser(add_help=False, allow_abbrev=False)
    for flag in ("--env", "--config", "--preset"):
        parser.add_argument(flag)
    early = parser.parse_known_args(arguments)[0]
    wants_help = bool({"-h", "--help"} & set(arguments))
    if name is not None:
        example = find_recipe(name).example_env
    if early.config:
        if name is None and "--trust-code" not in map(flag_of, arguments):
            require_own_recipe(Path(early.config), is_runs=is_folder)
        chosen = {"recipe": name, "env": early.env, "preset": early.preset}
        start = load_config(early.config, **chosen, trust_code=True)
    elif name is None:
        forms = dict.fromkeys(("train", "sweep"), "RECIPE --env ID")
        forms["describe"] = "DIR, or rlweave describe RECIPE"
        form = forms.get(command, "RECIPE")
        names = f"{', '.join(recipe_names())}, or module:name for your own"
        usage = f"rlweave {command} {form}, where RECIPE is one of {names}"
        if not wants_help:
            raise ConfigError(f"the recipe comes first; run {usage}")
        print(f"usage: {usage}\n\nFor a recipe's options: rlweave {command} ppo --help")
        raise ParserExit(0)
    elif early.env is not None or early.preset or (needs_env and not wants_help):
        start = preset_config(name, early.env, preset=early.preset)
    else:
        start = preset_config(name, example, preset="none" if wants_help else None)
    _require_distinct(kind, start, command)
    about = about_recipe(recipe_name(start))
    title = f"{command} {recipe_name(start)}"
    shown = _without(start, _unusable(start, command)) if wants_help else start
    both = dataclasses.make_dataclass(
        "Flags",
        [
            ("own", Annotated[kind, tyro.conf.arg(name="")]),
            ("recipe", Annotated[type(shown), tyro.conf.arg(name="")]),
        ],
    )
    words = ["--compile=false" if flag_of(x) == "--no-compile" else x for x in arguments]
    flags: Any = parse(both, title, words, default=both(kind(), shown), description=about)
    config = flags.recipe.merged({"env_kwargs": start.env_kwargs | flags.recipe.env_kwargs})
    given = {flag_of(word)[2:].replace("-", "_") for word in arguments if word.startswith("--")}
    config = lengthened(start, config, given)
    if command != "sweep":  # whose search may turn the other setting on
        _require_effect(start, config)
    if early.config:
        stored = start.merged({"env": ""}) if early.env else start  # a flag is the user's own
        origin = origin_of(Path(early.config), is_runs=is_folder)
        require_trust(
            config,
            stored,
            origin.folder,
            is_trusted=flags.own.trust_code or origin.is_users,
            uses_ray=command == "sweep" or (command == "train" and runs.uses_ray(config)),
        )
    else:
        use_working_directory()
    return config, flags.own


def about_recipe(name: str) -> str:
    """The docstring of its module."""
    target = recipe_target(name)
    module = target.partition(":")[0] if target else find_recipe(name).build.__module__
    return sys.modules[module].__doc__ or name


def _require_effect(start: RecipeConfig, config: RecipeConfig) -> None:
    paths = set(config._paths())
    for name, others in _NEEDS.items():
        if not paths.issuperset(others):  # then it is a setting of the user's, of the same name
            continue
        is_changed = getattr(config, name, None) not in (getattr(start, name, None), None)
        if is_changed and not any(attrgetter(other)(config) for other in others):
            needed = " or ".join(flag_of(f"--{other}") for other in others)
            raise ConfigError(
                f"{flag_of(f'--{name}')} does nothing without {needed}; add that, or leave it out"
            )


def _require_distinct(kind: type[RecipeFlags], config: RecipeConfig, command: str) -> None:
    settings = {field.name for field in dataclasses.fields(config)}
    for name in (field.name for field in dataclasses.fields(kind) if field.name in settings):
        raise ConfigError(
            f"{flag_of(f'--{name}')} is a flag of `rlweave {command}`; rename that setting of "
            f"{type(config).__name__}"
        )


def _unusable(config: RecipeConfig, command: str) -> list[str]:
    """The settings that this command refuses, or has no use for, with this recipe."""
    names = config._listed("_refused")
    if command == "sweep":
        return [*names, *_FOR_WORKERS]
    return names if config._runs_on_ray else [*names, *_FOR_WORKERS, "ray_address"]


def _without(config: RecipeConfig, names: Collection[str]) -> Any:
    """A stand-in for the help, which leaves these settings out."""
    fields = [each for each in dataclasses.fields(config) if each.name in names]
    kind = dataclasses.make_dataclass(
        type(config).__name__,
        [(each.name, Annotated[Any, tyro.conf.Suppress], None) for each in fields],
        bases=(type(config),),
        namespace={"__post_init__": lambda self: None},
        frozen=True,
        kw_only=True,
    )
    # Their values go too: tyro caches by type and value, and takes False for 0.
    return kind(**{name: value for name, value in vars(config).items() if name not in names})
