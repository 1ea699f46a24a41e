"""SAC behind a shield, which learns from failed episodes and overrides dangerous actions."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from rlweave import OnlineRLContext, Task, every, repeat, when
from rlweave.data import DangerBuffer
from rlweave.data.danger import Label
from rlweave.framework.options import Count, Size, Updates
from rlweave.middleware import (
    action_guard,
    danger_evaluator,
    data_fetcher,
    data_pusher,
    failure_detector,
    failure_info_keys,
    override_counter,
    trainer,
)
from rlweave.policies import SACOptions, SACPolicy, ShieldedPolicy, ShieldOptions
from rlweave.recipes.config.run import OffPolicyConfig
from rlweave.recipes.parts.common import collecting, replay_updates, reporting


@dataclass(frozen=True, kw_only=True)
class SafeSACConfig(OffPolicyConfig):
    _takes_memory = False
    _fixed: ClassVar[tuple[str, ...]] = ("failure", "horizon", "first_label", "holdout_period")
    failure: str = "failure"
    """The info key that is true as an episode fails, or a predicate as module:function."""
    horizon: Count = 10
    """How many of a failed episode's last steps are dangerous."""
    first_label: Label = 0.7
    """The danger of the first of them. It rises to 1 at the failure."""
    holdout_period: Count = 5
    """One episode in this many is kept from the shield, to measure its critic's AUC."""
    shield_updates: Updates = 8
    """The shield's updates in each round. With 0 this is plain SAC, with failures counted."""
    shield_batch_size: Size = 512
    """Steps in each of them: half safe, and half dangerous."""
    policy: SACOptions = field(default_factory=SACOptions)
    shield: ShieldOptions = field(default_factory=ShieldOptions)


def build(config: SafeSACConfig, run_dir: Path) -> Task[OnlineRLContext]:
    env = config.make_env()
    sac = SACPolicy(env.observation_space, env.action_space, **config.policy_keywords())
    shield = ShieldedPolicy(sac, **config.learner_keywords(), **config.shield.to_dict())
    labelled = DangerBuffer(
        config.buffer_size,
        horizon=config.horizon,
        first_label=config.first_label,
        holdout_period=config.holdout_period,
        keep_next_obs=config.shield.look_ahead,
        seed=config.seed,
    )
    random_steps = config.random_steps if config.starts_at_random else 0
    return Task(OnlineRLContext()).use(
        collecting(
            config,
            shield,
            env,
            steps=config.collect_steps,
            random_steps=random_steps,
            before_step=when(lambda ctx: ctx.env_step < random_steps, action_guard(shield)),
            info_keys=failure_info_keys(config.failure),
        ),
        failure_detector(config.failure),
        override_counter(),
        *config.clipping(),
        *config.decay("learning_rate", "critic_learning_rate"),
        *replay_updates(config, sac),
        data_pusher(labelled),
        repeat(
            data_fetcher(labelled, config.shield_batch_size, min_size=1),
            trainer(shield, name="shield", counts=False, schedules={}),
            times=config.shield_updates,
        ),
        every(danger_evaluator(shield, labelled), env_steps=config.log_env_steps),
        *reporting(config, shield, run_dir),
    )
