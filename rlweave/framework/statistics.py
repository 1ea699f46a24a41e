"""Summaries of scores across seeds that one lucky or unlucky run cannot carry.

Agarwal et al. (2021), "Deep Reinforcement Learning at the Edge of the Statistical Precipice".
Scores are `[runs]`, or `[runs, tasks]` if they have been brought to one scale. Inside, they are
one array for each task, with the runs on its last axis, so that tasks may differ in their runs.
SciPy is imported late, as it takes most of a second.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlweave.framework.errors import ConfigError
from rlweave.framework.options import Count, Fraction, Natural, check

Tasks = Sequence[np.ndarray]
_VALUES_AT_ONCE = 2_000_000  # bounds the memory of the resamples


def interquartile_mean(scores: ArrayLike) -> float:
    """The mean of n scores without the ⌊n/4⌋ lowest and the ⌊n/4⌋ highest."""
    return float(pooled_iqm(_tasks(scores)))


def bootstrap_interval(
    scores: ArrayLike, *, confidence: float = 0.95, resamples: int = 10_000, seed: int = 0
) -> tuple[float, float]:
    """The percentile bootstrap interval of the interquartile mean, widened for few runs.

    Each task's runs are resampled apart. The order of the runs makes no difference.

    It covers with this `confidence`, and is made of `resamples` draws that follow `seed`.
    """
    tasks = [np.sort(task) for task in _tasks(scores)]
    if len(tasks[0]) < 2:
        raise ConfigError("one run shows nothing of the spread; give the scores of two or more")
    low, high = interval(
        pooled_iqm,
        tasks,
        confidence=check("confidence", confidence, Fraction),
        resamples=check("resamples", resamples, Count),
        seed=check("seed", seed, Natural),
    )
    return float(low), float(high)


def pooled_iqm(tasks: Tasks) -> np.ndarray:
    """Each task weighs the same, however many runs it has."""
    from scipy import stats

    scores, runs = np.concatenate(tasks, -1), np.array([task.shape[-1] for task in tasks])
    if (runs == runs[0]).all():
        return stats.trim_mean(scores, 0.25, axis=-1)
    order, cut = scores.argsort(), runs.sum() // 4 / runs.sum()
    reached = np.repeat(1 / (runs * len(runs)), runs)[order].cumsum(-1).clip(cut, 1 - cut)
    kept = np.diff(reached, prepend=cut)
    return np.average(np.take_along_axis(scores, order, -1), -1, kept)


def mean_over_tasks(tasks: Tasks) -> np.ndarray:
    return np.mean([task.mean(-1) for task in tasks], 0)


def improvement(ours: Tasks, theirs: Tasks) -> np.ndarray:
    """The chance that a run of ours beats one of theirs on a random task. A tie counts half."""
    from scipy import stats

    chances = [
        stats.mannwhitneyu(x, y, axis=-1, method="asymptotic").statistic / x.shape[-1] / y.shape[-1]
        for x, y in zip(ours, theirs, strict=True)
    ]
    return np.mean(chances, 0)


def improvement_interval(ours: Tasks, theirs: Tasks, resamples: int = 4_000) -> tuple[float, float]:
    """Its 95% interval."""
    count, both = len(ours), [*ours, *theirs]
    low, high = interval(lambda x: improvement(x[:count], x[count:]), both, resamples=resamples)
    # Where all of ours beat all of theirs, so they do in every resample. But that many wins in a
    # row still leave doubt, as much as a coin's would (Clopper and Pearson, 1934).
    surest = 0.025 ** (1 / degrees_of_freedom(both))
    return min(float(low), surest), max(float(high), 1 - surest)


def has_enough_runs(tasks: Tasks) -> bool:
    """With fewer, a 95% interval would miss the truth more than one time in ten."""
    runs = [task.shape[-1] for task in tasks]
    return min(runs) >= 5 or (min(runs) >= 3 and sum(runs) >= 9)


def degrees_of_freedom(tasks: Tasks) -> int:
    return sum(task.shape[-1] - 1 for task in tasks)


def interval(
    statistic: Callable[[Tasks], np.ndarray],
    tasks: Tasks,
    *,
    confidence: float = 0.95,
    resamples: int = 10_000,
    seed: int = 0,
) -> tuple[Any, Any]:
    """The stratified percentile bootstrap interval of a statistic. Each task needs two runs.

    A few runs' resamples vary less than new runs would. So the percentiles lie further out, by as
    much as Student's t lies beyond the normal (Hesterberg, 2015, "What Teachers Should Know About
    the Bootstrap").
    """
    from scipy import stats

    free, runs = degrees_of_freedom(tasks), sum(task.shape[-1] for task in tasks)
    reach = math.sqrt(runs / free) * stats.t.ppf((1 + confidence) / 2, free)
    result = stats.bootstrap(
        tasks,
        lambda *drawn, axis: statistic(drawn),
        n_resamples=resamples,
        batch=max(_VALUES_AT_ONCE // sum(task.size for task in tasks), 1),
        vectorized=True,
        axis=-1,
        confidence_level=2 * stats.norm.cdf(reach) - 1,
        method="percentile",
        rng=np.random.default_rng(seed),
    )
    return result.confidence_interval


def _tasks(scores: ArrayLike) -> Tasks:
    table = np.asarray(scores, float)
    if table.ndim not in (1, 2) or not table.size:
        raise ConfigError(f"scores must be [runs] or [runs, tasks], not of shape {table.shape}")
    if not np.isfinite(table).all():
        raise ConfigError("a score is not finite; repeat that run, or give it the lowest score")
    return list(table.reshape(len(table), -1).T)
