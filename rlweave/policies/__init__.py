"""One file for each algorithm, and the networks, maths and update step that they share."""

from rlweave.policies.base import Policy
from rlweave.policies.dqn import DQNOptions, DQNPolicy
from rlweave.policies.loading import load_policy
from rlweave.policies.options import NetworkOptions, PolicyOptions
from rlweave.policies.pg import PGOptions, PGPolicy
from rlweave.policies.ppo import PPOOptions, PPOPolicy
from rlweave.policies.sac import SACOptions, SACPolicy
from rlweave.policies.td3 import TD3Options, TD3Policy
from rlweave.policies.wrapper import PolicyWrapper

__all__ = [
    "DQNOptions",
    "DQNPolicy",
    "NetworkOptions",
    "PGOptions",
    "PGPolicy",
    "PPOOptions",
    "PPOPolicy",
    "Policy",
    "PolicyOptions",
    "PolicyWrapper",
    "SACOptions",
    "SACPolicy",
    "TD3Options",
    "TD3Policy",
    "load_policy",
]
