"""One file for each algorithm, and the networks, maths and update step that they share."""

from rlweave.policies.algorithms.bc import BCOptions, BCPolicy
from rlweave.policies.algorithms.design_search import SwarmOptions
from rlweave.policies.algorithms.dqn import DQNOptions, DQNPolicy
from rlweave.policies.algorithms.latent import LatentActionOptions, LatentActionPolicy, latent_space
from rlweave.policies.algorithms.pg import PGOptions, PGPolicy
from rlweave.policies.algorithms.ppo import PPOOptions, PPOPolicy
from rlweave.policies.algorithms.reward_ensemble import RewardEnsemble, RewardOptions, load_reward
from rlweave.policies.algorithms.rnd import RNDModel, RNDOptions
from rlweave.policies.algorithms.sac import SACOptions, SACPolicy
from rlweave.policies.algorithms.shield import ShieldedPolicy, ShieldOptions
from rlweave.policies.algorithms.td3 import TD3Options, TD3Policy
from rlweave.policies.core.export import export_onnx
from rlweave.policies.core.learner import Learner
from rlweave.policies.core.loading import load_policy
from rlweave.policies.core.optimizer import Target
from rlweave.policies.core.options import NetworkOptions, PolicyOptions
from rlweave.policies.core.policy import Choice, Policy
from rlweave.policies.core.wrapper import PolicyWrapper
from rlweave.policies.nn.losses import td_loss
from rlweave.policies.nn.moments import Moments
from rlweave.policies.nn.returns import discounted_returns, gae, n_step_target

__all__ = [
    "BCOptions",
    "BCPolicy",
    "Choice",
    "DQNOptions",
    "DQNPolicy",
    "LatentActionOptions",
    "LatentActionPolicy",
    "Learner",
    "Moments",
    "NetworkOptions",
    "PGOptions",
    "PGPolicy",
    "PPOOptions",
    "PPOPolicy",
    "Policy",
    "PolicyOptions",
    "PolicyWrapper",
    "RNDModel",
    "RNDOptions",
    "RewardEnsemble",
    "RewardOptions",
    "SACOptions",
    "SACPolicy",
    "ShieldOptions",
    "ShieldedPolicy",
    "SwarmOptions",
    "TD3Options",
    "TD3Policy",
    "Target",
    "discounted_returns",
    "export_onnx",
    "gae",
    "latent_space",
    "load_policy",
    "load_reward",
    "n_step_target",
    "td_loss",
]
