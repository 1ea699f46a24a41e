"""Passes numbers that change over a run to the policy."""

from typing import Any

from rlweave.framework import Context, Middleware, linear, middleware
from rlweave.framework.options import Fraction, check
from rlweave.framework.schedules import Schedule, run_length, values_now

EXPLORING_SHARE = 0.3  # of a run, over which ε falls unless it is given a length


def _scheduler(name: str, field: str, schedules: dict[str, Schedule | float]) -> Middleware:
    keys = [f"{field}.{key}" for key in schedules]

    @middleware(writes=(*keys, "metrics"), name=name, detail=", ".join(schedules))
    def schedule(ctx: Context) -> None:
        keywords = getattr(ctx, field)
        for key, now in values_now(schedules, ctx).items():
            keywords[key] = now
            ctx.metrics.add(f"schedule/{key}", now)

    return schedule


def collect_schedule(**schedules: Schedule | float) -> Middleware:
    """Set keywords of the policy's `collect`, each a number or a function of the context.

    Each of the `schedules` is set, and logged, whenever this runs.
    """
    return _scheduler("collect_schedule", "collect_kwargs", schedules)


def train_schedule(**schedules: Schedule | float) -> Middleware:
    """Set keywords of `learn`, as in `learning_rate=linear(1e-3, 0, env_steps=100_000)`.

    Each of the `schedules` is set, and logged, whenever this runs.
    """
    return _scheduler("train_schedule", "train_kwargs", schedules)


def epsilon_greedy(
    start: float = 1.0,
    end: float = 0.05,
    *,
    env_steps: int | None = None,
    train_iters: int | None = None,
) -> Middleware:
    """Lower the chance of a random action in a straight line. Put it before the collector.

    That takes `env_steps` or `train_iters`, and by default the first 30% of `max_env_steps`.
    """
    start, end = check("start", start, Fraction), check("end", end, Fraction)

    def by_share(ctx: Any) -> float:
        span = EXPLORING_SHARE * run_length(ctx, "env_steps")
        return end + (start - end) * max(1 - ctx.env_step / span, 0.0)

    is_given = env_steps is not None or train_iters is not None
    epsilon = (
        linear(start, end, env_steps=env_steps, train_iters=train_iters) if is_given else by_share
    )
    return _scheduler("epsilon_greedy", "collect_kwargs", {"epsilon": epsilon})
