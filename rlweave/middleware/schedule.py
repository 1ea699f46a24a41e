"""Passes numbers that change over a run to the policy."""

from rlweave.framework import Context, Middleware, linear, middleware
from rlweave.framework.options import Fraction, check
from rlweave.framework.schedules import Schedule, values_now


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
    """Set keywords of the policy's `collect`, each a number or a function of the context."""
    return _scheduler("collect_schedule", "collect_kwargs", schedules)


def train_schedule(**schedules: Schedule | float) -> Middleware:
    """Set keywords of `learn`, as in `learning_rate=linear(1e-3, 0, env_steps=100_000)`."""
    return _scheduler("train_schedule", "train_kwargs", schedules)


def epsilon_greedy(start: float = 1.0, end: float = 0.05, *, env_steps: int) -> Middleware:
    """Lower the chance of a random action in a straight line. Put it before the collector."""
    start, end = check("start", start, Fraction), check("end", end, Fraction)
    epsilon = linear(start, end, env_steps=env_steps)
    return _scheduler("epsilon_greedy", "collect_kwargs", {"epsilon": epsilon})
