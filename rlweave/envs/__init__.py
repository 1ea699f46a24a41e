"""Gymnasium environments, stepped together and read as trees of NumPy arrays."""

from rlweave.envs.design import Designable, WithDesign
from rlweave.envs.make import env_factory, make_env
from rlweave.envs.manager import EnvManager, Step
from rlweave.envs.tasks import register_tasks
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

register_tasks()
