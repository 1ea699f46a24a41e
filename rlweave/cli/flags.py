"""Reads command lines. Flags come from dataclasses; they beat --config, which beats the preset."""

import argparse
import ast
import dataclasses
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar, get_origin

import tyro

from rlweave.framework.errors import ConfigError

T = TypeVar("T")


def parse(kind: type[T], command: str, arguments: Sequence[str], **options: Any) -> T:
    """Fill a dataclass from the command line. Its docstrings are the help."""
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(_keywords_rule)
    return tyro.cli(kind, prog=f"rlweave {command}", args=arguments, registry=registry, **options)


def _keywords_rule(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
    if get_origin(info.type) is not dict:
        return None
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs="*",
        metavar="[KEY=VALUE ...]",
        instance_from_str=_keywords,
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda value: [f"{key}={item!r}" for key, item in value.items()],
    )


def _keywords(words: list[str]) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if isinstance(whole := _literal(word), dict):
            keywords |= whole
        elif equals and key.isidentifier():
            keywords[key] = _literal(value)
        else:
            raise ValueError(f"cannot read {word!r}; write key=value, or one JSON object")
    return keywords


def _literal(text: str) -> Any:
    """JSON (false, null) or Python (False, None); anything else is text."""
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            value = read(text)
            json.dumps(value)  # a config file could not hold a set or bytes
            return value
    return text


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecipeFlags:
    """The flags of any command that takes a recipe, beside the recipe's own."""

    config: Path | None = None
    """A TOML file of settings, such as an earlier run's config.toml."""
    preset: str | None = None
    """The preset to start from, or 'none'. By default the environment's, if it has one."""


F = TypeVar("F", bound=RecipeFlags)


class _EarlyParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)


def parse_recipe(
    kind: type[F], command: str, arguments: Sequence[str], *, needs_env: bool = True
) -> tuple[Any, F]:
    """Read `[RECIPE] [flags]` into the recipe's config and the command's own flags."""
    from rlweave.recipes import RECIPES, load_config, preset_config
    from rlweave.recipes.catalog import find_recipe, recipe_name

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
        start = load_config(early.config, name, early.env, early.preset)
    elif name is None:
        usage = f"rlweave {command} RECIPE --env ID, where RECIPE is one of {', '.join(RECIPES)}"
        if not wants_help:
            raise ConfigError(f"no recipe is given; run {usage}")
        print(f"usage: {usage}\n\nFor a recipe's options: rlweave {command} ppo --help")
        sys.exit(0)
    elif early.env or early.preset or (needs_env and not wants_help):
        start = preset_config(name, early.env, early.preset)
    else:
        start = preset_config(name, example, "none" if wants_help else None)
    both = dataclasses.make_dataclass(
        "Flags",
        [
            ("own", Annotated[kind, tyro.conf.arg(name="")]),
            ("recipe", Annotated[type(start), tyro.conf.arg(name="")]),
        ],
    )
    about = sys.modules[type(start).__module__].__doc__
    title = f"{command} {recipe_name(start)}"
    flags: Any = parse(both, title, arguments, default=both(kind(), start), description=about)
    return flags.recipe, flags.own
