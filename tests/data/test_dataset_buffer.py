import json
import tracemalloc

import numpy as np
import pytest

from rlweave.data import (
    Demonstrations,
    ReplayBuffer,
    WeightedMix,
    load_dataset,
    load_demonstrations,
    save_demonstrations,
)
from rlweave.framework import ConfigError, StateError, as_arrays
from tests.datasets import LINE, PUSH, episode, labelled


def saved(folder, shown):
    save_demonstrations(shown, folder)
    return folder


def change_metadata(folder, **changes):
    file = folder / "data" / "metadata.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("n_step", [1, 3])
def test_its_transitions_and_samples_are_those_of_a_replay_buffer(tmp_path, n_step):
    shown = labelled([4, 1, 6, 2])
    shown.episodes[2]["terminated"][-1], shown.episodes[2]["truncated"][-1] = True, False
    ours, plain = (
        load_dataset(saved(tmp_path, shown), n_step=n_step),
        ReplayBuffer(13, n_step=n_step),
    )
    plain.push(load_demonstrations(tmp_path).episodes)
    for take in (lambda x: x[:], lambda x: x.sample(50)):
        own, other = as_arrays(take(ours)), as_arrays(take(plain))
        assert own.keys() == other.keys() - {"episode_id", "episode_step", "train_iter"}
        np.testing.assert_equal(own, {name: other[name] for name in own})


def test_an_episode_that_is_cut_off_bootstraps_from_its_own_last_observation(tmp_path):
    shown = labelled([2, 2])
    shown.episodes[0]["truncated"][-1] = False  # as when a recording is stopped
    last = load_dataset(saved(tmp_path, shown), n_step=5)[[0, 2]]
    assert last.next_obs.tolist() == [[0, 2], [1, 2]]
    assert (last.terminated.tolist(), last.truncated.tolist()) == ([False] * 2, [True] * 2)


def test_the_best_and_the_held_out_are_whole_episodes(tmp_path):
    data = load_dataset(saved(tmp_path, labelled([1, 2, 3, 4], ranks=[3, 2, 1, 0])))
    assert data.best(0.5)[:].obs.tolist() == [[0, 0], [1, 0], [1, 1]]
    rest, held = data.split(0.5)
    assert [part[:].reward.unique().tolist() for part in (rest, held)] == [[1, 3], [0, 2]]
    assert np.concatenate(list(held.observations(3))).tolist() == held[:].obs.tolist()
    with pytest.raises(ConfigError, match="leaves none to learn from"):
        data.split(1.0)
    with pytest.raises(StateError, match="from 6 transitions, and this dataset gives 4"):
        held.load_state_dict(rest.state_dict())


def test_it_loads_in_little_more_than_its_size_and_saves_none_of_it(tmp_path):
    seen = type(LINE)(-1, 1, (200,))
    saved(tmp_path, Demonstrations(seen, PUSH, [episode(np.zeros((201, 200)))] * 50))
    tracemalloc.start()
    data = load_dataset(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(data) == 10_000 and peak < 1.2 * 10_000 * 200 * 4
    state, first = data.state_dict(), data.sample(9)
    assert len(repr(state)) < 300
    data.load_state_dict(state)
    assert first.truncated.equal(data.sample(9).truncated)


def test_bad_data_is_refused_by_name(tmp_path):
    saved(tmp_path, labelled([3, 3]))
    with pytest.raises(ConfigError, match="batch_size"):
        load_dataset(tmp_path).sample(10**13)
    change_metadata(tmp_path, ref_min_score="low", ref_max_score=1)
    with pytest.raises(ConfigError, match="must be a finite number, not 'low'"):
        load_dataset(tmp_path)
    change_metadata(tmp_path, ref_min_score=None, total_steps=5)
    with pytest.raises(ConfigError, match="more steps than its total_steps"):
        load_dataset(tmp_path)


def test_it_mixes_with_collected_steps(tmp_path):
    fresh = ReplayBuffer(9)
    fresh.push([labelled([3]).episodes[0] | {"inference_output": {"log_prob": np.zeros(3)}}])
    buffers = {"old": load_dataset(saved(tmp_path, labelled([2, 2]))).best(0.5), "new": fresh}
    assert WeightedMix(buffers, {"old": 3, "new": 1}).sample(4).reward.tolist() == [1, 1, 1, 0]
