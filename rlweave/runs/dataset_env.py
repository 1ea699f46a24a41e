"""The environment that a dataset was recorded in, as the settings of a run."""

import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym

from rlweave.data.datasets import (
    dataset_metadata,
    find_dataset,
    is_ours,
    longest_episode,
)
from rlweave.envs.wrappers import parse_wrapper
from rlweave.framework import ConfigError, RlweaveWarning
from rlweave.framework.given import is_only_a_name
from rlweave.framework.origins import received_with
from rlweave.recipes import RECIPES, OfflineConfig
from rlweave.recipes.catalog import find_recipe
from rlweave.recipes.config.toml import read_toml
from rlweave.runs.named_code import named_code
from rlweave.runs.trust import doubt

NORMALIZERS = ("NormalizeObservation", "NormalizeReward")


def settings_from_dataset(
    recipe: str | None, file: Path | None, settings: Mapping[str, Any], *, trust_code: bool
) -> dict[str, Any]:
    """Those that build the dataset's environment, unless the file or the user names another."""
    try:
        stored = read_toml(file) if file else {}
    except ConfigError:
        return {}  # loading it says why
    if recipe is None and str(stored.get("recipe")) in RECIPES:  # another's import needs trust
        recipe = stored["recipe"]
    given = stored | dict(settings)
    if recipe is None or "format" in stored or not isinstance(dataset := given.get("dataset"), str):
        return {}
    if is_only_a_name(dataset) or not issubclass(find_recipe(recipe).config, OfflineConfig):
        return {}
    if "env" in given and _bare(given["env"]) != _bare(_spec_of(dataset).get("id")):
        return {}  # the user has chosen another task
    found = _environment_of(dataset, given.get("env"))
    keywords, own = found.get("env_kwargs", {}), stored.get("env_kwargs", ())
    found["env_kwargs"] = {key: x for key, x in keywords.items() if key not in own}
    found |= {"env_as_is": True} if "wrappers" in found else {}  # as Gymnasium alone builds it
    if "wrappers" in given or not found.get("wrappers"):
        found.pop("wrappers", None)
    if not trust_code:
        _require_harmless(found | ({"env": ""} if "env" in given else {}), dataset)
    return found


def _bare(env: Any) -> str:
    return str(env).rpartition(":")[2]


def _spec_of(dataset: str) -> Any:
    metadata = dataset_metadata(dataset)
    with suppress(TypeError, ValueError):
        return dict(json.loads(metadata.get("eval_env_spec") or metadata.get("env_spec") or "{}"))
    return {"id": None}


def _environment_of(dataset: str, name: str | None) -> dict[str, Any]:
    """The settings that build the task on which the dataset was recorded, for evaluation."""
    metadata, spec = dataset_metadata(dataset), _spec_of(dataset)
    if not spec:
        return {"env": ""}
    try:
        keywords = {k: x for k, x in spec["kwargs"].items() if k != "render_mode"}
        if limit := spec.get("max_episode_steps"):
            # Minari records the id's usual limit even if a wrapper or a keyword has replaced it.
            longest = 0 if metadata.get("eval_env_spec") else longest_episode(dataset)
            keywords["max_episode_steps"] = max(limit, longest)
        layers = spec.get("additional_wrappers", ())
        if is_ours(metadata):  # its observations and rewards are the task's own
            layers = [layer for layer in layers if layer.get("name") not in NORMALIZERS]
        wrappers = [*map(_wrapper, layers)]
        return {"env": name or _importable_id(spec), "env_kwargs": keywords, "wrappers": wrappers}
    except (AttributeError, ConfigError, LookupError, TypeError, ValueError) as error:
        then = (
            "is evaluated in --env as it comes"
            if name
            else "has no evaluation; for that, give --env"
        )
        message = (
            f"the environment of the dataset {dataset} cannot be built ({error}), so the run {then}"
        )
        warnings.warn(message, RlweaveWarning, stacklevel=2)
        return {"env": name or ""}


def _importable_id(spec: dict[str, Any]) -> str:
    """With the package that registers it, unless it is registered. Nothing is imported."""
    if spec["id"] in gym.registry:
        return spec["id"]
    package = str(spec["entry_point"]).partition(":")[0].partition(".")[0]
    if ":" in spec["id"] or package == "gymnasium" or find_spec(package) is None:
        raise ConfigError(f"no installed package is known to have {spec['id']!r}")
    return f"{package}:{spec['id']}"


def _wrapper(spec: dict[str, Any]) -> str:
    if spec.get("name") in NORMALIZERS:
        raise ConfigError(f"the statistics of its wrapper {spec['name']} were not recorded")
    if spec["kwargs"] is None:
        raise ConfigError(f"the arguments of its wrapper {spec['name']!r} were not recorded")
    keywords = ", ".join(f"{key}={value!r}" for key, value in spec["kwargs"].items())
    if spec["entry_point"].startswith("gymnasium.wrappers."):
        parse_wrapper(text := f"{spec['entry_point'].rpartition(':')[2]}({keywords})")
        return text
    return f"{spec['entry_point']}({keywords})"


def _require_harmless(settings: dict[str, Any], dataset: str) -> None:
    """A dataset is data, as a run folder is."""
    received = received_with(find_dataset(dataset))
    doubts = {name: doubt(name, received) for name in named_code(OfflineConfig(**settings))}
    if lines := [f"{name.kind} {name.text!r}: {why}" for name, why in doubts.items() if why]:
        raise ConfigError(
            "\n  ".join(
                ["this dataset's environment would run code that needs your trust:", *lines]
            )
            + "\nGive --env, or if you trust it, add --trust-code"
        )
