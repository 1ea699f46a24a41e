from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box

from rlweave import every, phase, phases
from rlweave.data import DangerBuffer, Demonstrations, ReplayBuffer, save_demonstrations
from rlweave.data.rollout import EpisodeStorage
from rlweave.framework import ConfigError, as_batch
from rlweave.framework.batch import as_arrays
from rlweave.middleware import (
    curiosity_rewarder,
    epochs,
    gae_estimator,
    monte_carlo_estimator,
    override_counter,
    reward_clipper,
    reward_normalizer,
    trainer,
)
from rlweave.testing import FakePolicy, run_middleware
from tests.datasets import labelled


def steps(dtype=None, **changes):
    """Six steps in one environment: an episode that fails, an autoreset step, and one cut off."""
    obs = np.arange(6, dtype=np.float32)
    flags = {
        "terminated": [0, 0, 1, 0, 0, 0],
        "truncated": [0, 0, 0, 0, 0, 1],
        "failed": [0, 0, 1, 0, 0, 0],
        "valid": [1, 1, 1, 0, 1, 1],
    }
    data = {name: np.array(x, dtype or bool) for name, x in flags.items()} | {
        "reward": np.array([1, 2, 3, 0, 5, 1], dtype or np.float32),
        "episode_id": np.array([0, 0, 0, 0, 1, 1], dtype or int),
        "episode_step": np.array([0, 1, 2, 3, 0, 1], dtype or int),
    }
    data |= {"obs": obs, "action": obs, "next_obs": obs + 1} | changes
    data = {name: np.asarray(x)[:, None] for name, x in data.items()}
    return data | {"inference_output": {"overridden": data["failed"]}}


def through(make, *fields):
    def run(data):
        ctx = run_middleware(make(), trajectories=as_batch(data))
        return [as_arrays(ctx.trajectories[field]) for field in fields], ctx.metrics.summary()

    return run


def cut(data):
    storage = EpisodeStorage()
    storage.add(data)
    return [as_arrays(episode) for episode in storage.take(9)]


def monte_carlo(data):
    episode = as_batch({name: data[name][4:, 0] for name in ("reward", "terminated")})
    run_middleware(monte_carlo_estimator(FakePolicy(value=0.5, gamma=0.5)), episodes=[episode])
    return episode.returns.tolist(), episode.advantage.tolist()


def replayed(data):
    buffer = ReplayBuffer(9, n_step=2)
    buffer.push(data)
    return as_arrays(buffer[:])


def labels(data):
    buffer = DangerBuffer(9, horizon=2, holdout_period=None)
    buffer.push(data)
    return {kind: as_arrays(each[:]) for kind, each in buffer.training.items()}


def minibatch(length):
    feed = lambda: epochs(batch_size=6, sequence_length=length)  # noqa: E731
    return lambda data: as_arrays(run_middleware(feed(), trajectories=data).train_data.obs)


def shown(data):
    episode = {name: x[:3, 0] for name, x in data.items() if name != "inference_output"}
    return Demonstrations(*[Box(-9, 9, ())] * 2, [episode]).episodes[0]["terminated"].dtype == bool


NOVELTY = SimpleNamespace(novelty=lambda obs: obs)
USERS = {
    "gae": through(lambda: gae_estimator(FakePolicy(value=0.5)), "advantage", "returns"),
    "normalizer": through(lambda: reward_normalizer(0.9), "reward"),
    "clipper": through(lambda: reward_clipper(1.5), "reward"),
    "curiosity": through(lambda: curiosity_rewarder(NOVELTY, 0.9), "reward"),
    "overrides": through(override_counter),
    "monte carlo": monte_carlo,
    "episodes": cut,
    "replay": replayed,
    "danger": labels,
    "epochs": minibatch(None),
    "sequences": minibatch(3),
    "demonstrations": shown,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.uint8])
@pytest.mark.parametrize("user", USERS)
def test_row_40_numbers_mean_what_booleans_do(user, dtype):
    np.testing.assert_equal(USERS[user](steps(dtype)), USERS[user](steps()))


@pytest.mark.parametrize("odd", [0.5, -1, np.nan])
@pytest.mark.parametrize("user", ["gae", "episodes", "replay", "danger", "demonstrations"])
def test_row_40_a_flag_with_no_plain_meaning_is_refused_by_name(user, odd):
    with pytest.raises(ConfigError, match="terminated must hold true or false"):
        USERS[user](steps(terminated=[0, 0, odd, 0, 0, 0]))


def test_row_40_a_buffer_takes_flags_and_rewards_whose_dtype_changes():
    buffer = ReplayBuffer(9)
    buffer.push({"terminated": np.array([False]), "reward": np.array([1])})
    buffer.push({"terminated": np.array([1.0]), "reward": np.array([0.5])})
    assert buffer[:].terminated.tolist() == [False, True]
    assert buffer[:].reward.tolist() == [1, 0.5]
    with pytest.raises(ConfigError, match="not 'False'"):
        buffer.push({"terminated": np.array(["False"]), "reward": np.array([0.5])})


def test_row_40_ids_that_come_as_floats_stay_distinct():
    buffer = ReplayBuffer(9)
    buffer.push({"episode_id": 2.0**40 + np.arange(2)})
    assert buffer[:].episode_id.tolist() == [2**40, 2**40 + 1]


def test_row_40_flags_with_a_further_axis_are_not_taken_for_environments():
    with pytest.raises(ConfigError, match=r"one flag a row"):
        ReplayBuffer(9).push({"obs": np.zeros((4, 3)), "terminated": np.zeros((4, 1))})


@pytest.mark.parametrize(
    "call",
    [
        lambda: trainer(FakePolicy(), counts="no"),
        lambda: every(iterations=2, at_start="false"),
        lambda: phases(phase(), cycle="False"),
        lambda: save_demonstrations(labelled([1]), "unused", overwrite="no"),
    ],
)
def test_row_40_text_is_not_taken_for_true(call):
    with pytest.raises(ConfigError, match="must be true or false"):
        call()
