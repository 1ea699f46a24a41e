"""CrossQ: SAC with batch renormalisation and no target networks, for bounded Box actions."""

from dataclasses import dataclass, field
from pathlib import Path

from rlweave import OnlineRLContext, Task
from rlweave.middleware import for_each_group
from rlweave.policies import CrossQOptions, CrossQPolicy, policy_for
from rlweave.recipes.config.run import OffPolicyConfig
from rlweave.recipes.parts.common import collecting, replay_updates, reporting


@dataclass(frozen=True, kw_only=True)
class CrossQConfig(OffPolicyConfig, runs_on_ray=True):
    _takes_memory = False
    policy: CrossQOptions = field(default_factory=CrossQOptions)


def build(config: CrossQConfig, run_dir: Path) -> Task[OnlineRLContext]:
    env = config.make_env()
    policy = policy_for(env, CrossQPolicy, **config.policy_keywords())
    return Task(OnlineRLContext()).use(
        collecting(
            config, policy, env, steps=config.collect_steps, random_steps=config.random_steps
        ),
        *config.clipping(),
        *config.decay("learning_rate", "critic_learning_rate"),
        *for_each_group(policy, lambda each: replay_updates(config, each)),
        *reporting(config, policy, run_dir),
    )
