"""Ready pipelines. Each is a typed config and one function that returns a Task."""

from rlweave.recipes.catalog import RECIPES, Recipe
from rlweave.recipes.common import (
    OffPolicyConfig,
    RunConfig,
    collecting,
    replay_buffer,
    replay_fetcher,
    replay_updates,
    reporting,
    saving,
)
from rlweave.recipes.configs import load_config, preset_config, save_config

__all__ = [
    "RECIPES",
    "OffPolicyConfig",
    "Recipe",
    "RunConfig",
    "collecting",
    "load_config",
    "preset_config",
    "replay_buffer",
    "replay_fetcher",
    "replay_updates",
    "reporting",
    "save_config",
    "saving",
]
