"""Ready pipelines. Each is a typed config and one function that returns a Task."""

from rlweave.recipes.bc import BCConfig
from rlweave.recipes.catalog import RECIPES
from rlweave.recipes.coadapt import CoadaptConfig
from rlweave.recipes.common import (
    collecting,
    replay_buffer,
    replay_fetcher,
    replay_updates,
    reporting,
    saving,
)
from rlweave.recipes.configs import load_config, preset_config, save_config
from rlweave.recipes.dqn import DQNConfig
from rlweave.recipes.hyar import HyARConfig
from rlweave.recipes.latent import LatentConfig
from rlweave.recipes.mappo import MAPPOConfig
from rlweave.recipes.offline import OfflineConfig
from rlweave.recipes.pg import PGConfig
from rlweave.recipes.ppo import PPOConfig, rollout_updates
from rlweave.recipes.ppo_rnd import PPORNDConfig
from rlweave.recipes.ranking import RankingConfig
from rlweave.recipes.recipe import Recipe
from rlweave.recipes.run_options import OffPolicyConfig, RecipeConfig, RunConfig, SomeUpdates
from rlweave.recipes.sac import SACConfig
from rlweave.recipes.sac_her import SACHERConfig
from rlweave.recipes.safe_sac import SafeSACConfig
from rlweave.recipes.td3 import TD3Config
from rlweave.recipes.td3_vae import TD3VAEConfig
from rlweave.recipes.trex import TREXConfig
from rlweave.recipes.trex_sac import TREXSACConfig

__all__ = [
    "RECIPES",
    "BCConfig",
    "CoadaptConfig",
    "DQNConfig",
    "HyARConfig",
    "LatentConfig",
    "MAPPOConfig",
    "OffPolicyConfig",
    "OfflineConfig",
    "PGConfig",
    "PPOConfig",
    "PPORNDConfig",
    "RankingConfig",
    "Recipe",
    "RecipeConfig",
    "RunConfig",
    "SACConfig",
    "SACHERConfig",
    "SafeSACConfig",
    "SomeUpdates",
    "TD3Config",
    "TD3VAEConfig",
    "TREXConfig",
    "TREXSACConfig",
    "collecting",
    "load_config",
    "preset_config",
    "replay_buffer",
    "replay_fetcher",
    "replay_updates",
    "reporting",
    "rollout_updates",
    "save_config",
    "saving",
]
