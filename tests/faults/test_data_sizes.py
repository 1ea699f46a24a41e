import numpy as np
import pytest

from rlweave.data import PrioritizedReplayBuffer, ReplayBuffer
from rlweave.data.prioritized import SumTree
from rlweave.framework.batch import as_arrays
from tests.capped import assert_refused

SETUP = """
import numpy as np
from rlweave import *
from rlweave.data import *
from rlweave.middleware import *
from rlweave.testing import *
from tests.datasets import labelled

def filled(buffer, width=1):
    buffer.push({"obs": np.zeros((2, width), np.float32)})
    return buffer

class Padded(FakePolicy):
    takes_padding = True

def feed(**options):
    data = {"obs": np.zeros((2, 1, 10_000)), "valid": np.ones((2, 1), bool)}
    run_middleware(epochs(trainer(Padded()), **options), trajectories=data)

def train(recipe, flags):
    cli(f"train {recipe} --env CartPole-v1 --max-env-steps 256 --run-dir run {flags}")
"""
LIMIT = r"ulimit -d\) is 3.2 GB; lower .*"


def test_row_45_absurd_sizes_of_data_are_refused_with_the_setting_and_the_limit():
    cases = {
        "train('ppo', '--collect-steps 1e10')": LIMIT + "collect_steps",
        "train('ppo', '--collect-steps 1e7')": LIMIT + "collect_steps",
        "train('ppo', '--batch-size 1e12')": LIMIT + "batch_size",
        "train('ppo', '--batch-size 1e7')": LIMIT + "batch_size",
        "train('pg', '--collect-episodes 1e9')": LIMIT + "collect_episodes",
        "train('ppo', '--epochs 1e12')": "at most 100,000 epochs",
        "train('dqn', '--buffer-size 1e9')": LIMIT + "buffer_size",
        "train('dqn', '--buffer-size 9e7')": LIMIT + "buffer_size",
        "train('dqn', '--batch-size 1e12')": LIMIT + "batch_size",
        "train('dqn', '--n-step 1e9')": "n_step must be .* at most 10,000",
        "train('dqn', '--updates 1e12')": "at most 10,000,000 updates",
        "PrioritizedReplayBuffer(10**30)": LIMIT + "capacity",
        "ReplayBuffer(10**400)": "capacity must be a finite number",
        "filled(ReplayBuffer(9), 1000).sample(10**7)": LIMIT + "batch_size",
        "filled(PrioritizedReplayBuffer(9)).sample(10**10)": LIMIT + "batch_size",
        "WeightedMix({'a': filled(ReplayBuffer(9))}, {'a': 1}).sample(10**30)": LIMIT + "batch_s",
        "DangerBuffer(9, horizon=10**30)": "horizon must be .* at most",
        "DangerBuffer(9, holdout_period=10**30)": "holdout_period must be .* at most",
        "RolloutStorage(10**6).append({'obs': np.zeros((8, 10**4))})": LIMIT + "steps",
        "feed(batch_size=10**6)": LIMIT + "batch_size",
        "feed(batch_size=10**12, sequence_length=10**12)": LIMIT + "batch_size",
        "SnippetPairs(labelled([2, 3]), 10**9)": "at most 10,000,000 pairs",
        "SnippetPairs(labelled([2, 3]), 9).sample(10**9)": LIMIT + "batch_size",
        "remote_collector(None, None, workers=10**12, num_envs=1, steps=1)": "workers .* at most",
        "remote_collector(None, None, workers=1, num_envs=9, steps=10**12)": LIMIT + "steps",
    }
    assert_refused(cases, SETUP)


def test_row_45_a_long_n_step_has_the_whole_rest_of_the_episode():
    buffer, steps = ReplayBuffer(99, n_step=10_000), np.arange(20)
    ends = {"terminated": steps == 19, "truncated": steps < 0}
    buffer.push({"reward": steps + 0.0, "episode_id": 0 * steps, "episode_step": steps, **ends})
    assert buffer[:].steps.tolist() == (20 - steps).tolist()
    assert buffer[:].reward.sum(1).tolist() == [steps[k:].sum() for k in steps]


@pytest.mark.parametrize("size", [0, 1, 17, 5000, 6001])
def test_row_46_priorities_load_without_a_walk_from_each_leaf(size, monkeypatch):
    saved, loaded = PrioritizedReplayBuffer(6000), PrioritizedReplayBuffer(6000)
    if size:
        saved.push({"x": np.arange(size)})
        saved.update_priorities(np.arange(len(saved)), np.random.default_rng(0).random(len(saved)))
    monkeypatch.delattr(SumTree, "set")
    loaded.load_state_dict(saved.state_dict())
    np.testing.assert_equal(loaded._tree._levels, saved._tree._levels)
    if size:
        np.testing.assert_equal(as_arrays(loaded.sample(64)), as_arrays(saved.sample(64)))


@pytest.mark.parametrize("slots", [3, -1, slice(2, None, 3), slice(None, None, -2), [4, 0, -2]])
def test_slots_are_chosen_as_in_an_array(slots):
    buffer = ReplayBuffer(20)
    buffer.push({"x": np.arange(9)})
    assert buffer[slots].x.tolist() == np.atleast_1d(np.arange(9)[slots]).tolist()
