"""What every algorithm builds on: learners, policies, optimisers, loading and export."""

from rlweave.policies.core.actor_critic import ActorCritic, ActorCriticOptions
from rlweave.policies.core.dial import Dial
from rlweave.policies.core.export import export_onnx
from rlweave.policies.core.learner import Learner
from rlweave.policies.core.marks import ignores_padding, takes_arrays
from rlweave.policies.core.optimizer import Optimizer
from rlweave.policies.core.options import NetworkOptions, OptimizerOptions, PolicyOptions
from rlweave.policies.core.policy import Choice, Policy
from rlweave.policies.core.soft import SoftOptions, SoftTwinQ
from rlweave.policies.core.target import Target
from rlweave.policies.core.twin import TwinOptions, TwinQ
from rlweave.policies.core.wrapper import PolicyWrapper

__all__ = [
    "ActorCritic",
    "ActorCriticOptions",
    "Choice",
    "Dial",
    "Learner",
    "NetworkOptions",
    "Optimizer",
    "OptimizerOptions",
    "Policy",
    "PolicyOptions",
    "PolicyWrapper",
    "SoftOptions",
    "SoftTwinQ",
    "Target",
    "TwinOptions",
    "TwinQ",
    "export_onnx",
    "ignores_padding",
    "takes_arrays",
]
