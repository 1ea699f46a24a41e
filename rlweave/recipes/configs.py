"""Configs as TOML: the bundled presets, and the files that users write and runs save."""

import dataclasses
import difflib
import fnmatch
import io
import json
import os
import re
import tomllib
from importlib import resources
from pathlib import Path
from typing import Any

import tomli_w

from rlweave.framework import ConfigError
from rlweave.framework.errors import suggest
from rlweave.framework.files import replacing
from rlweave.framework.migrations import FORMAT_VERSION, upgraded
from rlweave.framework.options import Count, check
from rlweave.recipes.catalog import find_recipe, recipe_name
from rlweave.recipes.run_options import RecipeConfig

_MOST_BYTES = 1 << 20


def presets(recipe: str) -> dict[str, dict[str, Any]]:
    """A recipe's presets, by environment id (which may hold a `*`) or by a name of their own."""
    find_recipe(recipe)
    file = resources.files("rlweave.recipes") / "presets" / f"{recipe}.toml"
    return tomllib.loads(file.read_text(encoding="utf-8"))


def preset_config(
    recipe: str, env: str | None = None, *, preset: str | None = None
) -> RecipeConfig:
    """The recipe's defaults under a preset: the named one, `env`'s if it has one, or "none"."""
    known = presets(recipe)
    if preset is None:
        matches = [key for key in known if fnmatch.fnmatchcase(env or "", key)]
        preset = matches[0] if matches else "none"
    if preset not in (*known, "none"):
        raise ConfigError(f"{recipe} has no preset {preset!r}; {suggest(preset, [*known, 'none'])}")
    values = known.get(preset, {})
    env = env or values.get("env") or (preset if values and "*" not in preset else None)
    if env is None:
        example = find_recipe(recipe).example_env
        raise ConfigError(f"no environment is given; add, for example, --env {example}")
    return find_recipe(recipe).config(env=env).merged({**values, "env": env})


def load_config(
    path: str | os.PathLike[str],
    *,
    recipe: str | None = None,
    env: str | None = None,
    preset: str | None = None,
) -> RecipeConfig:
    """A config file laid over its preset. The arguments beat the file's own entries."""
    try:
        values = _read(Path(path))
        named = values.pop("recipe", recipe)
        if "format" in values:  # it holds every value, so a later preset must add nothing
            if (version := check("format", values.pop("format"), Count)) > FORMAT_VERSION:
                raise ConfigError(f"it has format {version}; upgrade rlweave")
            values = upgraded("config", version, values)
            values.setdefault("preset", "none")
        for key in sorted(values.keys() - {"preset"}):
            if difflib.get_close_matches(key.lower(), ["recipe", "preset"], cutoff=0.75):
                raise ConfigError(f"unknown option {key!r}; {suggest(key, ['recipe', 'preset'])}")
        if named is None:
            raise ConfigError('it names no recipe; add a first line such as recipe = "ppo"')
        kind = find_recipe(named).config
        if recipe not in (None, named):
            raise ConfigError(f"it is for the recipe {named!r}, not {recipe!r}; leave one out")
        own = {key: check(key, values.pop(key), str) for key in ("env", "preset") if key in values}
        _check_entries(kind(env=""), values)  # first, or a misspelt `env` would only be missed
        config = preset_config(named, env or own.get("env"), preset=preset or own.get("preset"))
        return config.merged(values)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error


def _check_entries(defaults: RecipeConfig, values: dict[str, Any]) -> None:
    outer = {"recipe", "preset", *(field.name for field in dataclasses.fields(defaults))}
    inner = values.get("policy")
    for key in inner if isinstance(inner, dict) else ():
        if key in outer and not hasattr(defaults.policy, key):
            raise ConfigError(f"{key} is not an option of the policy; move it above [policy]")
    defaults.merged(values)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ConfigError("it is over 1 MB, which no config is; give a config.toml")
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        return _with_plain_keys(tomllib.loads(text))
    except OSError as error:
        raise ConfigError(f"{error.strerror}; give the path of a config.toml") from error
    except UnicodeDecodeError as error:
        raise ConfigError("it is not Unicode text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1 if place else -1]
        # Escapes show up what cannot be seen, such as a no-break space.
        shown = f" in {line[:80]!r}" if line else ""
        raise ConfigError(f"{error}{shown}; {_toml_advice(line)}") from error


def _toml_advice(line: str) -> str:
    if "\\" in line:
        return "put text with backslashes in single quotes"
    return (
        "it must be TOML: key = value, each key once, with plain spaces, text in straight quotes, "
        "true and false in lower case, and numbers like 100_000, 0.5 or 3e-4"
    )


def _with_plain_keys(table: dict[str, Any]) -> dict[str, Any]:
    """Accept keys spelt as their flags are: learning-rate for learning_rate."""
    plain = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name in plain:
            raise ConfigError(f"{name} is given twice; keep one")
        is_options = isinstance(value, dict) and name != "env_kwargs"
        plain[name] = _with_plain_keys(value) if is_options else value
    # TOML has no null, so a keyword that is None is spelt "None".
    if isinstance(plain.get("env_kwargs"), dict):
        plain["env_kwargs"] = _replaced(plain["env_kwargs"], "None", None)
    return plain


def _replaced(value: Any, old: Any, new: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(item, old, new) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(item, old, new) for item in value]
    return new if value == old else value


def save_config(config: RecipeConfig, path: str | os.PathLike[str]) -> None:
    """Write every value, so that the file repeats the run even if a preset changes."""
    values = {"format": FORMAT_VERSION, "recipe": recipe_name(config)}
    values |= _replaced(config.to_dict(), None, "None")
    with replacing(Path(path)) as file:
        tomli_w.dump(values, file)
