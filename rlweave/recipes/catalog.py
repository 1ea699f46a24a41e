"""The recipes by name: ours, those of installed packages, and `module:name`."""

import dataclasses
import functools
import sys
import tomllib
from collections.abc import Callable, Mapping
from importlib import metadata, resources
from types import MappingProxyType
from typing import Any

from rlweave.framework import ConfigError
from rlweave.framework.errors import suggest
from rlweave.framework.user_code import is_target
from rlweave.recipes import (
    bc,
    coadapt,
    crossq,
    distill,
    dqn,
    hyar,
    iql,
    mappo,
    pg,
    ppo,
    ppo_rnd,
    pqn,
    rainbow,
    sac,
    sac_her,
    safe_sac,
    td3,
    td3_bc,
    td3_vae,
    tqc,
    trex,
    trex_sac,
)
from rlweave.recipes.config.importing import import_recipe, recipes_in
from rlweave.recipes.config.recipe import Recipe
from rlweave.recipes.config.run import RecipeConfig

ENTRY_POINTS = "rlweave.recipes"


def _with_presets(recipes: Mapping[str, Recipe]) -> Mapping[str, Recipe]:
    def read(name: str) -> dict[str, Any]:
        file = resources.files("rlweave.recipes.config") / "presets" / f"{name}.toml"
        return tomllib.loads(file.read_text(encoding="utf-8"))

    return MappingProxyType(
        {name: dataclasses.replace(each, presets=read(name)) for name, each in recipes.items()}
    )


# One that is listed here gets the resume tests.
RECIPES = _with_presets(
    {
        "pg": Recipe(pg.PGConfig, pg.build, "CartPole-v1"),
        "ppo": Recipe(ppo.PPOConfig, ppo.build, "CartPole-v1"),
        "dqn": Recipe(dqn.DQNConfig, dqn.build, "CartPole-v1"),
        "td3": Recipe(td3.TD3Config, td3.build, "Pendulum-v1"),
        "sac": Recipe(sac.SACConfig, sac.build, "Pendulum-v1"),
        "rainbow": Recipe(rainbow.RainbowConfig, rainbow.build, "CartPole-v1"),
        "pqn": Recipe(pqn.PQNConfig, pqn.build, "CartPole-v1"),
        "tqc": Recipe(tqc.TQCConfig, tqc.build, "Pendulum-v1"),
        "crossq": Recipe(crossq.CrossQConfig, crossq.build, "Pendulum-v1"),
        "mappo": Recipe(mappo.MAPPOConfig, mappo.build, "pettingzoo/mpe2.simple_spread_v4"),
        "ppo-rnd": Recipe(ppo_rnd.PPORNDConfig, ppo_rnd.build, "MountainCar-v0"),
        "sac-her": Recipe(sac_her.SACHERConfig, sac_her.build, "rlweave/GoalPoint-v0"),
        "td3-vae": Recipe(td3_vae.TD3VAEConfig, td3_vae.build, "Pendulum-v1"),
        "hyar": Recipe(hyar.HyARConfig, hyar.build, "rlweave/HardMove-v0"),
        "trex": Recipe(trex.TREXConfig, trex.build, "Pendulum-v1"),
        "trex-sac": Recipe(trex_sac.TREXSACConfig, trex_sac.build, "Pendulum-v1"),
        "bc": Recipe(bc.BCConfig, bc.build, "Pendulum-v1"),
        "iql": Recipe(iql.IQLConfig, iql.build, "Pendulum-v1"),
        "td3-bc": Recipe(td3_bc.TD3BCConfig, td3_bc.build, "Pendulum-v1"),
        "distill": Recipe(distill.DistillConfig, distill.build, "CartPole-v1"),
        "coadapt": Recipe(coadapt.CoadaptConfig, coadapt.build, "rlweave/DesignPoint-v0"),
        "safe-sac": Recipe(safe_sac.SafeSACConfig, safe_sac.build, "rlweave/Cliff-v0"),
    }
)


def recipe_names() -> list[str]:
    """Those that need no module: ours, then those that installed packages add."""
    return list(dict.fromkeys([*RECIPES, *sorted(metadata.entry_points(group=ENTRY_POINTS).names)]))


def recipe_target(name: Any) -> str | None:
    """The `module:name` that finding this recipe imports; `None` if it imports nothing."""
    if isinstance(name, str):
        if name in RECIPES:
            return None
        if is_target(name):
            return name
        for entry in metadata.entry_points(group=ENTRY_POINTS, name=name):
            return f"{entry.module}:{entry.attr}"
    raise ConfigError(
        f"unknown recipe {name!r}; {suggest(str(name), recipe_names())} "
        "(one of your own is module:name, as mine:recipe is for mine.py)"
    )


def name_of_recipe(recipe: Recipe) -> str:
    module = sys.modules[recipe.build.__module__]
    own = {f"{module.__name__}:{name}": each for name, each in recipes_in(module).items()}
    for name in (name for name, each in {**RECIPES, **own}.items() if each is recipe):
        return name
    raise ConfigError("assign the Recipe to a name at the top of the module that has its build")


def find_recipe(name: Any) -> Recipe:
    """It imports what the name asks for. For a name from a run, call `require_own_recipe` first."""
    if (target := recipe_target(name)) is None:
        return RECIPES[name]
    recipe = import_recipe(target)
    if _name_of(recipe.config) == name:
        return recipe
    return dataclasses.replace(recipe, config=_named(recipe.config, name))


def about_recipe(name: str) -> str:
    """The docstring of its module."""
    target = recipe_target(name)
    module = target.partition(":")[0] if target else find_recipe(name).build.__module__
    return sys.modules[module].__doc__ or name


def recipe_name(config: RecipeConfig) -> str:
    if (name := _name_of(type(config))) is None:
        raise ConfigError(
            f"{type(config).__name__} is no stock recipe's config, and not that of just one Recipe "
            'in its module; get it from preset_config("module:name", env)'
        )
    return name


def _name_of(kind: type) -> str | None:
    if "_recipe" in vars(kind):
        return vars(kind)["_recipe"]
    names = [name for name, recipe in RECIPES.items() if recipe.config is kind]
    if not names and (module := sys.modules.get(kind.__module__)):
        own = recipes_in(module)
        names = [f"{kind.__module__}:{name}" for name in own if own[name].config is kind]
    return names[0] if len(names) == 1 else None


def declared_class(kind: type) -> type:
    """A config's class as its module defines it."""
    return kind.__bases__[0] if "_recipe" in vars(kind) else kind


def _subclass_for(kind: Any, name: str) -> Any:
    """Recipes may share a config class, and a config must still tell which one it is for."""
    members = {"_recipe": name, "__module__": kind.__module__, "__doc__": kind.__doc__}
    return type(kind.__name__, (kind,), members, runs_on_ray=kind._runs_on_ray)


_named: Callable[[type, str], Any] = functools.cache(_subclass_for)  # or no two would be equal
