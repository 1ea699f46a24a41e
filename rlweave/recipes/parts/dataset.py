"""The parts that the recipes which sample a dataset share. Each follows a config."""

import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from gymnasium import Space

from rlweave.data import DatasetBuffer, load_dataset
from rlweave.envs import Codec
from rlweave.framework import Middleware, RlweaveWarning, every, repeat
from rlweave.framework.batch import as_arrays
from rlweave.framework.options import Count, Fraction, Natural
from rlweave.middleware import data_fetcher, trainer
from rlweave.middleware.offline import score_normalizer, validator
from rlweave.recipes.config.offline import OfflineConfig
from rlweave.recipes.config.run import SequenceOptions, SomeUpdates
from rlweave.recipes.parts.common import reporting

_USUAL_HELD_OUT = 0.05


class OfflineData(NamedTuple):
    spaces: tuple[Space, Space]
    training: DatasetBuffer
    held_out: DatasetBuffer | None


@dataclass(frozen=True, kw_only=True)
class DatasetConfig(SequenceOptions, OfflineConfig):
    """An offline run whose updates are on random transitions of the dataset."""

    _fixed: ClassVar[tuple[str, ...]] = ("best_share",)
    best_share: Fraction = 1.0
    """Learn from only this share of the episodes, those of the highest ranks."""
    held_out: Fraction | None = None
    """The share of the episodes kept for a held-out loss; by default 0.05 if there is no env."""
    batch_size: Count = 256
    """Transitions in each update."""
    burn_in: Natural = 32
    """Steps before those, which only warm the memory up. A dataset has no stored states."""
    updates: SomeUpdates = 10
    """Updates in each iteration."""

    def load_data(self) -> OfflineData:
        """The dataset, divided as the settings say, and the spaces for a policy."""
        source, env = self._given_dataset(), self.make_env() if self.env else None
        with env or nullcontext():
            usual = (env.observation_space, env.action_space) if env else None
            data = load_dataset(source, spaces=usual, seed=self.seed).best(self.best_share)
            if env:
                data.require_fit(env)
        spaces = usual or (data.observation_space, data.action_space)
        _warn_of_large_actions(data)
        share = self.held_out
        if share is None and not self.env and len(data.lengths) > 1:
            share = _USUAL_HELD_OUT
        return OfflineData(spaces, *data.split(share)) if share else OfflineData(spaces, data, None)


def _warn_of_large_actions(data: DatasetBuffer) -> None:
    """A policy takes its actions' units from their bounds, so without any it has none."""
    codec = Codec(data.action_space, is_action=True)
    actions = codec.from_tree(as_arrays(data[:: len(data) // 1000 + 1])["action"])
    for leaf, taken in zip(codec.leaves, actions, strict=True):
        if leaf.is_box and not np.isfinite(leaf.bounds()).all() and abs(taken).max() > 100:
            message = (
                f"{leaf.name} is unbounded and reaches {abs(taken).max():.3g}, which a network is "
                "slow to learn; give the dataset's action space its real bounds"
            )
            warnings.warn(message, RlweaveWarning, stacklevel=2)


def dataset_updates(config: DatasetConfig, policy: Any, data: OfflineData) -> list[Middleware]:
    """A round of updates, and any held-out loss. It fits the policy's normaliser to the data."""
    for obs in data.training.observations():
        policy.fit_normalizer(obs)
    policy.masked.fill_(data.training.has_masks)
    fetcher = data_fetcher(data.training, **(sampling := config.sampling(policy)))
    updates = repeat(fetcher, trainer(policy), times=config.updates)
    rates = [name for name in config.policy.to_dict() if name.endswith("learning_rate")]
    steps = [*config.decay(*rates), updates]
    if data.held_out is None:
        return steps
    del sampling["batch_size"]
    return [*steps, every(validator(policy, data.held_out, **sampling), **config.period("log"))]


def dataset_reporting(
    config: DatasetConfig, policy: Any, data: OfflineData, run_dir: Path
) -> list[Middleware]:
    """`reporting`, with the normalised score if the dataset has reference scores."""
    steps = reporting(config, policy, run_dir)
    if config.period("eval") and (scores := data.training.reference_scores):
        steps.insert(1, score_normalizer(*scores))  # after the evaluator
    return steps
