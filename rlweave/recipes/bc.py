"""Behaviour cloning: supervised learning of a dataset's actions."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from rlweave import OfflineRLContext, Task, repeat
from rlweave.data import ReplayBuffer
from rlweave.framework.options import Count, Fraction
from rlweave.middleware import data_fetcher, trainer
from rlweave.policies import BCOptions, BCPolicy
from rlweave.recipes.common import reporting
from rlweave.recipes.offline import OfflineConfig
from rlweave.recipes.run_options import SomeUpdates


@dataclass(frozen=True, kw_only=True)
class BCConfig(OfflineConfig):
    _fixed: ClassVar[tuple[str, ...]] = ("best_share",)
    best_share: Fraction = 1.0
    """Learn from only this share of the episodes, those of the highest ranks."""
    batch_size: Count = 256
    """Transitions in each update."""
    updates: SomeUpdates = 10
    """Updates in each iteration."""
    policy: BCOptions = field(default_factory=BCOptions)


def build(config: BCConfig, run_dir: Path) -> Task[OfflineRLContext]:
    shown = config.demonstrations().best(config.best_share)
    with config.make_env() as env:
        shown.require_fit(env)
    policy = BCPolicy(env.observation_space, env.action_space, **config.policy_keywords())
    buffer = ReplayBuffer(shown.lengths.sum(), seed=config.seed)
    for episode in shown.episodes:
        buffer.push({"obs": episode["obs"], "action": episode["action"]})
        policy.fit_normalizer(episode["obs"])
    fetcher = data_fetcher(buffer, config.batch_size, min_size=1)
    return Task(OfflineRLContext()).use(
        repeat(fetcher, trainer(policy), times=config.updates), *reporting(config, policy, run_dir)
    )
