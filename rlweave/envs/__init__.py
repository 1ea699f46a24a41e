"""Gymnasium environments, stepped together and read as trees of NumPy arrays."""

import gymnasium

from rlweave.envs.make import make_env
from rlweave.envs.manager import EnvManager
from rlweave.envs.wrappers import SelectObservation

__all__ = ["EnvManager", "SelectObservation", "make_env"]

gymnasium.register("rlweave/Catch-v0", "rlweave.envs.catch:Catch")
