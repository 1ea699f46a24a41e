"""SAC with hindsight experience replay (Andrychowicz et al., NeurIPS 2017), for sparse goals."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from rlweave import OnlineRLContext, Task, repeat
from rlweave.envs import env_factory
from rlweave.framework import ConfigError
from rlweave.framework.options import Fraction
from rlweave.middleware import data_pusher, goal_relabeler, trainer
from rlweave.middleware.methods.hindsight import GoalStrategy
from rlweave.policies import SACPolicy
from rlweave.recipes.parts.common import collecting, replay_buffer, replay_fetcher, reporting
from rlweave.recipes.sac import SACConfig


@dataclass(frozen=True, kw_only=True)
class SACHERConfig(SACConfig, runs_on_ray=True):
    _takes_memory = False
    _fixed: ClassVar[tuple[str, ...]] = ("info_keys",)
    _refused: ClassVar[tuple[str, ...]] = ("reward_clip", "n_step")
    goal_share: Fraction = 0.8
    """The share of each batch that gets a goal in hindsight. With 0 this is plain SAC."""
    goal_strategy: GoalStrategy = "future"
    """That goal is what any later step of the episode achieved, or what its last did."""
    info_keys: tuple[str, ...] = ()
    """Entries of info to log, and to keep for compute_reward and compute_terminated."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reward_clip:
            raise ConfigError(
                "reward_clip would miss the relabelled rewards; clip in compute_reward instead"
            )


def build(config: SACHERConfig, run_dir: Path) -> Task[OnlineRLContext]:
    env, buffer = config.make_env(), replay_buffer(config)
    relabel = goal_relabeler(
        buffer,
        env_factory(config.env, config.env_kwargs, config.wrappers, as_is=config.env_as_is)(),
        share=config.goal_share,
        strategy=config.goal_strategy,
        seed=config.seed,
    )
    policy = SACPolicy(env.observation_space, env.action_space, **config.policy_keywords())
    return Task(OnlineRLContext()).use(
        collecting(
            config,
            policy,
            env,
            steps=config.collect_steps,
            random_steps=config.random_steps,
            info_keys=config.info_keys,
        ),
        *config.decay("learning_rate", "critic_learning_rate"),
        data_pusher(buffer),
        repeat(replay_fetcher(config, buffer), relabel, trainer(policy), times=config.updates),
        *reporting(config, policy, run_dir),
    )
