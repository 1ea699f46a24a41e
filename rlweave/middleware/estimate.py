"""Adds returns and advantages to collected data."""

import math
from typing import Any

import torch
from torch import Tensor

from rlweave.data.fields import typed_tensors
from rlweave.framework import ConfigError, Middleware, OnlineRLContext, middleware
from rlweave.framework.options import Fraction, check
from rlweave.policies.nn.returns import discounted_returns, gae


def _discount(policy: Any, gamma: float | None) -> float:
    gamma = getattr(policy, "gamma", None) if gamma is None else gamma
    if gamma is None:
        raise ConfigError("the estimator needs a discount; pass gamma=, or a policy that has one")
    return check("gamma", gamma, Fraction)


def _values(policy: Any, data: Any, gamma: float) -> Any:
    """V(obs) and V(next_obs), or `None`.

    Until the critic has met the task's units, they are the constant that fits these steps best.
    From 0, the values would take many rollouts to get there, and their error would drown the rest.
    """
    values = policy.values(data) if hasattr(policy, "values") else None
    if values is None or getattr(policy, "knows_values", True):
        return values
    valid = data.get("valid", torch.ones_like(data["terminated"]))
    leaving = torch.where(data["terminated"], 1.0, max(1 - gamma, 1e-3))
    constant = (data["reward"] * valid).sum() / (leaving * valid).sum().clamp(min=1e-3)
    return [constant.expand_as(each).clone() for each in values]


def _moments(series: Tensor, valid: Tensor | None) -> list[list[float]]:
    """The means and variances of series [time, env], over the valid steps, in one host read."""
    rows = series.flatten(1)
    is_kept = torch.ones_like(rows[0], dtype=torch.bool) if valid is None else valid.flatten()
    first = rows.index_select(1, is_kept.byte().argmax()[None])
    rows = torch.where(is_kept, rows - first, torch.nan)  # a constant gives 0 exactly
    mean = rows.nanmean(1, keepdim=True)
    return torch.stack([(first + mean)[:, 0], (rows - mean).square().nanmean(1)]).tolist()


def gae_estimator(
    policy: Any, *, gae_lambda: float = 0.95, gamma: float | None = None
) -> Middleware:
    """Add `advantage`, `returns` (the critic's target) and `value` to the trajectories.

    Values come from `policy.values`, and the discount from `policy.gamma` unless it is given.
    It logs the mean value, and the share of the returns' variance that the values explain.

    `gae_lambda` goes from one-step targets, at 0, to Monte Carlo returns, at 1.
    """
    if not callable(getattr(policy, "values", None)):
        raise ConfigError(
            f"GAE needs a policy with state values, as PPO has, not {type(policy).__name__}"
        )
    discount, gae_lambda = _discount(policy, gamma), check("gae_lambda", gae_lambda, Fraction)

    @middleware(
        reads="trajectories",
        writes=("trajectories.advantage", "trajectories.returns", "trajectories.value", "metrics"),
        uses={"policy": policy},
    )
    def gae_estimator(ctx: OnlineRLContext) -> None:
        if ctx.trajectories is None:
            return
        data = typed_tensors(ctx.trajectories)
        if (values := _values(policy, data, discount)) is None:
            raise ConfigError("GAE needs a critic; set baseline=True, or use monte_carlo_estimator")
        value, next_value = values
        ends = data["terminated"], data["truncated"]
        advantage = gae(
            data["reward"],
            value,
            next_value,
            *ends,
            gamma=discount,
            gae_lambda=gae_lambda,
            valid=data.get("valid"),
        )
        ctx.trajectories.advantage = advantage
        ctx.trajectories.returns = advantage + value
        ctx.trajectories.value = value
        series = torch.stack([advantage, advantage + value, value])
        (*_, mean_value), (errors, spread, _) = _moments(series, data.get("valid"))
        if not math.isnan(mean_value):  # as it is if no step was real
            ctx.metrics.add("train/value", mean_value)
        if spread > 0:
            ctx.metrics.add("train/explained_variance", 1 - errors / spread)

    return gae_estimator


def monte_carlo_estimator(policy: Any = None, *, gamma: float | None = None) -> Middleware:
    """Add discounted `returns` and `advantage` to each episode.

    If the policy has a critic, the advantage is the return less its value, and a truncated
    episode's return goes on with the value of its last observation. If not, they are equal.

    The discount is the policy's, unless `gamma` is given.
    """
    discount = _discount(policy, gamma)

    @middleware(
        reads="episodes", writes=("episodes.returns", "episodes.advantage"), uses={"policy": policy}
    )
    def monte_carlo_estimator(ctx: OnlineRLContext) -> None:
        for episode in ctx.episodes or ():
            data = typed_tensors(episode)
            value, next_value = _values(policy, data, discount) or (0.0, [0.0])
            bootstrap = 0.0 if data["terminated"][-1] else float(next_value[-1])
            episode.returns = discounted_returns(
                data["reward"], gamma=discount, bootstrap=bootstrap
            )
            episode.advantage = episode.returns - value

    return monte_carlo_estimator
