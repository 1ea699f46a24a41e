"""PPO: a rollout, GAE, then several epochs of clipped updates."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from rlweave import OnlineRLContext, Task
from rlweave.framework import Middleware
from rlweave.framework.options import Count, Epochs, Fraction
from rlweave.middleware import epochs, for_each_group, gae_estimator, reward_normalizer, trainer
from rlweave.policies import PPOOptions, PPOPolicy, policy_for
from rlweave.recipes.config.run import RunConfig
from rlweave.recipes.parts.common import collecting, reporting


@dataclass(frozen=True, kw_only=True)
class PPOConfig(RunConfig, runs_on_ray=True):
    _fixed: ClassVar[tuple[str, ...]] = ("normalize_rewards",)
    num_envs: Count = 8
    """Environments to collect from."""
    collect_steps: Count = 128
    """Steps in each environment for one rollout."""
    batch_size: Count = 128
    """Transitions in each update."""
    epochs: Epochs = 10
    """Passes through each rollout."""
    gae_lambda: Fraction = 0.95
    """From one-step targets (0) to Monte Carlo returns (1)."""
    normalize_rewards: bool = False
    """Also divide the rewards themselves by the deviation of their return, and clip them at 10."""
    decay_clip_range: bool = True
    """Let the clip range fall as the learning rate does."""
    sequence_length: Count = 16
    """With a memory, the steps that a gradient flows back through."""
    policy: PPOOptions = field(default_factory=PPOOptions)


def rollout_updates(config: PPOConfig, policy: Any, *shaping: Middleware) -> list[Middleware]:
    """Estimate the advantages of what was collected, then run the epochs of updates.

    `shaping` may change the rewards once they are clipped and normalised, as a bonus does.
    """
    falling = {
        "learning_rate": not config.policy.adaptive_kl,
        "clip_range": config.decay_clip_range,
    }
    return [
        *config.clipping(),
        *([reward_normalizer(policy.gamma)] if config.normalize_rewards else []),
        *shaping,
        gae_estimator(policy, gae_lambda=config.gae_lambda),
        *config.decay(*(name for name, falls in falling.items() if falls)),
        epochs(
            trainer(policy),
            times=config.epochs,
            batch_size=config.batch_size,
            sequence_length=config.sequence_length if policy.state_size else None,
            seed=config.seed,
        ),
    ]


def build(config: PPOConfig, run_dir: Path) -> Task[OnlineRLContext]:
    env = config.make_env()
    policy = policy_for(env, PPOPolicy, **config.policy_keywords())
    return Task(OnlineRLContext()).use(
        collecting(config, policy, env, steps=config.collect_steps),
        *for_each_group(policy, lambda each: rollout_updates(config, each)),
        *reporting(config, policy, run_dir),
    )
