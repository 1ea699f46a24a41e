"""One file for each algorithm, written from public names alone."""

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

__all__ = [
    "BCOptions",
    "BCPolicy",
    "DQNOptions",
    "DQNPolicy",
    "LatentActionOptions",
    "LatentActionPolicy",
    "PGOptions",
    "PGPolicy",
    "PPOOptions",
    "PPOPolicy",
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
    "latent_space",
    "load_reward",
]
