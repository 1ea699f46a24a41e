"""One file for each algorithm, written from public names alone."""

from rlweave.policies.algorithms.bc import BCOptions, BCPolicy
from rlweave.policies.algorithms.crossq import CrossQOptions, CrossQPolicy
from rlweave.policies.algorithms.design_search import SwarmOptions
from rlweave.policies.algorithms.dqn import DQNOptions, DQNPolicy
from rlweave.policies.algorithms.iql import IQLOptions, IQLPolicy
from rlweave.policies.algorithms.latent import LatentActionOptions, LatentActionPolicy, latent_space
from rlweave.policies.algorithms.pg import PGOptions, PGPolicy
from rlweave.policies.algorithms.ppo import PPOOptions, PPOPolicy
from rlweave.policies.algorithms.pqn import PQNOptions, PQNPolicy
from rlweave.policies.algorithms.rainbow import RainbowOptions, RainbowPolicy
from rlweave.policies.algorithms.reward_ensemble import RewardEnsemble, RewardOptions, load_reward
from rlweave.policies.algorithms.rnd import RNDModel, RNDOptions
from rlweave.policies.algorithms.sac import SACOptions, SACPolicy
from rlweave.policies.algorithms.shield import ShieldedPolicy, ShieldOptions
from rlweave.policies.algorithms.td3 import TD3Options, TD3Policy
from rlweave.policies.algorithms.td3_bc import TD3BCOptions, TD3BCPolicy
from rlweave.policies.algorithms.tqc import TQCOptions, TQCPolicy

__all__ = [
    "BCOptions",
    "BCPolicy",
    "CrossQOptions",
    "CrossQPolicy",
    "DQNOptions",
    "DQNPolicy",
    "IQLOptions",
    "IQLPolicy",
    "LatentActionOptions",
    "LatentActionPolicy",
    "PGOptions",
    "PGPolicy",
    "PPOOptions",
    "PPOPolicy",
    "PQNOptions",
    "PQNPolicy",
    "RNDModel",
    "RNDOptions",
    "RainbowOptions",
    "RainbowPolicy",
    "RewardEnsemble",
    "RewardOptions",
    "SACOptions",
    "SACPolicy",
    "ShieldOptions",
    "ShieldedPolicy",
    "SwarmOptions",
    "TD3BCOptions",
    "TD3BCPolicy",
    "TD3Options",
    "TD3Policy",
    "TQCOptions",
    "TQCPolicy",
    "latent_space",
    "load_reward",
]
