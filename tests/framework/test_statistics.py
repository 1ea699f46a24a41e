import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlweave.framework import ConfigError
from rlweave.framework.statistics import bootstrap_interval, interquartile_mean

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
    # 0 for k < 2 (73.8%), 4 for k = 2 (21.1%) and 8 for k > 2 (5.1%).
    assert bootstrap_interval([0, 0, 0, 8]) == (0, 8)
    assert bootstrap_interval([0, 0, 0, 8], confidence=0.8) == (0, 4)
    assert bootstrap_interval([0, 0, 0, 8], confidence=0.4) == (0, 0)


def test_each_task_is_resampled_apart():
    assert bootstrap_interval([[0, 10]] * 4) == (5, 5)
    assert bootstrap_interval([0, 10] * 4) == (0, 10)


def test_the_interval_holds_the_true_value_about_as_often_as_it_says():
    samples = np.random.default_rng(0).normal(size=(300, 20))
    ends = np.array([bootstrap_interval(sample, resamples=400) for sample in samples])
    assert 0.9 < np.mean((ends[:, 0] < 0) & (ends[:, 1] > 0)) < 0.98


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
