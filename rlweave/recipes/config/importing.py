"""Imports a user's recipe, and checks that the commands can work with it."""

import ast
import dataclasses
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import tomli_w

from rlweave.framework import ConfigError, Options
from rlweave.framework.errors import suggest
from rlweave.framework.user_code import import_users
from rlweave.recipes.config.recipe import Recipe
from rlweave.recipes.config.toml import as_toml

_RESERVED = ("recipe", "preset", "format")  # the keys that a config file has beside the settings


def recipes_in(module: ModuleType) -> dict[str, Recipe]:
    return {name: value for name, value in vars(module).items() if isinstance(value, Recipe)}


def import_recipe(target: str) -> Recipe:
    """The recipe at `module:name`."""
    home, _, name = target.partition(":")
    module = import_users(home)
    if not hasattr(module, name):
        known = recipes_in(module)
        fix = suggest(name, known) if known else f"add {name} = Recipe(config, build, example_env)"
        raise ConfigError(f"{getattr(module, '__file__', None) or home} has no {name!r}; {fix}")
    recipe = getattr(module, name)
    try:
        if not isinstance(recipe, Recipe):
            raise ConfigError(
                f"{name} is a {type(recipe).__name__}, not a Recipe; name one that is made by "
                "rlweave.recipes.Recipe(config, build, example_env)"
            )
        _check_config(recipe)
    except ConfigError as error:
        raise ConfigError(f"{_place(module, name)}: {error}") from error
    return recipe


def _check_config(recipe: Recipe) -> None:
    kind = recipe.config.__name__
    try:
        config = recipe.config(env=recipe.example_env)
    except (TypeError, NameError, ConfigError) as error:
        raise ConfigError(f"{kind} needs a valid default for each setting: {error}") from error
    values = as_toml(config)
    for name in (name for name in _RESERVED if name in values):
        raise ConfigError(f"a config file has its own {name!r}; rename that setting of {kind}")
    for each in _classes(config):
        if "__dataclass_fields__" not in vars(each) and _has_settings(each):
            raise ConfigError(
                f"the settings of {each.__name__} would be ignored; put "
                "@dataclass(frozen=True, kw_only=True) above it"
            )
    try:
        tomli_w.dumps(values)
    except TypeError as error:
        raise ConfigError(
            f"{kind} cannot be saved: {error}; use numbers, text, booleans, tuples and Options"
        ) from error


def _classes(options: Options) -> Iterator[type]:
    yield from type(options).__mro__
    for field in dataclasses.fields(options):
        if isinstance(value := getattr(options, field.name), Options):
            yield from _classes(value)


def _has_settings(kind: type) -> bool:
    return any("ClassVar" not in str(hint) for hint in inspect.get_annotations(kind).values())


def _place(module: Any, name: str) -> str:
    """The module's file, and the last line at its top level that binds the name."""
    try:
        body = ast.parse(inspect.getsource(module)).body
    except (OSError, TypeError):  # it has no source
        return module.__name__
    lines = [node.lineno for node in body if name in bound_by(node)]
    return module.__file__ + (f", line {lines[-1]}" if lines else "")


def bound_by(node: ast.stmt) -> list[str]:
    """The names that a definition, an assignment or an import binds."""
    match node:
        case ast.FunctionDef() | ast.ClassDef():
            return [node.name]
        case ast.Import() | ast.ImportFrom():
            return [alias.asname or alias.name.partition(".")[0] for alias in node.names]
        case ast.Assign() | ast.AnnAssign():
            names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
            return [each.id for each in names if isinstance(each.ctx, ast.Store)]
    return []
