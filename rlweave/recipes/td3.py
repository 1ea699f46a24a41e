"""TD3: a deterministic actor with twin critics, for bounded Box actions."""

from dataclasses import dataclass, field
from pathlib import Path

from rlweave import OnlineRLContext, Task
from rlweave.middleware import collector
from rlweave.policies import TD3Options, TD3Policy
from rlweave.recipes.common import OffPolicyConfig, replay_updates, reporting


@dataclass(frozen=True, kw_only=True)
class TD3Config(OffPolicyConfig):
    policy: TD3Options = field(default_factory=TD3Options)


def build(config: TD3Config, run_dir: Path) -> Task[OnlineRLContext]:
    env = config.make_env()
    policy = TD3Policy(env.observation_space, env.action_space, **config.policy_keywords())
    return Task(OnlineRLContext()).use(
        collector(policy, env, steps=config.collect_steps, random_steps=config.random_steps),
        *config.clipping(),
        *config.decay("learning_rate", "critic_learning_rate"),
        *replay_updates(config, policy),
        *reporting(config, policy, run_dir),
    )
