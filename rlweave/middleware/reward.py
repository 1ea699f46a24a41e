"""Changes the rewards that are learned from. Logged returns are always the environment's own."""

from typing import Any

import numpy as np

from rlweave.framework import Middleware, OnlineRLContext, WiringError, middleware
from rlweave.framework.batch import as_arrays, as_batch
from rlweave.framework.options import Fraction, Positive, check
from rlweave.framework.state import Record
from rlweave.policies.moments import Moments


def require_unestimated(name: str, data: Any) -> None:
    if "advantage" in data:
        raise WiringError(
            f"{name} comes too late to change the advantages; move it before the estimator"
        )


def reward_normalizer(gamma: float, *, clip: float = 10.0) -> Middleware:
    """Divide the trajectories' rewards by the running deviation of the discounted return."""
    gamma, clip = check("gamma", gamma, Fraction), check("clip", clip, Positive)
    moments, running = Moments(), Record(returns=np.zeros(1))

    @middleware(
        reads="trajectories",
        writes="trajectories.reward",
        uses={"return_moments": moments, "running_returns": running},
    )
    def reward_normalizer(ctx: OnlineRLContext) -> None:
        if ctx.trajectories is None:
            return
        data = as_arrays(ctx.trajectories)
        require_unestimated("reward_normalizer", data)
        returns, carry = data["reward"].astype(np.float64), gamma * (data["episode_step"] > 0)
        for t in range(len(returns)):
            returns[t] += carry[t] * (returns[t - 1] if t else running.returns)
        running.returns = returns[-1].copy()
        moments.add(returns[data["valid"]])
        # Until the returns have varied there is no scale to divide by.
        scale = float(np.sqrt(moments.variance)) or 1.0
        ctx.trajectories.reward = as_batch((data["reward"] / scale).clip(-clip, clip))

    return reward_normalizer


def reward_clipper(limit: float = 1.0) -> Middleware:
    """Clip the rewards of the trajectories or episodes to ±`limit`, as is usual on Atari."""
    limit = check("limit", limit, Positive)

    @middleware(reads="trajectories|episodes", writes=("trajectories.reward", "episodes.reward"))
    def reward_clipper(ctx: OnlineRLContext) -> None:
        for batch in (ctx.trajectories, *(ctx.episodes or ())):
            if batch is not None:
                require_unestimated("reward_clipper", batch)
                batch.reward = batch.reward.clamp(-limit, limit)

    return reward_clipper
