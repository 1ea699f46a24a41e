"""Configs as TOML: the bundled presets, and the files that users write and runs save."""

import copy
import dataclasses
import difflib
import fnmatch
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w
import torch

from rlweave.cluster.group import learner_count
from rlweave.envs.registry import preset_id
from rlweave.framework import ConfigError
from rlweave.framework.errors import suggest
from rlweave.framework.files import replacing
from rlweave.framework.given import Given, holds_data
from rlweave.framework.migrations import FORMAT_VERSION, upgraded
from rlweave.framework.options import Count, check
from rlweave.framework.origins import is_elsewhere, is_run, require_own_module
from rlweave.policies import TwinOptions
from rlweave.policies.core.speed import obstacle
from rlweave.recipes.catalog import find_recipe, recipe_name, recipe_target
from rlweave.recipes.config.offline import OfflineConfig
from rlweave.recipes.config.run import RecipeConfig, RunConfig
from rlweave.recipes.config.toml import (
    as_toml,
    check_counts,
    plain_floats,
    read_toml,
    with_plain_keys,
)

CONFIG = "config.toml"
CODE = ("env", "edit", "opponent", "teacher")  # the settings for which Python may give code
# Where a run keeps the data that Python gave for these settings.
GIVEN_FILES = {"dataset": "given/dataset.pt", "init_from": "given/policy.pt"}
GIVEN_FILES |= {"teacher": "given/teacher.pt", "opponent": "given/opponent.pt"}
# Compiling takes some 20 s. It saves about a millisecond an update, or four with twin critics.
_UPDATES_TO_REPAY, _TWIN_UPDATES_TO_REPAY = 20_000, 5_000


def presets(recipe: str) -> dict[str, dict[str, Any]]:
    """A recipe's presets, by environment id (which may hold a `*`) or by a name of their own."""
    return {name: copy.deepcopy(dict(each)) for name, each in find_recipe(recipe).presets.items()}


def preset_config(
    recipe: str, env: str | None = None, *, preset: str | None = None
) -> RecipeConfig:
    """The recipe's defaults under a preset: the named one, `env`'s if it has one, or "none"."""
    known = presets(recipe)
    if preset is None:
        matches = [key for key in known if fnmatch.fnmatchcase(preset_id(env or ""), key)]
        preset = min(matches, key=lambda key: "*" in key, default="none")  # an id beats a pattern
    if preset not in (*known, "none"):
        raise ConfigError(f"{recipe} has no preset {preset!r}; {suggest(preset, [*known, 'none'])}")
    values = known.get(preset, {})
    env = env or values.get("env") or (preset if values and "*" not in preset else None)
    if env is None and issubclass(find_recipe(recipe).config, OfflineConfig):
        env = ""
    if env is None:
        example = find_recipe(recipe).example_env
        raise ConfigError(f"no environment is given; add, for example, --env {example}")
    defaults = find_recipe(recipe).config(env=env)
    try:
        return defaults.merged({**values, "env": env})
    except ConfigError as error:
        raise ConfigError(f"the preset {preset!r} of {recipe}: {error}") from error


def load_config(
    path: str | os.PathLike[str],
    *,
    recipe: str | None = None,
    env: str | None = None,
    preset: str | None = None,
    trust_code: bool = False,
) -> RecipeConfig:
    """A config file's values override its preset's, and the arguments override the file's.

    It imports a recipe that the file names as `module:name`. If the file is a run's, that must be
    in your installation or working directory, and outside the run's folder, or need `trust_code`.

    The arguments are `recipe`, `env` and `preset`.
    """
    if recipe is None and not trust_code:
        require_own_recipe(Path(path))
    try:
        values = read_toml(Path(path))
        named = values.pop("recipe", recipe)
        if "format" in values:  # it holds every value, so a later preset must add nothing
            if (version := check("format", values.pop("format"), Count)) > FORMAT_VERSION:
                raise ConfigError(f"it has format {version}; upgrade rlweave")
            values = upgraded("config", version, values)
            values.setdefault("preset", "none")
        if recipe not in (None, named):
            raise ConfigError(f"it is for the recipe {named!r}, not {recipe!r}; leave one out")
        kind = RecipeConfig if named is None else find_recipe(named).config
        for key in sorted(values.keys() - {"preset", *(x.name for x in dataclasses.fields(kind))}):
            if difflib.get_close_matches(key.lower(), ["recipe", "preset"], cutoff=0.75):
                raise ConfigError(f"unknown option {key!r}; {suggest(key, ['recipe', 'preset'])}")
        if named is None:
            raise ConfigError('it names no recipe; add a first line such as recipe = "ppo"')
        own = {key: check(key, values.pop(key), str) for key in ("env", "preset") if key in values}
        values = with_plain_keys(values, kind(env=""))
        _check_entries(kind(env=""), values)  # first, or a misspelt `env` would only be missed
        check_counts(kind(env="").merged(values).to_dict(), values)
        values = plain_floats(values)
        for name in (name for name in GIVEN_FILES if holds_data(values.get(name))):
            values[name] = Given(values[name], Path(path).absolute().parent / GIVEN_FILES[name])
        config = preset_config(named, env or own.get("env"), preset=preset or own.get("preset"))
        return lengthened(config, config.merged(values), values)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error


class Origin(NamedTuple):
    """Where a config file comes from."""

    folder: Path | None  # the one that it came with, unless the user works there
    is_users: bool  # then it is trusted, as a flag is


def origin_of(file: Path, *, is_runs: bool = False) -> Origin:
    """`is_runs` says that the user gave the file's folder as a run."""
    folder, is_saved = file.absolute().parent, "format" in read_toml(file)
    is_away = is_elsewhere(folder)
    is_runs = is_runs or is_run(folder) or (file.name == CONFIG and (is_saved or is_away))
    return Origin(folder if is_runs or is_away else None, not (is_runs or is_saved))


def require_own_recipe(file: Path, *, is_runs: bool = False) -> None:
    """Refuse a run's config if reading it would import code that is not the user's."""
    try:
        name, origin = read_toml(file).get("recipe"), origin_of(file, is_runs=is_runs)
        target = None if name is None or origin.is_users else recipe_target(name)
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from error
    if target:
        require_own_module(file, origin.folder, "recipe", str(name), target)


def lengthened(before: RecipeConfig, after: RecipeConfig, given: Collection[str]) -> RecipeConfig:
    """`after`, with a learning rate that lasted the whole run lasting its longer one too."""
    if not isinstance(before, RunConfig) or not isinstance(after, RunConfig):
        return after
    end, old, new = before.decay_env_steps, before.max_env_steps, after.max_env_steps
    if "decay_env_steps" in given or after.decay_to or end is None or old is None or new is None:
        return after
    return after.merged({"decay_env_steps": new}) if old <= end < new else after


def with_compile_decided(config: RecipeConfig) -> RecipeConfig:
    """If `compile` is left open, it is on where the planned updates repay it and it is possible."""
    if config.compile is not None:
        return config
    least = _TWIN_UPDATES_TO_REPAY if isinstance(config.policy, TwinOptions) else _UPDATES_TO_REPAY
    is_plain = config.device == "cpu" and learner_count() == 1
    # Eagerly, torch runs a replayed sequence in one kernel, where a graph would have every step.
    is_plain &= not (config.policy.has_memory and hasattr(config, "burn_in"))
    pays = is_plain and config.planned_updates() >= least
    return config.merged({"compile": pays and not obstacle(torch.device("cpu"))})


def _check_entries(defaults: RecipeConfig, values: dict[str, Any]) -> None:
    outer = {"recipe", "preset", *(field.name for field in dataclasses.fields(defaults))}
    inner = values.get("policy")
    for key in inner if isinstance(inner, dict) else ():
        if key in outer and not hasattr(defaults.policy, key):
            raise ConfigError(f"{key} is not an option of the policy; move it above [policy]")
    defaults.merged(values)


def save_config(config: RecipeConfig, path: str | os.PathLike[str]) -> None:
    """Write every value, so that the file repeats the run even if a preset changes."""
    with replacing(Path(path)) as file:
        file.write(config_text(config).encode())


def config_text(config: RecipeConfig) -> str:
    head = {"format": FORMAT_VERSION, "recipe": recipe_name(config)}
    return tomli_w.dumps(head | as_toml(config))
