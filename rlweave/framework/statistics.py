"""Summaries of scores across seeds that one lucky or unlucky run cannot carry.

Agarwal et al. (2021), "Deep Reinforcement Learning at the Edge of the Statistical Precipice".
Scores are `[runs]`, or `[runs, tasks]` if they have been brought to one scale.
"""

import numpy as np
from numpy.typing import ArrayLike

from rlweave.framework.errors import ConfigError
from rlweave.framework.options import Count, Fraction, Natural, check


def interquartile_mean(scores: ArrayLike) -> float:
    """The mean of n scores without the ⌊n/4⌋ lowest and the ⌊n/4⌋ highest."""
    return float(_middle_mean(_table(scores).ravel()))


def bootstrap_interval(
    scores: ArrayLike, *, confidence: float = 0.95, resamples: int = 10_000, seed: int = 0
) -> tuple[float, float]:
    """The percentile bootstrap interval of the interquartile mean.

    Each task's runs are resampled apart. The order of the runs makes no difference.
    """
    table = np.sort(_table(scores), axis=0)
    runs, tasks = table.shape
    if runs < 2:
        raise ConfigError("one run shows nothing of the spread; give the scores of two or more")
    tail = (1 - check("confidence", confidence, Fraction)) / 2
    rng = np.random.default_rng(check("seed", seed, Natural))
    drawn = rng.integers(runs, size=(check("resamples", resamples, Count), runs, tasks))
    means = _middle_mean(table[drawn, np.arange(tasks)].reshape(len(drawn), -1))
    low, high = np.quantile(means, [tail, 1 - tail])
    return float(low), float(high)


def _middle_mean(scores: np.ndarray) -> np.ndarray:
    n = scores.shape[-1]
    return np.sort(scores)[..., n // 4 : n - n // 4].mean(-1)


def _table(scores: ArrayLike) -> np.ndarray:
    table = np.asarray(scores, float)
    if table.ndim not in (1, 2) or not table.size:
        raise ConfigError(f"scores must be [runs] or [runs, tasks], not of shape {table.shape}")
    if not np.isfinite(table).all():
        raise ConfigError("a score is not finite; repeat that run, or give it the lowest score")
    return table.reshape(len(table), -1)
