"""Gymnasium environments, stepped together and read as trees of NumPy arrays."""

from rlweave.envs.agents.groups import Group
from rlweave.envs.design import Designable, WithDesign, design_wrapper
from rlweave.envs.make import env_factory, make_env
from rlweave.envs.manager import EnvManager, Step
from rlweave.envs.spaces import Codec, space_from_data, space_to_data
from rlweave.envs.tasks import register_tasks
from rlweave.envs.wrappers import PrivilegedObservation, SelectObservation

__all__ = [
    "Codec",
    "Designable",
    "EnvManager",
    "Group",
    "PrivilegedObservation",
    "SelectObservation",
    "Step",
    "WithDesign",
    "design_wrapper",
    "env_factory",
    "make_env",
    "space_from_data",
    "space_to_data",
]

register_tasks()
