"""The recipes by name. One that is listed here gets its commands and the resume tests."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

from rlweave.framework import ConfigError, Task
from rlweave.framework.errors import suggest
from rlweave.recipes import (
    bc,
    coadapt,
    dqn,
    hyar,
    pg,
    ppo,
    ppo_rnd,
    sac,
    sac_her,
    safe_sac,
    td3,
    td3_vae,
    trex,
    trex_sac,
)
from rlweave.recipes.run_options import RecipeConfig


@dataclass(frozen=True)
class Recipe:
    config: type[RecipeConfig]
    build: Callable[[Any, Path], Task[Any]]
    example_env: str  # a small environment that it can train on


RECIPES: Mapping[str, Recipe] = MappingProxyType(
    {
        "pg": Recipe(pg.PGConfig, pg.build, "CartPole-v1"),
        "ppo": Recipe(ppo.PPOConfig, ppo.build, "CartPole-v1"),
        "dqn": Recipe(dqn.DQNConfig, dqn.build, "CartPole-v1"),
        "td3": Recipe(td3.TD3Config, td3.build, "Pendulum-v1"),
        "sac": Recipe(sac.SACConfig, sac.build, "Pendulum-v1"),
        "ppo-rnd": Recipe(ppo_rnd.PPORNDConfig, ppo_rnd.build, "MountainCar-v0"),
        "sac-her": Recipe(sac_her.SACHERConfig, sac_her.build, "rlweave/GoalPoint-v0"),
        "td3-vae": Recipe(td3_vae.TD3VAEConfig, td3_vae.build, "Pendulum-v1"),
        "hyar": Recipe(hyar.HyARConfig, hyar.build, "rlweave/HardMove-v0"),
        "trex": Recipe(trex.TREXConfig, trex.build, "Pendulum-v1"),
        "trex-sac": Recipe(trex_sac.TREXSACConfig, trex_sac.build, "Pendulum-v1"),
        "bc": Recipe(bc.BCConfig, bc.build, "Pendulum-v1"),
        "coadapt": Recipe(coadapt.CoadaptConfig, coadapt.build, "rlweave/DesignPoint-v0"),
        "safe-sac": Recipe(safe_sac.SafeSACConfig, safe_sac.build, "rlweave/Cliff-v0"),
    }
)


def find_recipe(name: Any) -> Recipe:
    if not isinstance(name, str) or name not in RECIPES:
        raise ConfigError(f"unknown recipe {name!r}; {suggest(str(name), RECIPES)}")
    return RECIPES[name]


def recipe_name(config: RecipeConfig) -> str:
    for name, recipe in RECIPES.items():
        if recipe.config is type(config):
            return name
    raise ConfigError(
        f"{type(config).__name__} is no stock recipe's config; save its to_dict() in a file of "
        "your own"
    )
