"""Changes the rewards that are learned from. Logged returns are always the environment's own."""

import math
from typing import Any

import numpy as np

from rlweave.data.fields import typed, typed_tensors
from rlweave.framework import ConfigError, Middleware, OnlineRLContext, WiringError, middleware
from rlweave.framework.batch import as_batch
from rlweave.framework.devices import to_device_of, widened
from rlweave.framework.options import Fraction, Positive, check
from rlweave.framework.state import Record
from rlweave.policies.nn.moments import Moments


def require_unestimated(name: str, data: Any) -> None:
    if "advantage" in data:
        raise WiringError(
            f"{name} comes too late to change the advantages; move it before the estimator"
        )


def require_fields(name: str, data: Any, *fields: str) -> None:
    if missing := [field for field in fields if field not in data]:
        raise ConfigError(
            f"{name} needs {', '.join(missing)} in each transition, as a collector gives them"
        )


class ReturnScale:
    """The running deviation of a reward's discounted sum since its episode began.

    Its state is in `moments` and `running`, so a middleware names those two in `uses`.
    """

    def __init__(self, gamma: float) -> None:
        self._gamma = check("gamma", gamma, Fraction)
        self.moments, self.running = Moments(), Record(returns=np.zeros(1, np.float32))

    def add(self, reward: Any, episode_step: Any, valid: Any) -> None:
        """Count the next steps [time, env], or a whole episode [time], as arrays or tensors."""
        returns = widened(reward * valid)  # a gap, as between a player's turns, changes nothing
        carry = self._gamma * widened((episode_step > 0) & valid) + widened(~valid)
        before = to_device_of(self.running.returns, returns) if returns.ndim > 1 else 0.0
        for t in range(len(returns)):
            returns[t] += carry[t] * (returns[t - 1] if t else before)
        if returns.ndim > 1:
            self.running.returns = widened(returns[-1])
        self.moments.add(returns[valid])

    @property
    def deviation(self) -> float:
        # Until the returns have varied by more than rounding, there is no scale to divide by.
        mean, variance = self.moments.in_place()
        return math.sqrt(float(variance * (variance > (1e-6 * mean) ** 2))) or 1.0


def reward_normalizer(gamma: float, *, clip: float = 10.0) -> Middleware:
    """Divide the trajectories' rewards by the running deviation of the discounted return.

    The return is discounted by `gamma`, and the results are limited to the size `clip`.
    """
    scale, clip = ReturnScale(gamma), check("clip", clip, Positive)

    @middleware(
        reads="trajectories",
        consumes="trajectories",
        writes="trajectories.reward",
        uses={"return_moments": scale.moments, "running_returns": scale.running},
    )
    def reward_normalizer(ctx: OnlineRLContext) -> None:
        if ctx.trajectories is None:
            return
        data = (typed if ctx.data_device is None else typed_tensors)(ctx.trajectories)
        require_unestimated("reward_normalizer", data)
        require_fields("reward_normalizer", data, "reward", "episode_step", "valid")
        scale.add(data["reward"], data["episode_step"], data["valid"])
        ctx.trajectories.reward = as_batch((data["reward"] / scale.deviation).clip(-clip, clip))

    return reward_normalizer


def reward_clipper(clip: float = 1.0) -> Middleware:
    """Clip the rewards of the trajectories or episodes to ±`clip`, as is usual on Atari."""
    clip = check("clip", clip, Positive)

    @middleware(reads="trajectories|episodes", writes=("trajectories.reward", "episodes.reward"))
    def reward_clipper(ctx: OnlineRLContext) -> None:
        for batch in (ctx.trajectories, *(ctx.episodes or ())):
            if batch is not None:
                require_unestimated("reward_clipper", batch)
                batch.reward = batch.reward.float().clamp(-clip, clip)

    return reward_clipper
