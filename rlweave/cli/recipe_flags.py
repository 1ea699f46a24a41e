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
from rlweave.cli.flags import flag_of, parse
from rlweave.cli.trust import is_run, require_trust, use_working_directory
from rlweave.framework.errors import ConfigError
from rlweave.recipes import RECIPES, RecipeConfig, load_config, preset_config
from rlweave.recipes.catalog import find_recipe, recipe_name
from rlweave.recipes.configs import is_saved_config, lengthened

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
    "decay_to": ("decay_env_steps",),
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
    arguments = arguments[name is not None :]
    # These three decide the other flags' defaults, so they are read first.
    parser = _EarlyParser(add_help=False, allow_abbrev=False)
    for flag in ("--env", "--config", "--preset"):
        parser.add_argument(flag)
    early = parser.parse_known_args(arguments)[0]
    wants_help = bool({"-h", "--help"} & set(arguments))
    if name is not None:
        example = find_recipe(name).example_env
    if early.config:
        start = load_config(early.config, recipe=name, env=early.env, preset=early.preset)
    elif name is None:
        forms = dict.fromkeys(("train", "sweep"), "RECIPE --env ID")
        forms["describe"] = "DIR, or rlweave describe RECIPE"
        form = forms.get(command, "RECIPE")
        usage = f"rlweave {command} {form}, where RECIPE is one of {', '.join(RECIPES)}"
        if not wants_help:
            raise ConfigError(f"the recipe comes first; run {usage}")
        print(f"usage: {usage}\n\nFor a recipe's options: rlweave {command} ppo --help")
        raise ParserExit(0)
    elif early.env or early.preset or (needs_env and not wants_help):
        start = preset_config(name, early.env, preset=early.preset)
    else:
        start = preset_config(name, example, preset="none" if wants_help else None)
    about = sys.modules[type(start).__module__].__doc__
    title = f"{command} {recipe_name(start)}"
    shown = _without(start, _unusable(start, command)) if wants_help else start
    both = dataclasses.make_dataclass(
        "Flags",
        [
            ("own", Annotated[kind, tyro.conf.arg(name="")]),
            ("recipe", Annotated[type(shown), tyro.conf.arg(name="")]),
        ],
    )
    flags: Any = parse(both, title, arguments, default=both(kind(), shown), description=about)
    config = flags.recipe.merged({"env_kwargs": start.env_kwargs | flags.recipe.env_kwargs})
    given = {flag_of(word)[2:].replace("-", "_") for word in arguments if word.startswith("--")}
    config = lengthened(start, config, given)
    if command != "sweep":  # whose search may turn the other setting on
        _require_effect(start, config)
    if early.config:
        stored = start.merged({"env": ""}) if early.env else start  # a flag is the user's own
        _check_file(Path(early.config), config, stored, command, flags.own, is_folder)
    else:
        use_working_directory()
    return config, flags.own


def _require_effect(start: RecipeConfig, config: RecipeConfig) -> None:
    for name, others in _NEEDS.items():
        is_changed = getattr(config, name, None) not in (getattr(start, name, None), None)
        if is_changed and not any(attrgetter(other)(config) for other in others):
            needed = " or ".join(flag_of(f"--{other}") for other in others)
            raise ConfigError(
                f"{flag_of(f'--{name}')} does nothing without {needed}; add that, or leave it out"
            )


def _check_file(
    file: Path,
    config: RecipeConfig,
    stored: RecipeConfig,
    command: str,
    flags: RecipeFlags,
    is_folder: bool,
) -> None:
    """A file that the user wrote is trusted, as a flag is. One that a run saved is not."""
    folder, is_saved = file.absolute().parent, is_saved_config(file)
    is_elsewhere = not Path.cwd().is_relative_to(folder.resolve())
    is_runs = (
        is_folder or is_run(folder) or (file.name == runs.CONFIG and (is_saved or is_elsewhere))
    )
    require_trust(
        config,
        stored,
        folder if is_runs or is_elsewhere else None,
        is_trusted=flags.trust_code or not (is_runs or is_saved),
        uses_ray=command == "sweep" or (command == "train" and runs.uses_ray(config)),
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
    return kind(**vars(config))
