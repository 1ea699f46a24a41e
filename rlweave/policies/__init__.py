"""One file for each algorithm, and the networks, maths and update step that they share."""

from rlweave.policies.base import Choice, Policy
from rlweave.policies.bc import BCOptions, BCPolicy
from rlweave.policies.design_search import SwarmOptions
from rlweave.policies.dqn import DQNOptions, DQNPolicy
from rlweave.policies.export import export_onnx
from rlweave.policies.latent import LatentActionOptions, LatentActionPolicy, latent_space
from rlweave.policies.learner import Learner
from rlweave.policies.loading import load_policy
from rlweave.policies.losses import td_loss
from rlweave.policies.moments import Moments
from rlweave.policies.optimizer import Target
from rlweave.policies.options import NetworkOptions, PolicyOptions
from rlweave.policies.pg import PGOptions, PGPolicy
from rlweave.policies.ppo import PPOOptions, PPOPolicy
from rlweave.policies.returns import discounted_returns, gae, n_step_target
from rlweave.policies.reward_ensemble import RewardEnsemble, RewardOptions, load_reward
from rlweave.policies.rnd import RNDModel, RNDOptions
from rlweave.policies.sac import SACOptions, SACPolicy
from rlweave.policies.shield import ShieldedPolicy, ShieldOptions
from rlweave.policies.td3 import TD3Options, TD3Policy
from rlweave.policies.wrapper import PolicyWrapper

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
