"""PPO with a curiosity bonus from random network distillation (Burda et al., ICLR 2019)."""

from dataclasses import dataclass, field
from pathlib import Path

from rlweave import OnlineRLContext, Task, linear
from rlweave.framework.options import Count, Epochs, NonNegative
from rlweave.middleware import curiosity_rewarder, epochs, trainer
from rlweave.policies import PPOPolicy, RNDModel, RNDOptions
from rlweave.recipes.parts.common import collecting, reporting
from rlweave.recipes.ppo import PPOConfig, rollout_updates


@dataclass(frozen=True, kw_only=True)
class PPORNDConfig(PPOConfig, runs_on_ray=True):
    normalize_rewards: bool = True
    """Divide the task's rewards by the deviation of their return, as the bonus is by its own."""
    center_bonus: bool = True
    """Subtract the bonus's mean, so that it is no reason to prolong an episode or to end one."""
    bonus_weight: NonNegative = 1.0
    """Multiplies the bonus, whose discounted return has a deviation of 1. With 0 this is PPO."""
    bonus_env_steps: Count | None = None
    """Lower that weight to 0 in a straight line over this many steps."""
    rnd_epochs: Epochs = 1
    """The predictor's passes through each rollout."""
    rnd: RNDOptions = field(default_factory=RNDOptions)


def build(config: PPORNDConfig, run_dir: Path) -> Task[OnlineRLContext]:
    env = config.make_env()
    policy = PPOPolicy(env.observation_space, env.action_space, **config.policy_keywords())
    rnd = RNDModel(env.observation_space, **config.learner_keywords(), **config.rnd.to_dict())
    start, length = config.bonus_weight, config.bonus_env_steps
    weight = linear(start, 0, env_steps=length) if length else start
    bonus = curiosity_rewarder(rnd, policy.gamma, weight=weight, centered=config.center_bonus)
    return Task(OnlineRLContext()).use(
        collecting(config, policy, env, steps=config.collect_steps),
        *rollout_updates(config, policy, bonus),
        epochs(
            trainer(rnd, name="rnd", counts=False, schedules={}),
            times=config.rnd_epochs,
            batch_size=config.batch_size,
            seed=config.seed,
        ),
        *reporting(config, policy, run_dir),
    )
