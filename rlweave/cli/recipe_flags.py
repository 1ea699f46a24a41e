"""The command lines that take a recipe. Flags override --config, which overrides the preset."""

import argparse
import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import tyro

from rlweave.cli import ParserExit
from rlweave.cli.flags import flag_of, parse
from rlweave.framework.errors import ConfigError
from rlweave.recipes import RecipeConfig
from rlweave.recipes.catalog import (
    about_recipe,
    find_recipe,
    recipe_name,
    recipe_names,
)
from rlweave.runs import draft_config

_FOR_WORKERS = (
    "workers",
    "remote_eval",
    "worker_cpus",
    "worker_timeout",
    "asynchronous",
    "max_lag",
)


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


def parse_recipe(kind: type[F], command: str, arguments: Sequence[str]) -> tuple[Any, F]:
    """Read `[RECIPE] [flags]` into the recipe's config and the command's own flags."""
    name = arguments[0] if arguments and not arguments[0].startswith("-") else None
    arguments = arguments[name is not None :]
    purpose: Any = command if command in ("train", "sweep") else "describe"
    early, wants_help = _early_flags(arguments), bool({"-h", "--help"} & set(arguments))
    if name is None and not early.get("config"):
        _explain_usage(command, wants_help)
    if wants_help and not early.keys() & {"config", "env", "preset", "dataset", "teacher"}:
        early |= {"env": find_recipe(name).example_env, "preset": "none"}
    draft = draft_config(name, needs_env=purpose != "describe" and not wants_help, **early)
    start = draft.config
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
    switches = {f"--no-{name}": f"--{name}=false" for name in ("compile", "early-stopping")}
    words = [switches.get(flag_of(word), word) for word in arguments]
    flags: Any = parse(both, title, words, default=both(kind(), shown), description=about)
    config = flags.recipe.merged({"env_kwargs": start.env_kwargs | flags.recipe.env_kwargs})
    given = {flag_of(word)[2:].replace("-", "_") for word in arguments if word.startswith("--")}
    return draft.settled(config, given, purpose), flags.own


def _early_flags(arguments: Sequence[str]) -> dict[str, Any]:
    """These decide the other flags' defaults, so they are read first."""
    parser = _EarlyParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for flag in ("--env", "--config", "--preset", "--dataset", "--teacher"):
        parser.add_argument(flag)
    parser.add_argument("--wrappers", nargs="*")
    parser.add_argument("--download", action="store_true")
    parser.add_argument("--trust-code", "--trust_code", action="store_true")
    return vars(parser.parse_known_args(arguments)[0])


def _explain_usage(command: str, wants_help: bool) -> NoReturn:
    forms = dict.fromkeys(("train", "sweep"), "RECIPE --env ID")
    forms["describe"] = "DIR, or rlweave describe RECIPE"
    names = f"{', '.join(recipe_names())}, or module:name for your own"
    usage = f"rlweave {command} {forms.get(command, 'RECIPE')}, where RECIPE is one of {names}"
    if not wants_help:
        raise ConfigError(f"the recipe comes first; run {usage}")
    print(f"usage: {usage}\n\nFor a recipe's options: rlweave {command} ppo --help")
    raise ParserExit(0)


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
