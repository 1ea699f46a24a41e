"""Behaviour cloning: supervised learning of a dataset's actions."""

from dataclasses import dataclass, field
from pathlib import Path

from rlweave import OfflineRLContext, Task
from rlweave.policies import BCOptions, BCPolicy
from rlweave.recipes.parts.dataset import DatasetConfig, dataset_reporting, dataset_updates


@dataclass(frozen=True, kw_only=True)
class BCConfig(DatasetConfig):
    policy: BCOptions = field(default_factory=BCOptions)


def build(config: BCConfig, run_dir: Path) -> Task[OfflineRLContext]:
    data = config.load_data()
    policy = BCPolicy(*data.spaces, **config.policy_keywords())
    return Task(OfflineRLContext()).use(
        *dataset_updates(config, policy, data), *dataset_reporting(config, policy, data, run_dir)
    )
