"""IQL: values from a dataset's own actions, and cloning that favours the better of them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import numpy as np

from rlweave import OfflineRLContext, Task
from rlweave.data import DatasetBuffer
from rlweave.framework.options import Count, Natural
from rlweave.policies import IQLOptions, IQLPolicy
from rlweave.recipes.parts.dataset import DatasetConfig, dataset_reporting, dataset_updates


@dataclass(frozen=True, kw_only=True)
class IQLConfig(DatasetConfig):
    _fixed: ClassVar[tuple[str, ...]] = ("normalize_rewards",)
    max_train_iters: Natural | None = 100_000
    """Stop at this total of updates."""
    eval_train_iters: Count | None = 10_000
    """Updates between evaluations; None turns them off."""
    normalize_rewards: bool = False
    """Scale rewards as the paper does, by the range of the returns, and not by the policy."""
    policy: IQLOptions = field(default_factory=IQLOptions)


def reward_scale(data: DatasetBuffer) -> float:
    """The paper's 1000 over the range of the returns, for episodes of any length."""
    data.require_whole_episodes("normalize_rewards")
    # Returns that are all alike say nothing of the scale by their range.
    span = max(np.ptp(data.returns), 0.1 * np.abs(data.returns).max())
    return float(data.lengths.max() / span) if span else 1.0


def build(config: IQLConfig, run_dir: Path) -> Task[OfflineRLContext]:
    data, keywords = config.load_data(), config.policy_keywords()
    if config.normalize_rewards:
        keywords["reward_scale"] *= reward_scale(data.training)
        keywords["normalize_values"] = False
    policy = IQLPolicy(*data.spaces, **keywords)
    return Task(OfflineRLContext()).use(
        *dataset_updates(config, policy, data), *dataset_reporting(config, policy, data, run_dir)
    )
