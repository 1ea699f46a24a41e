"""Judging and saving a reward that is learned from a ranking, and training on any reward."""

import os
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch

from rlweave.data.demonstrations import Demonstrations
from rlweave.data.pairs import SnippetPairs
from rlweave.framework import (
    ConfigError,
    Context,
    Middleware,
    NonFiniteError,
    WiringError,
    middleware,
)
from rlweave.framework.batch import as_batch, as_dict
from rlweave.framework.options import check
from rlweave.framework.tree import map_leaves
from rlweave.middleware.reward import require_fields, require_unestimated

RewardFunction = Callable[[Any, Any, Any], Any]
Relabeled = Literal["collected", "train_data"]


def reward_relabeler(reward: RewardFunction, *, data: Relabeled = "collected") -> Middleware:
    """Replace rewards by `reward(obs, action, next_obs)`, which takes rows and gives [rows].

    The function never sees the old rewards. They are swapped on a copy of each Batch, so storage
    and logged returns keep them.

    Args:
        data: The trajectories and episodes, or else each batch that is fetched.
    """
    if not callable(reward):
        raise ConfigError("reward_relabeler takes a function, reward(obs, action, next_obs)")
    fields = (
        ["trajectories", "episodes"] if check("data", data, Relabeled) != "train_data" else [data]
    )

    rewards = [f"{field}.reward" for field in fields]

    @middleware(reads="|".join(fields), writes=rewards, replaces=rewards, uses={"reward": reward})
    def reward_relabeler(ctx: Context) -> None:
        for field in fields:
            if isinstance(given := getattr(ctx, field), list):
                setattr(ctx, field, [_relabeled(reward, episode) for episode in given])
            elif given is not None:
                setattr(ctx, field, _relabeled(reward, given))

    return reward_relabeler


def _relabeled(reward: RewardFunction, batch: Any) -> Any:
    data = as_dict(as_batch(batch))
    require_unestimated("reward_relabeler", data)
    if "steps" in data:
        raise WiringError(
            "an n-step sample lacks the steps in its middle, so it cannot be relabelled; put "
            "reward_relabeler(reward) before data_pusher"
        )
    require_fields("reward_relabeler", data, "obs", "action", "next_obs", "reward")
    old = data["reward"]
    rows = map_leaves(
        lambda leaf: leaf.flatten(0, old.dim() - 1),
        {key: data[key] for key in ("obs", "action", "next_obs")},
    )
    with torch.no_grad():
        new = torch.as_tensor(reward(*map(as_batch, rows.values()))).to(old.device, torch.float32)
    if new.shape != (old.numel(),):
        raise ConfigError(f"the reward must be [{old.numel()}], one a row, not {list(new.shape)}")
    if not new.isfinite().all():
        raise NonFiniteError("a relabelled reward is not finite; fix the reward function")
    return as_batch({**data, "reward": new.reshape(old.shape)})


def pair_evaluator(reward: Any, pairs: SnippetPairs) -> Middleware:
    """Log `reward/pair_accuracy`: how often the better snippet gets more. A tie counts half."""

    @middleware(writes="metrics", uses={"reward": reward, "held_out_pairs": pairs})
    def pair_evaluator(ctx: Context) -> None:
        sums = pairs.sums(reward.state_rewards(pairs.obs).numpy())
        ctx.metrics.add("reward/pair_accuracy", (np.sign(np.diff(sums)).mean() + 1) / 2)

    return pair_evaluator


def return_correlator(reward: RewardFunction, demonstrations: Demonstrations) -> Middleware:
    """Log `reward/rank_correlation`: Spearman's, of the episodes' learned and true returns.

    It is for diagnosis only. It is not logged while either kind of return is all the same.
    """
    true = _mean_ranks(demonstrations.returns)

    @middleware(writes="metrics", uses={"reward": reward})
    def return_correlator(ctx: Context) -> None:
        episodes = demonstrations.episodes
        learned = _mean_ranks([float(_relabeled(reward, e)["reward"].sum()) for e in episodes])
        if np.ptp(learned) and np.ptp(true):
            ctx.metrics.add("reward/rank_correlation", np.corrcoef(learned, true)[0, 1])

    return return_correlator


def _mean_ranks(values: Any) -> np.ndarray:
    """Equal values share the mean of their places."""
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (sizes.cumsum() - (sizes - 1) / 2)[group]


def reward_saver(reward: Any, path: str | os.PathLike[str]) -> Middleware:
    """Write a `RewardEnsemble` to a file of its own, for `load_reward`."""

    @middleware(uses={"reward": reward})
    def reward_saver(ctx: Context) -> None:
        reward.save(path)

    return reward_saver
