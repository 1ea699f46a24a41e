"""Changes the environments' parameters as a run goes on, by a schedule or by the score."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from rlweave.envs import EnvManager
from rlweave.envs.parameters import checked_parameters
from rlweave.framework import ConfigError, Middleware, OnlineRLContext, combinator, middleware
from rlweave.framework.dispatch import Chain
from rlweave.framework.options import Count, check
from rlweave.framework.schedules import values_now
from rlweave.framework.state import Record
from rlweave.middleware.collect import require_manager


def curriculum(*envs: EnvManager, **schedules: Any) -> Middleware:
    """Set attributes of the next collector's environments, each a value or a schedule.

    Episodes go on, and see the change at their next step. Put it before the collector.

    Args:
        envs: Further managers that follow it, such as an evaluator's or a lone inferencer's.
        schedules: As in `gravity=linear(2.0, 9.8, env_steps=50_000)`, or any function of the
            context.
    """
    if not schedules:
        raise ConfigError("curriculum needs a parameter, as in curriculum(gravity=linear(…))")
    for env in envs:
        require_manager(env)

    @middleware(
        writes=("env_parameters", "metrics"),
        uses={f"curriculum_env_{k}": env for k, env in enumerate(envs)},
        detail=", ".join(schedules),
    )
    def curriculum(ctx: OnlineRLContext) -> None:
        _publish(ctx, values := values_now(schedules, ctx))
        for env in envs:
            env.set_parameters(**values)

    return curriculum


def score_curriculum(
    *collect: Middleware,
    levels: Sequence[Mapping[str, Any]],
    score: float,
    episodes: int = 20,
    metric: str = "episode/return",
) -> Middleware:
    """Run a collector at one level of parameters, and go on to the next at a high enough score.

    Args:
        levels: The environments' attributes at each level, the first level first.
        score: The mean of `metric` that passes a level.
        episodes: It is judged each time that it has this many new values.
        metric: What the collector logs, such as "final_info/is_success" with `log_info`.
    """
    if not (collect and levels):
        raise ConfigError("score_curriculum takes a collector, and at least one of levels")
    stages = [checked_parameters(level) for level in levels]
    if any(stage.keys() != stages[0].keys() for stage in stages):
        raise ConfigError("the levels name different parameters; give each level all of them")
    score, episodes = check("score", score, float), check("episodes", episodes, Count)
    progress = Record(level=0, count=0, total=0.0, unscored=0)

    @combinator(
        *collect,
        passes="one",
        writes=("env_parameters", "metrics"),
        uses={"curriculum": progress},
        detail=f"{len(stages)} levels, {metric} >= {score:g}",
    )
    def score_curriculum(ctx: OnlineRLContext, run: Chain) -> None:
        level = min(progress.level, len(stages) - 1)
        _publish(ctx, stages[level])
        ctx.metrics.set("curriculum/level", level)
        (count, total), finished = _tally(ctx, metric), ctx.env_episode
        run(ctx)
        new_count, new_total = _tally(ctx, metric)
        progress.count += new_count - count
        progress.total += new_total - total
        progress.unscored = 0 if new_count else progress.unscored + ctx.env_episode - finished
        if progress.unscored >= max(episodes, 1_000):
            raise ConfigError(
                f"{progress.unscored} episodes have ended with no {metric!r}, so the curriculum "
                "cannot advance; name a metric that its collector logs"
            )
        if progress.count >= episodes:
            mean = progress.total / progress.count
            has_passed = mean >= score or math.isclose(mean, score)  # the sums are rounded
            progress.level = min(level + has_passed, len(stages) - 1)
            progress.count, progress.total = 0, 0.0

    return score_curriculum


def _tally(ctx: OnlineRLContext, metric: str) -> tuple[int, float]:
    summary = ctx.metrics.summary().get(metric)
    return (summary.n, summary.n * summary.mean) if summary else (0, 0.0)


def _publish(ctx: OnlineRLContext, values: Mapping[str, Any]) -> None:
    ctx.env_parameters.update(values)
    for name, value in values.items():
        if isinstance(value, numbers.Real):
            ctx.metrics.add(f"curriculum/{name}", value)
