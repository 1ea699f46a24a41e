import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.coverage import coverage
from rlweave.framework import ConfigError
from rlweave.framework.statistics import (
    bootstrap_interval,
    improvement,
    improvement_interval,
    interquartile_mean,
    pooled_iqm,
)

SCORES = st.lists(st.integers(-1000, 1000), min_size=2, max_size=12)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([7], 7),
        ([1, 2, 6], 3),  # too few to drop any
        ([1000, 2, -1000, 4], 3),
        ([9, 1, 500, 2, 4], 5),
        ([1, 2, 3, 4, 5, 12, 70, 80], 6),
        ([[0, 10], [2, 90]], 6),  # the tasks' scores are pooled
    ],
)
def test_the_interquartile_mean_drops_a_quarter_at_each_end(scores, expected):
    assert interquartile_mean(scores) == expected


def test_the_interval_is_that_of_all_possible_resamples():
    # A resample of [0, 0, 0, 8] holds k eights with k ~ Binomial(4, 1/4). Its middle two average
    # 0 for k < 2 (73.8%), 4 for k = 2 (21.1%) and 8 for k > 2 (5.1%). For four runs a confidence
    # of 70% reaches Φ(√(4/3) × 1.250) = 92.6% into them, and one of 30% reaches 68.8%.
    assert bootstrap_interval([0, 0, 0, 8]) == (0, 8)
    assert bootstrap_interval([0, 0, 0, 8], confidence=0.7) == (0, 4)
    assert bootstrap_interval([0, 0, 0, 8], confidence=0.3) == (0, 0)


def test_each_task_is_resampled_apart():
    assert bootstrap_interval([[0, 10]] * 4) == (5, 5)
    assert bootstrap_interval([0, 10] * 4) == (0, 10)


def test_a_task_with_more_runs_weighs_no_more():
    assert pooled_iqm([np.zeros(2), np.full(14, 10.0)]) == pytest.approx(5)
    few, many = np.array([1.0, 2, 6, 90]), np.array([0.0, 3, 4, 5])
    assert pooled_iqm([few, many.repeat(2)]) == pytest.approx(pooled_iqm([few, many])) == 3.5


def test_the_chance_of_improvement_counts_pairs_of_runs_and_averages_tasks():
    ours, theirs = np.array([1.0, 2, 3]), np.array([2.0, 0])  # 4 wins and a tie in 6
    assert improvement([ours], [theirs]) == pytest.approx(0.75)
    assert improvement([ours, np.zeros(5)], [theirs, np.ones(9)]) == pytest.approx(0.375)


def test_a_clean_sweep_of_few_runs_still_leaves_doubt():
    ours = np.arange(5.0)
    assert improvement_interval([ours + 9], [ours]) == pytest.approx((0.025 ** (1 / 8), 1))
    assert improvement_interval([ours], [ours + 9]) == pytest.approx((0, 1 - 0.025 ** (1 / 8)))


@pytest.mark.parametrize(
    ("measure", "shape", "runs", "tasks"),
    [
        ("iqm", "normal", 5, 1),
        ("iqm", "two peaks", 10, 1),
        ("iqm", "skewed", 3, 5),
        ("improvement", "normal", 5, 1),
    ],
)
def test_an_interval_holds_the_truth_about_as_often_as_it_says(measure, shape, runs, tasks):
    # Few runs get wider intervals on purpose, and 200 trials have a standard error of 1.5 points.
    assert 0.9 <= coverage(measure, shape, runs, tasks, trials=200, resamples=500) <= 0.995


@given(SCORES)
def test_the_interval_ignores_the_order_of_the_runs_and_stays_within_them(scores):
    low, high = bootstrap_interval(scores, resamples=500)
    assert min(scores) <= low <= interquartile_mean(scores) <= high <= max(scores)
    assert bootstrap_interval(scores[::-1], resamples=500) == (low, high)


def test_the_seed_chooses_the_resamples():
    scores = np.random.default_rng(0).normal(size=10)
    first, again, other = (bootstrap_interval(scores, resamples=99, seed=s) for s in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("function", [interquartile_mean, bootstrap_interval])
@pytest.mark.parametrize("scores", [[], 3, [[[1, 2]]], [1, 2, 3, np.nan], [1, 2, 3, np.inf]])
def test_bad_scores_are_refused(function, scores):
    with pytest.raises(ConfigError, match="score"):
        function(scores)


def test_one_run_has_no_interval():
    with pytest.raises(ConfigError, match="two or more"):
        bootstrap_interval([1])
