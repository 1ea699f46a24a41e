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

gymnasium.register("rlweave/Catch-v0", "rlweave.envs.catch:Catch")
gymnasium.register("rlweave/HardMove-v0", "rlweave.envs.hard_move:HardMove", max_episode_steps=30)
gymnasium.register("rlweave/Moving-v0", "rlweave.envs.moving:Moving")
gymnasium.register("rlweave/Cliff-v0", "rlweave.envs.cliff:Cliff", max_episode_steps=100)
gymnasium.register(
    "rlweave/GoalPoint-v0", "rlweave.envs.goal_point:GoalPoint", max_episode_steps=50
)
gymnasium.register(
    "rlweave/DesignPoint-v0", "rlweave.envs.design_point:DesignPoint", max_episode_steps=20
)
gymnasium.register(
    "rlweave/DesignCheetah-v0", "rlweave.envs.design_cheetah:DesignCheetah", max_episode_steps=1000
)
