"""TD3+BC: TD3 on a dataset, held near its actions by a cloning term, for bounded Box actions."""

from dataclasses import dataclass, field
from pathlib import Path

from rlweave import OfflineRLContext, Task
from rlweave.framework.options import Count, Natural
from rlweave.policies import TD3BCOptions, TD3BCPolicy
from rlweave.recipes.parts.dataset import DatasetConfig, dataset_reporting, dataset_updates


@dataclass(frozen=True, kw_only=True)
class TD3BCConfig(DatasetConfig):
    max_train_iters: Natural | None = 100_000
    """Stop at this total of updates."""
    eval_train_iters: Count | None = 10_000
    """Updates between evaluations; None turns them off."""
    policy: TD3BCOptions = field(default_factory=TD3BCOptions)


def build(config: TD3BCConfig, run_dir: Path) -> Task[OfflineRLContext]:
    data = config.load_data()
    policy = TD3BCPolicy(*data.spaces, **config.policy_keywords())
    return Task(OfflineRLContext()).use(
        *dataset_updates(config, policy, data), *dataset_reporting(config, policy, data, run_dir)
    )
