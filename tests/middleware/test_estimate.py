import pytest

from rlweave.framework import ConfigError
from rlweave.middleware import collector, gae_estimator, monte_carlo_estimator
from rlweave.testing import FakePolicy, run_middleware
from tests.middleware.helpers import by_env, scripted


def collected(truncated=False, **unit):
    return run_middleware(collector(FakePolicy(), scripted([2, 5], truncated=truncated), **unit))


# With V = 2 and γ = ½ an error is r − 1, or r − 2 at a termination; γλ is ¼.
@pytest.mark.parametrize(("truncated", "expected"), [(False, [1.75, 3, 1]), (True, [2, 4, 1])])
def test_gae_estimator(truncated, expected):
    step = gae_estimator(FakePolicy(value=2, gamma=0.5), gae_lambda=0.5)
    data = run_middleware(step, collected(truncated, steps=3)).trajectories
    assert by_env(data.advantage) == [expected]
    assert by_env(data.returns) == [[x + 2 for x in expected]]
    assert by_env(data.value) == [[2, 2, 2]]


@pytest.mark.parametrize(("truncated", "expected"), [(False, [4.5, 5]), (True, [5, 6])])
def test_monte_carlo_estimator_with_a_critic(truncated, expected):
    step = monte_carlo_estimator(FakePolicy(value=2), gamma=0.5)
    episodes = run_middleware(step, collected(truncated, episodes=2)).episodes
    assert [e.returns.tolist() for e in episodes] == [expected] * 2
    assert episodes[0].advantage.tolist() == [x - 2 for x in expected]


def test_monte_carlo_estimator_without_a_critic():
    (episode,) = run_middleware(monte_carlo_estimator(gamma=0.5), collected(episodes=1)).episodes
    assert episode.returns.tolist() == episode.advantage.tolist() == [4.5, 5]


def test_estimators_do_nothing_without_data():
    assert run_middleware(gae_estimator(FakePolicy())).trajectories is None
    assert run_middleware(monte_carlo_estimator(gamma=1)).episodes is None


def test_bad_arguments():
    with pytest.raises(ConfigError, match="needs a discount"):
        monte_carlo_estimator()
    with pytest.raises(ConfigError, match="gae_lambda must be between 0 and 1"):
        gae_estimator(FakePolicy(), gae_lambda=2)
