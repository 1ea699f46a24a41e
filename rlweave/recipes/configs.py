"""Configs as TOML: the bundled presets, and the files that users write and runs save."""

import dataclasses
import difflib
import fnmatch
import os
import tomllib
from collections.abc import Collection
from importlib import resources
from pathlib import Path
from typing import Any

import tomli_w

from rlweave.envs.registry import preset_id
from rlweave.framework import ConfigError
from rlweave.framework.errors import suggest
from rlweave.framework.files import replacing
from rlweave.framework.migrations import FORMAT_VERSION, upgraded
from rlweave.framework.options import Count, check
from rlweave.recipes.catalog import find_recipe, recipe_name
from rlweave.recipes.run_options import RecipeConfig, RunConfig
from rlweave.recipes.toml_files import check_counts, plain_floats, read_toml, replaced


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
        matches = [key for key in known if fnmatch.fnmatchcase(preset_id(env or ""), key)]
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
    """A config file's values override its preset's, and the arguments override the file's."""
    try:
        values = read_toml(Path(path))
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
        check_counts(kind(env="").merged(values).to_dict(), values)
        values = plain_floats(values)
        config = preset_config(named, env or own.get("env"), preset=preset or own.get("preset"))
        return lengthened(config, config.merged(values), values)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error


def is_saved_config(path: Path) -> bool:
    """Whether `save_config` wrote the file, as it does for a run."""
    return "format" in read_toml(path)


def lengthened(before: RecipeConfig, after: RecipeConfig, given: Collection[str]) -> RecipeConfig:
    """`after`, with a learning rate that lasted the whole run lasting its longer one too."""
    if not isinstance(before, RunConfig) or not isinstance(after, RunConfig):
        return after
    end, old, new = before.decay_env_steps, before.max_env_steps, after.max_env_steps
    if "decay_env_steps" in given or after.decay_to or end is None or old is None or new is None:
        return after
    return after.merged({"decay_env_steps": new}) if old <= end < new else after


def _check_entries(defaults: RecipeConfig, values: dict[str, Any]) -> None:
    outer = {"recipe", "preset", *(field.name for field in dataclasses.fields(defaults))}
    inner = values.get("policy")
    for key in inner if isinstance(inner, dict) else ():
        if key in outer and not hasattr(defaults.policy, key):
            raise ConfigError(f"{key} is not an option of the policy; move it above [policy]")
    defaults.merged(values)


def save_config(config: RecipeConfig, path: str | os.PathLike[str]) -> None:
    """Write every value, so that the file repeats the run even if a preset changes."""
    values = {"format": FORMAT_VERSION, "recipe": recipe_name(config)}
    values |= replaced(config.to_dict(), None, "None")
    with replacing(Path(path)) as file:
        tomli_w.dump(values, file)
