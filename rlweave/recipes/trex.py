"""T-REX (Brown et al., ICML 2019): learn a reward from ranked episodes, then train PPO on it."""

from dataclasses import dataclass
from pathlib import Path

from rlweave import OnlineRLContext, Task, phase, phases
from rlweave.middleware import reward_relabeler
from rlweave.policies import PPOPolicy
from rlweave.recipes.parts.common import collecting
from rlweave.recipes.parts.ranking import RankingConfig, blind_reporting, reward_learning
from rlweave.recipes.ppo import PPOConfig, rollout_updates


@dataclass(frozen=True, kw_only=True)
class TREXConfig(PPOConfig, RankingConfig):
    pass


def build(config: TREXConfig, run_dir: Path) -> Task[OnlineRLContext]:
    env = config.make_env()
    policy = PPOPolicy(env.observation_space, env.action_space, **config.policy_keywords())
    reward, learn_reward = reward_learning(config, env, run_dir)
    learn_policy = phase(
        collecting(config, policy, env, steps=config.collect_steps),
        reward_relabeler(reward),
        *rollout_updates(config, policy),
    )
    return Task(OnlineRLContext()).use(
        phases(learn_reward, learn_policy), *blind_reporting(config, policy, run_dir)
    )
