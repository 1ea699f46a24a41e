import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlweave.data import RolloutStorage
from rlweave.data.rollout import EpisodeStorage
from rlweave.framework.batch import as_arrays, as_batch
from rlweave.framework.errors import ConfigError
from rlweave.framework.files import read_file, write_file
from rlweave.framework.tree import map_leaves
from tests.data.reference import collections, stacked

lengths = st.lists(st.integers(1, 9), min_size=1, max_size=5)


@given(st.integers(1, 6), lengths, st.booleans())
def test_a_rollout_holds_what_was_appended(steps, lengths, as_tensors):
    storage = RolloutStorage(steps)
    for length, (trajectories, _) in zip(lengths, collections(0, 2, lengths), strict=True):
        storage.clear()
        for time in range(length):
            step = map_leaves(lambda leaf, time=time: leaf[time].copy(), trajectories)
            storage.append(as_batch(step) if as_tensors else step)
            np.testing.assert_equal(as_arrays(storage.last()), step)
            step["reward"][:] = -1
        assert len(storage) == length
        np.testing.assert_equal(storage.arrays(), trajectories)


def test_the_last_step_can_be_changed_in_place():
    storage = RolloutStorage(1)
    with pytest.raises(ConfigError, match="empty"):
        storage.last()
    for _ in range(2):
        storage.append({"reward": np.ones(1)})
    storage.last()["reward"].mul_(5)
    assert storage.arrays()["reward"].tolist() == [[1], [5]]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"x": np.ones(3, int)}, "x has changed its shape"),
        ({"y": np.ones(2, int)}, "some transitions have x, y"),
        ({}, "some transitions have x"),
        ({"x": np.full(2, 0.5)}, "^x is now float64"),
    ],
)
def test_a_step_that_does_not_fit_is_refused(step, message):
    storage = RolloutStorage()
    storage.append({"x": np.ones(2, int)})
    with pytest.raises(ConfigError, match=message):
        storage.append(step)
    assert storage.arrays()["x"].tolist() == [[1, 1]]


def whole_episodes(rows):
    ends = [row["episode_id"] for row in rows if row["terminated"] or row["truncated"]]
    return [
        stacked([row | {"valid": np.True_} for row in rows if row["episode_id"] == id_])
        for id_ in ends
    ]


@given(st.integers(1, 3), lengths, st.booleans(), st.integers(0, 99))
def test_episodes_come_whole_and_in_the_order_of_their_ends(num_envs, lengths, phantoms, seed):
    storage, history, taken = EpisodeStorage(), [], []
    for trajectories, rows in collections(seed, num_envs, lengths, phantoms):
        storage.add(as_batch(trajectories))
        map_leaves(lambda leaf: leaf.fill(0), trajectories)  # as the next collection would
        history += rows
        taken += storage.take(1)
    taken += storage.take(len(storage))
    np.testing.assert_equal([as_arrays(x) for x in taken], whole_episodes(history))


def test_an_episode_with_a_missing_part_is_dropped():
    storage, history, missed = EpisodeStorage(), [], set()
    for number, (trajectories, rows) in enumerate(collections(0, 3, [2, 1] * 10)):
        history += rows
        if number % 4 == 1:  # another collector took these
            missed |= {row["episode_id"] for row in rows}
        else:
            storage.add(trajectories)
    expected = [x for x in whole_episodes(history) if x["episode_id"][0] not in missed]
    assert expected
    np.testing.assert_equal([as_arrays(x) for x in storage.take(99)], expected)


def test_unfinished_and_surplus_episodes_survive_a_file(tmp_path):
    (first, before), (second, after) = collections(0, 4, [5, 5])
    storage, loaded = EpisodeStorage(), EpisodeStorage()
    storage.add(first)
    state = storage.state_dict()
    storage.add(second)
    write_file(tmp_path / "episodes.pt", "episodes", state)
    loaded.load_state_dict(read_file(tmp_path / "episodes.pt", "episodes"))
    loaded.add(second)
    np.testing.assert_equal([as_arrays(x) for x in loaded.take(99)], whole_episodes(before + after))
