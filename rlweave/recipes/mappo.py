"""MAPPO: PPO for several agents, whose critic also sees the world's state (Yu et al., 2022)."""

from dataclasses import dataclass
from pathlib import Path

from rlweave import OnlineRLContext, Task
from rlweave.middleware import for_each_group
from rlweave.policies import PPOPolicy, policy_for
from rlweave.recipes.parts.common import collecting, reporting
from rlweave.recipes.ppo import PPOConfig, rollout_updates


@dataclass(frozen=True, kw_only=True)
class MAPPOConfig(PPOConfig):
    world_state: bool = True
    """Show the critic the world's state, or else all agents' observations. The actor never is."""


def build(config: MAPPOConfig, run_dir: Path) -> Task[OnlineRLContext]:
    env = config.make_env()
    team = policy_for(env, PPOPolicy, **config.policy_keywords())
    return Task(OnlineRLContext()).use(
        collecting(config, team, env, steps=config.collect_steps),
        *for_each_group(team, lambda policy: rollout_updates(config, policy)),
        *reporting(config, team, run_dir),
    )
