"""Ready pipelines. Each is a typed config and one function that returns a Task."""

from rlweave.recipes.bc import BCConfig
from rlweave.recipes.catalog import RECIPES
from rlweave.recipes.coadapt import CoadaptConfig
from rlweave.recipes.config.files import load_config, preset_config, save_config
from rlweave.recipes.config.offline import OfflineConfig
from rlweave.recipes.config.recipe import Recipe
from rlweave.recipes.config.run import OffPolicyConfig, RecipeConfig, RunConfig, SomeUpdates
from rlweave.recipes.crossq import CrossQConfig
from rlweave.recipes.distill import DistillConfig
from rlweave.recipes.dqn import DQNConfig
from rlweave.recipes.hyar import HyARConfig
from rlweave.recipes.iql import IQLConfig
from rlweave.recipes.mappo import MAPPOConfig
from rlweave.recipes.parts.common import (
    collecting,
    replay_buffer,
    replay_fetcher,
    replay_updates,
    reporting,
    saving,
)
from rlweave.recipes.parts.dataset import (
    DatasetConfig,
    OfflineData,
    dataset_reporting,
    dataset_updates,
)
from rlweave.recipes.parts.latent import LatentConfig
from rlweave.recipes.parts.ranking import RankingConfig
from rlweave.recipes.pg import PGConfig
from rlweave.recipes.ppo import PPOConfig, rollout_updates
from rlweave.recipes.ppo_rnd import PPORNDConfig
from rlweave.recipes.pqn import PQNConfig
from rlweave.recipes.rainbow import RainbowConfig
from rlweave.recipes.sac import SACConfig
from rlweave.recipes.sac_her import SACHERConfig
from rlweave.recipes.safe_sac import SafeSACConfig
from rlweave.recipes.td3 import TD3Config
from rlweave.recipes.td3_bc import TD3BCConfig
from rlweave.recipes.td3_vae import TD3VAEConfig
from rlweave.recipes.tqc import TQCConfig
from rlweave.recipes.trex import TREXConfig
from rlweave.recipes.trex_sac import TREXSACConfig

__all__ = [
    "RECIPES",
    "BCConfig",
    "CoadaptConfig",
    "CrossQConfig",
    "DQNConfig",
    "DatasetConfig",
    "DistillConfig",
    "HyARConfig",
    "IQLConfig",
    "LatentConfig",
    "MAPPOConfig",
    "OffPolicyConfig",
    "OfflineConfig",
    "OfflineData",
    "PGConfig",
    "PPOConfig",
    "PPORNDConfig",
    "PQNConfig",
    "RainbowConfig",
    "RankingConfig",
    "Recipe",
    "RecipeConfig",
    "RunConfig",
    "SACConfig",
    "SACHERConfig",
    "SafeSACConfig",
    "SomeUpdates",
    "TD3BCConfig",
    "TD3Config",
    "TD3VAEConfig",
    "TQCConfig",
    "TREXConfig",
    "TREXSACConfig",
    "collecting",
    "dataset_reporting",
    "dataset_updates",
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
