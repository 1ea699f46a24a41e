"""A reward for reaching what is new, as in random network distillation (Burda et al., 2019)."""

from operator import itemgetter
from typing import Any

import numpy as np
import torch

from rlweave.data.fields import typed
from rlweave.framework import ConfigError, Middleware, NonFiniteError, OnlineRLContext, middleware
from rlweave.framework.batch import as_batch
from rlweave.framework.devices import to_device_of
from rlweave.framework.options import NonNegative, check, check_flag
from rlweave.framework.schedules import Schedule
from rlweave.framework.state import Record
from rlweave.framework.tree import map_leaves
from rlweave.middleware.reward import ReturnScale, require_fields, require_unestimated

_MEMORY = 1_000  # steps that the mean novelty follows


def curiosity_rewarder(
    model: Any, gamma: float, *, weight: Schedule | float = 1.0, centered: bool = True
) -> Middleware:
    """Add to each reward a bonus for the novelty of the observation that its step reached.

    The bonus is `weight` times the novelty, over the running deviation of its discounted return.
    Put this before the estimator, and the model's `trainer` after it.

    Args:
        model: An `RNDModel`, or anything with `novelty(obs)`, which takes rows and gives [rows].
            Its `fit_normalizer(obs)`, if it has one, is given those rows first.
        gamma: The discount of that return; usually the policy's.
        weight: A number, or a function of the context.
        centered: Subtract the recent mean of the bonus. Otherwise every step pays, and the agent
            learns to shun whatever ends an episode, its goal too.
    """
    if not callable(getattr(model, "novelty", None)):
        raise ConfigError(
            "curiosity_rewarder needs a model with novelty(obs), such as RNDModel, not "
            f"{type(model).__name__}"
        )
    scale, centered = ReturnScale(gamma), check_flag("centered", centered)
    usual = Record(mean=0.0, steps=0)
    weight = weight if callable(weight) else check("weight", weight, NonNegative)

    @middleware(
        reads="trajectories|episodes",
        consumes=("trajectories", "episodes"),
        writes=("trajectories.reward", "episodes.reward", "metrics"),
        uses={
            "curiosity": model,
            "bonus_moments": scale.moments,
            "running_bonuses": scale.running,
            "usual_novelty": usual,
        },
    )
    def curiosity_rewarder(ctx: OnlineRLContext) -> None:
        batches = [x for x in (ctx.trajectories, *(ctx.episodes or ())) if x is not None]
        # All are counted first, so that one iteration's episodes are scaled alike.
        novelties = [_counted_novelty(model, scale, typed(batch)) for batch in batches]
        factor = float(weight(ctx) if callable(weight) else weight) / scale.deviation
        if centered and (steps := sum(int(valid.sum()) for _, valid in novelties)):
            usual.steps = max(min(usual.steps + steps, _MEMORY), steps)
            total = sum(float(novelty.sum()) for novelty, _ in novelties)
            usual.mean += (total - steps * usual.mean) / usual.steps
        for batch, (novelty, valid) in zip(batches, novelties, strict=True):
            bonus = (novelty - np.float32(usual.mean) * valid) * factor
            batch.reward = batch.reward.float() + to_device_of(bonus, batch.reward)
            ctx.metrics.add("curiosity/novelty", novelty[valid])
            ctx.metrics.add("curiosity/bonus", novelty[valid] * factor)

    return curiosity_rewarder


def _counted_novelty(model: Any, scale: ReturnScale, data: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each step's novelty, which `scale` has then seen, and whether the step is real."""
    require_unestimated("curiosity_rewarder", data)
    require_fields("curiosity_rewarder", data, "next_obs", "reward", "episode_step")
    valid = data.get("valid", np.ones(data["reward"].shape, bool))
    novelty = np.zeros(valid.shape, np.float32)
    if rows := int(valid.sum()):
        reached = as_batch(map_leaves(itemgetter(valid), data["next_obs"]))
        novelty[valid] = _novelty(model, reached, rows)
    scale.add(novelty, data["episode_step"], valid)
    return novelty, valid


def _novelty(model: Any, obs: Any, rows: int) -> np.ndarray:
    if hasattr(model, "fit_normalizer"):
        model.fit_normalizer(obs)
    with torch.no_grad():
        novelty = torch.as_tensor(model.novelty(obs)).numpy(force=True)
    if novelty.shape != (rows,):
        raise ConfigError(f"the novelty must be [{rows}], one a row, not {list(novelty.shape)}")
    if not np.isfinite(novelty).all():
        raise NonFiniteError("a novelty is not finite; lower its model's learning rate")
    return novelty
