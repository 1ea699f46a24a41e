"""Reads command lines. Flags come from dataclasses; they beat --config, which beats the preset."""

import argparse
import ast
import dataclasses
import json
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, NoReturn, TypeVar, Union, get_args, get_origin

import tyro

from rlweave.framework.errors import ConfigError

T = TypeVar("T")


def parse(kind: type[T], command: str, arguments: Sequence[str], **options: Any) -> T:
    """Fill a dataclass from the command line. Its docstrings are the help."""
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(_keywords_rule)
    registry.primitive_rule(_number_rule)
    registry.primitive_rule(_rows_rule)
    return tyro.cli(kind, prog=f"rlweave {command}", args=arguments, registry=registry, **options)


def output_file(flag: str, path: Path, endings: Collection[str]) -> Path:
    """Check a file to write. Asking for its ending also protects files of other kinds."""
    if path.suffix.lower() not in endings or path.is_dir():
        raise ConfigError(f"{flag} must be a file that ends in {' or '.join(endings)}, not {path}")
    return path


def _number_rule(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
    """Numbers as a config file takes them: 1e6 is a whole number, and none may be lower-case."""
    kinds = get_args(info.type) if get_origin(info.type) in (Union, UnionType) else (info.type,)
    kind = get_args(kinds[0])[0] if get_origin(kinds[0]) is Annotated else kinds[0]
    if kind not in (int, float):
        return None
    is_optional = NoneType in kinds

    def read(words: list[str]) -> Any:
        if is_optional and words[0].lower() == "none":
            return None
        with suppress(ValueError):
            return kind(words[0])
        with suppress(ValueError):
            if float(words[0]).is_integer():
                return int(float(words[0]))
        wanted = "a whole number, such as 64 or 1e6" if kind is int else "a number, such as 3e-4"
        raise ValueError(f"{words[0]!r} is not {wanted}")

    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar=kind.__name__.upper() + "|None" * is_optional,
        instance_from_str=read,
        is_instance=lambda value: isinstance(value, int | float) or (is_optional and value is None),
        str_from_instance=lambda value: [str(value)],
    )


def _rows_rule(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
    """A table of numbers, with a word for each row: 0,1 or, after a minus, [-1,0]."""
    if info.type != tuple[tuple[float, ...], ...]:
        return None
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs="*",
        metavar="[X,Y,… ...]",
        instance_from_str=lambda words: tuple(map(_row, words)),
        is_instance=lambda value: isinstance(value, tuple),
        str_from_instance=lambda value: [",".join(map(str, row)) for row in value],
    )


def _row(word: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, word.strip("[]()").split(",")))
    except ValueError:
        raise ValueError(f"cannot read {word!r}; write each row as 0,1 or [-1,0]") from None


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
        if isinstance(whole := literal(word), dict):
            keywords |= whole
        elif equals and key.isidentifier():
            keywords[key] = literal(value)
        else:
            raise ValueError(f"cannot read {word!r}; write key=value, or one JSON object")
    return keywords


def literal(text: str) -> Any:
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
        start = load_config(early.config, recipe=name, env=early.env, preset=early.preset)
    elif name is None:
        forms = dict.fromkeys(("train", "sweep"), "RECIPE --env ID")
        forms["describe"] = "DIR, or rlweave describe RECIPE"
        form = forms.get(command, "RECIPE")
        usage = f"rlweave {command} {form}, where RECIPE is one of {', '.join(RECIPES)}"
        if not wants_help:
            raise ConfigError(f"the recipe comes first; run {usage}")
        print(f"usage: {usage}\n\nFor a recipe's options: rlweave {command} ppo --help")
        sys.exit(0)
    elif early.env or early.preset or (needs_env and not wants_help):
        start = preset_config(name, early.env, preset=early.preset)
    else:
        start = preset_config(name, example, preset="none" if wants_help else None)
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
    keywords = start.env_kwargs | flags.recipe.env_kwargs
    return flags.recipe.merged({"env_kwargs": keywords}), flags.own
