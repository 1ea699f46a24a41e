"""The bundled environments."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

import gymnasium

_TASKS = (
    ("Catch", "catch", None),
    ("HardMove", "hard_move", 30),
    ("Moving", "moving", None),
    ("Cliff", "cliff", 100),
    ("GoalPoint", "goal_point", 50),
    ("DesignPoint", "design_point", 20),
    ("DesignCheetah", "design_cheetah", 1000),
)


def register_tasks() -> None:
    for name, module, steps in _TASKS:
        entry_point = f"{__name__}.{module}:{name}"
        gymnasium.register(f"rlweave/{name}-v0", entry_point, max_episode_steps=steps)
        # Stored datasets name it rlweave.envs.MODULE:NAME, and Minari imports that by itself.
        sys.modules[f"rlweave.envs.{module}"] = _alias(module, name)


def _alias(module: str, name: str) -> ModuleType:
    def find(wanted: str) -> Any:
        if wanted != name:
            raise AttributeError(wanted)
        return getattr(import_module(f"{__name__}.{module}"), name)

    alias = ModuleType(f"rlweave.envs.{module}")
    vars(alias)["__getattr__"] = find
    return alias
