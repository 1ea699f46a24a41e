import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlweave.data import PrioritizedReplayBuffer, ReplayBuffer
from rlweave.framework.batch import as_arrays, as_batch
from rlweave.framework.errors import ConfigError, RlweaveWarning, StateError
from rlweave.framework.files import read_file, write_file
from tests.data.reference import assert_holds, collections, stacked

KINDS = [ReplayBuffer, PrioritizedReplayBuffer]


@given(
    kind=st.sampled_from(KINDS),
    capacity=st.integers(1, 30),
    n_step=st.integers(1, 5),
    num_envs=st.integers(1, 4),
    lengths=st.lists(st.integers(1, 12), min_size=1, max_size=6),
    phantoms=st.booleans(),
    seed=st.integers(0, 99),
)
def test_it_equals_the_reference(kind, capacity, n_step, num_envs, lengths, phantoms, seed):
    buffer, history = kind(capacity, n_step=n_step), []
    for trajectories, rows in collections(seed, num_envs, lengths, phantoms):
        buffer.push(as_batch(trajectories))
        history += rows
        assert_holds(buffer, history)


def test_a_long_push_that_wraps():
    ((trajectories, rows),) = collections(0, 3, [300])
    buffer = ReplayBuffer(400, n_step=2)
    buffer.push(trajectories)
    assert_holds(buffer, rows)


def test_episodes_and_flat_batches_can_be_pushed():
    ((_, rows),) = collections(0, 1, [20])
    ids = dict.fromkeys(row["episode_id"] for row in rows)
    episodes = [as_batch(stacked([x for x in rows if x["episode_id"] == id_])) for id_ in ids]
    for data in (episodes, stacked(rows)):
        buffer = ReplayBuffer(50, n_step=3)
        buffer.push([])
        buffer.push(data)
        assert_holds(buffer, rows)


def test_samples_are_uniform_seeded_and_copies():
    def filled(seed):
        buffer = ReplayBuffer(50, seed=seed)
        buffer.push({"x": np.arange(1, 6)})
        return buffer

    buffer = filled(0)
    drawn = buffer.sample(10_000)["x"]
    np.testing.assert_allclose(np.bincount(drawn.numpy()) / 10_000, [0] + [0.2] * 5, atol=0.02)
    assert drawn.equal(filled(0).sample(10_000)["x"])
    assert not drawn.equal(filled(1).sample(10_000)["x"])
    buffer[:]["x"].zero_()
    assert buffer[:]["x"].tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("pushes", [0, 1, 5])
def test_a_loaded_buffer_goes_on_like_the_saved_one(tmp_path, kind, n_step, pushes):
    data = [trajectories for trajectories, _ in collections(1, 2, [3] * 8, phantoms=True)]

    def run(buffer, part):
        samples = []
        for trajectories in part:
            buffer.push(trajectories)
            samples.append(batch := as_arrays(buffer.sample(16)))
            if "slot" in batch:
                buffer.update_priorities(batch["slot"], batch["action"])
        return samples

    saved, loaded = kind(13, n_step=n_step, seed=1), kind(13, n_step=n_step, seed=2)
    run(saved, data[:pushes])
    run(loaded, data)
    write_file(tmp_path / "buffer.pt", "buffer", saved.state_dict())
    loaded.load_state_dict(read_file(tmp_path / "buffer.pt", "buffer"))
    np.testing.assert_equal(run(loaded, data[pushes:]), run(saved, data[pushes:]))


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_filled_part_is_saved(tmp_path, kind):
    buffer = kind(200_000, n_step=3)
    buffer.push(next(collections(0, 2, [5]))[0] | {"image": np.zeros((5, 2, 20, 20), np.uint8)})
    write_file(tmp_path / "buffer.pt", "buffer", buffer.state_dict())
    assert (tmp_path / "buffer.pt").stat().st_size < 20_000


@pytest.mark.parametrize(
    "other", [ReplayBuffer(6), ReplayBuffer(5, n_step=2), PrioritizedReplayBuffer(5)]
)
def test_state_of_another_kind_of_buffer_is_refused(other):
    with pytest.raises(StateError, match="kind, capacity and n_step"):
        ReplayBuffer(5).load_state_dict(other.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.zeros(3, int)}, r"\[1, 3\] rows"),
        ({"x": np.zeros((1, 2), int)}, r"x has shape \(2,\)"),
        ({"y": np.zeros(1)}, "some transitions have y"),
        ({"x": np.array([0.5])}, "x is now float64, but it was first stored as int64"),
        ({"image": np.zeros((1, 20, 20), np.float32)}, "image is now float32"),
    ],
)
def test_data_that_does_not_fit_is_refused_and_nothing_is_lost(change, message):
    buffer, data = ReplayBuffer(1), {"image": np.ones((1, 20, 20), np.uint8), "x": np.array([7])}
    buffer.push(data)
    with pytest.raises(ConfigError, match=message):
        buffer.push(data | change)
    np.testing.assert_equal(as_arrays(buffer[:]), data)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ReplayBuffer(0), "capacity"),
        (lambda: ReplayBuffer(5, n_step=0), "n_step"),
        (lambda: ReplayBuffer(5).sample(1), "empty"),
        (lambda: PrioritizedReplayBuffer(5).sample(0), "batch_size"),
        (lambda: ReplayBuffer(5, n_step=2).push({"reward": np.ones(1)}), "need episode_id"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ConfigError, match=message):
        call()


def test_a_valid_field_of_numbers_is_read_as_flags():
    buffer = ReplayBuffer(5)
    buffer.push({"x": np.array([5, 6, 7]), "valid": np.array([1, 0, 1])})
    assert buffer[:]["x"].tolist() == [5, 7]


def test_two_sources_with_the_same_episode_ids_warn():
    buffer = ReplayBuffer(9, n_step=2)
    start = dict.fromkeys(["reward", "terminated", "truncated", "episode_id"], np.zeros(2, int))
    buffer.push(start | {"episode_step": np.arange(2)})
    with pytest.warns(RlweaveWarning, match="a seed of its own"):
        buffer.push(start | {"episode_step": np.arange(2)})
