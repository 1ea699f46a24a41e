"""TD3: a deterministic actor with twin critics, for bounded Box actions."""

from dataclasses import dataclass, field
from pathlib import Path

from rlweave import OnlineRLContext, Task
from rlweave.middleware import for_each_group
from rlweave.policies import TD3Options, TD3Policy, policy_for
from rlweave.recipes.config.run import OffPolicyConfig
from rlweave.recipes.parts.common import collecting, replay_updates, reporting


@dataclass(frozen=True, kw_only=True)
class TD3Config(OffPolicyConfig, runs_on_ray=True):
    policy: TD3Options = field(default_factory=TD3Options)


def build(config: TD3Config, run_dir: Path) -> Task[OnlineRLContext]:
    env = config.make_env()
    policy = policy_for(env, TD3Policy, **config.policy_keywords())
    return Task(OnlineRLContext()).use(
        collecting(
            config, policy, env, steps=config.collect_steps, random_steps=config.random_steps
        ),
        *config.clipping(),
        *config.decay("learning_rate", "critic_learning_rate"),
        *for_each_group(policy, lambda each: replay_updates(config, each)),
        *reporting(config, policy, run_dir),
    )
