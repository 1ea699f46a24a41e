"""What `--dataset` brings to a command line: a download if asked for, and its environment."""

import argparse
import json
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym

from rlweave.cli.named_code import named_code
from rlweave.cli.trust import doubt
from rlweave.data.datasets import dataset_metadata, download_dataset, find_dataset
from rlweave.envs.wrappers import parse_wrapper
from rlweave.framework import ConfigError, RlweaveWarning
from rlweave.framework.origins import received_with
from rlweave.recipes import RECIPES, OfflineConfig
from rlweave.recipes.catalog import find_recipe
from rlweave.recipes.toml_files import read_toml

_SETTINGS = ("env", "env_kwargs", "wrappers", "dataset")


def with_dataset_env(recipe: str | None, arguments: Sequence[str]) -> list[str]:
    """The arguments, with the flags for the dataset's environment if an offline run has none."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in (*_SETTINGS, "config", "download", "trust_code"):
        parser.add_argument(*{f"--{name}", f"--{name.replace('_', '-')}"}, dest=name, nargs="*")
    flags = {k: x for k, x in vars(parser.parse_known_args(arguments)[0]).items() if x is not None}
    if "download" in flags:
        if not flags.get("dataset"):
            raise ConfigError("--download needs --dataset, with the id of the dataset to fetch")
        download_dataset(flags["dataset"][0])
    stored: dict[str, Any] = {}
    if flags.get("config"):
        try:
            stored = read_toml(Path(flags["config"][0]))
        except ConfigError:
            return list(arguments)  # loading it says why
    if recipe is None and str(stored.get("recipe")) in RECIPES:  # another's import needs trust
        recipe = stored["recipe"]
    given = stored | {name: (values or [""])[0] for name, values in flags.items()}
    if recipe is None or "env" in given or not isinstance(dataset := given.get("dataset"), str):
        return list(arguments)
    if not issubclass(find_recipe(recipe).config, OfflineConfig):
        return list(arguments)
    settings = {k: x for k, x in _environment_of(dataset).items() if k not in given}
    if "trust_code" not in flags:
        _require_harmless(settings, dataset)
    return [*_as_flags(settings), *arguments]


def _environment_of(dataset: str) -> dict[str, Any]:
    """The settings that build what Minari's `recover_environment` would, for evaluation."""
    metadata = dataset_metadata(dataset)
    if not (text := metadata.get("eval_env_spec") or metadata.get("env_spec")):
        return {"env": ""}
    try:
        spec = json.loads(text)
        keywords = {k: x for k, x in spec["kwargs"].items() if k != "render_mode"}
        if limit := spec.get("max_episode_steps"):
            keywords["max_episode_steps"] = limit
        wrappers = [*map(_wrapper, spec.get("additional_wrappers", ()))]
        return {"env": _importable_id(spec), "env_kwargs": keywords, "wrappers": wrappers}
    except (AttributeError, ConfigError, LookupError, TypeError, ValueError) as error:
        message = (
            f"the environment of the dataset {dataset} cannot be built ({error}), so the run has "
            "no evaluation; for that, give --env"
        )
        warnings.warn(message, RlweaveWarning, stacklevel=2)
        return {"env": ""}


def _importable_id(spec: dict[str, Any]) -> str:
    """With the package that registers it, unless it is registered. Nothing is imported."""
    if spec["id"] in gym.registry:
        return spec["id"]
    package = str(spec["entry_point"]).partition(":")[0].partition(".")[0]
    if ":" in spec["id"] or package == "gymnasium" or find_spec(package) is None:
        raise ConfigError(f"no installed package is known to have {spec['id']!r}")
    return f"{package}:{spec['id']}"


def _wrapper(spec: dict[str, Any]) -> str:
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


def _as_flags(settings: dict[str, Any]) -> list[str]:
    words = [f"--env={settings['env']}"]
    if settings.get("env_kwargs"):
        words += ["--env-kwargs", json.dumps(settings["env_kwargs"])]
    if settings.get("wrappers"):
        words += ["--wrappers", *settings["wrappers"]]
    return words + ["--env-as-is"] * bool(settings["env"])  # as Gymnasium alone would build it
