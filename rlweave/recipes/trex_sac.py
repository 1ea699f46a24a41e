"""T-REX (Brown et al., ICML 2019): learn a reward from ranked episodes, then train SAC on it."""

from dataclasses import dataclass
from pathlib import Path

from rlweave import OnlineRLContext, Task, phase, phases
from rlweave.middleware import reward_relabeler
from rlweave.policies import SACPolicy
from rlweave.recipes.parts.common import collecting, replay_updates
from rlweave.recipes.parts.ranking import RankingConfig, blind_reporting, reward_learning
from rlweave.recipes.sac import SACConfig


@dataclass(frozen=True, kw_only=True)
class TREXSACConfig(SACConfig, RankingConfig):
    pass


def build(config: TREXSACConfig, run_dir: Path) -> Task[OnlineRLContext]:
    env = config.make_env()
    policy = SACPolicy(env.observation_space, env.action_space, **config.policy_keywords())
    reward, learn_reward = reward_learning(config, env, run_dir)
    learn_policy = phase(
        collecting(
            config, policy, env, steps=config.collect_steps, random_steps=config.random_steps
        ),
        reward_relabeler(reward),
        *config.clipping(),
        *config.decay("learning_rate", "critic_learning_rate"),
        *replay_updates(config, policy),
    )
    return Task(OnlineRLContext()).use(
        phases(learn_reward, learn_policy), *blind_reporting(config, policy, run_dir)
    )
