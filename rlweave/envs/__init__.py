"""Gymnasium environments, stepped together and read as trees of NumPy arrays."""

import gymnasium

from rlweave.envs.design import Designable, WithDesign
from rlweave.envs.make import env_factory, make_env
from rlweave.envs.manager import EnvManager, Step
from rlweave.envs.wrappers import SelectObservation

__all__ = [
    "Designable",
    "EnvManager",
    "SelectObservation",
    "Step",
    "WithDesign",
    "env_factory",
    "make_env",
]

for _name, _module, _steps in (
    ("Catch", "catch", None),
    ("HardMove", "hard_move", 30),
    ("Moving", "moving", None),
    ("Cliff", "cliff", 100),
    ("GoalPoint", "goal_point", 50),
    ("DesignPoint", "design_point", 20),
    ("DesignCheetah", "design_cheetah", 1000),
):
    gymnasium.register(
        f"rlweave/{_name}-v0", f"rlweave.envs.tasks.{_module}:{_name}", max_episode_steps=_steps
    )
