import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlweave.data import PrioritizedReplayBuffer
from rlweave.data.prioritized import SumTree
from rlweave.framework.errors import ConfigError, NonFiniteError


@given(st.sampled_from([1, 2, 15, 16, 17, 256, 257, 5000]), st.integers(0, 999))
def test_the_tree_equals_a_cumulative_sum(capacity, seed):
    rng, tree, masses = np.random.default_rng(seed), SumTree(capacity), np.zeros(capacity)
    for _ in range(4):
        slots = np.unique(rng.integers(capacity, size=30))
        masses[slots] = rng.integers(4, size=len(slots))
        masses[slots[0]] += 1
        tree.set(slots, masses[slots])
        targets = np.arange(masses.sum()) + 0.5
        expected = np.searchsorted(masses.cumsum(), targets)
        np.testing.assert_array_equal(tree.find(targets / masses.sum()), expected)


@given(st.dictionaries(st.integers(0, 599), st.floats(1e-12, 1e12), min_size=1))
def test_rounding_never_finds_an_empty_slot(masses):
    tree, values = SumTree(600), np.array([masses[slot] for slot in sorted(masses)])
    tree.set(np.array(sorted(masses)), values)
    edges = np.minimum(values.cumsum() / values.sum(), 1)
    found = tree.find(np.concatenate([[0, 1], edges, np.nextafter(edges, 0)]))
    assert set(found.tolist()) <= masses.keys()


def filled(priorities, capacity=8, **options):
    buffer = PrioritizedReplayBuffer(capacity, **options)
    buffer.push({"x": np.arange(len(priorities))})
    buffer.update_priorities(np.arange(len(priorities)), np.array(priorities))
    return buffer


def test_rates_and_weights_follow_alpha_and_beta():
    buffer = filled([1, -4, 25], alpha=0.5, beta=1.0)
    for beta, weights in [(None, [1, 1 / 2, 1 / 5]), (0.5, [1, 2**-0.5, 5**-0.5]), (0, [1, 1, 1])]:
        batch = buffer.sample(800, beta=beta)
        np.testing.assert_allclose(np.bincount(batch["x"].numpy()), [100, 200, 500], atol=1)
        np.testing.assert_allclose(batch["weight"], np.take(weights, batch["x"].numpy()), 1e-5)


def test_a_new_transition_gets_the_highest_priority_so_far():
    buffer = filled([1, 3], capacity=2, alpha=1)
    buffer.update_priorities(np.array([1]), np.array([1.0]))
    buffer.push({"x": np.array([2])})
    np.testing.assert_allclose(np.bincount(buffer.sample(400)["x"].numpy()), [0, 100, 300], atol=1)


@pytest.mark.parametrize(
    ("slots", "priorities", "error"),
    [
        ([0, 1], [1.0], ConfigError),
        ([0, 2], [1.0, 1.0], ConfigError),
        ([-1], [1.0], ConfigError),
        ([0, 1], [9.0, np.nan], NonFiniteError),
    ],
)
def test_bad_priorities_change_nothing(slots, priorities, error):
    buffer = filled([1, 1])
    with pytest.raises(error):
        buffer.update_priorities(np.array(slots), np.array(priorities))
    assert np.bincount(buffer.sample(100)["x"].numpy()).tolist() == [50, 50]
