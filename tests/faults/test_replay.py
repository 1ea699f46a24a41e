"""Rows 14 to 16: replay gives what a slow and obvious buffer would."""

import tracemalloc

import numpy as np
import pytest
import torch

from rlweave.data import PrioritizedReplayBuffer, ReplayBuffer
from rlweave.framework.batch import as_arrays
from rlweave.framework.errors import ConfigError
from rlweave.policies.nn.returns import n_step_target
from tests.data.reference import assert_holds, collections, noise, sliding


@pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer])
@pytest.mark.parametrize("phantoms", [False, True])
def test_row_14_n_step_returns_after_many_wraps(kind, phantoms):
    buffer, history = kind(10, n_step=3), []
    for trajectories, rows in collections(0, 2, [1, 2, 1, 7, 3] * 10, phantoms):
        buffer.push(trajectories)
        history += rows
        assert_holds(buffer, history)
    assert len(history) > 15 * buffer.capacity


def test_row_14_gamma_is_raised_to_the_steps_really_taken():
    buffer, history, seen = ReplayBuffer(10, n_step=3), [], set()
    for trajectories, rows in collections(1, 2, [3] * 20):
        buffer.push(trajectories)
        history += rows
        batch = buffer.sample(8)
        value = torch.full((8,), 1000.0)
        targets = n_step_target(
            batch["reward"], value, batch["terminated"], gamma=0.5, steps=batch["steps"]
        ).tolist()
        for target, (episode, step) in zip(targets, batch["obs"]["keys"].tolist(), strict=True):
            path = [x for x in history if x["episode_id"] == episode][int(step) :][:3]
            expected = 0 if path[-1]["terminated"] else 1000
            for row in reversed(path):
                expected = row["reward"] + 0.5 * expected
            assert target == pytest.approx(expected)
            seen.add((len(path), path[-1]["terminated"]))
    assert len(seen) == 6


def test_row_15_only_filled_slots_at_the_expected_rates():
    buffer, rng = PrioritizedReplayBuffer(500, alpha=0.6, beta=0.4), np.random.default_rng(0)
    buffer.push({"x": np.arange(100)})
    for _ in range(500):
        batch = as_arrays(buffer.sample(32))
        np.testing.assert_array_equal(batch["x"], batch["slot"])
        assert batch["slot"].max() < 100
        assert ((batch["weight"] > 0) & (batch["weight"] <= 1)).all()
        buffer.update_priorities(batch["slot"], 10 ** rng.uniform(-9, 9, 32) * (rng.random() < 0.9))
    priorities = rng.uniform(0.5, 5, 100)
    buffer.update_priorities(np.arange(100), priorities)
    rates = priorities**0.6 / (priorities**0.6).sum()
    slots = np.concatenate([buffer.sample(64)["slot"].numpy() for _ in range(2000)])
    np.testing.assert_allclose(np.bincount(slots) / len(slots), rates, rtol=0.12)
    batch = as_arrays(buffer.sample(64))
    weights = (100 * rates[batch["slot"]]) ** -0.4
    np.testing.assert_allclose(batch["weight"], weights / weights.max(), rtol=1e-5)


@pytest.mark.parametrize("capacity", [1, 500])
@pytest.mark.parametrize("priority", [0.0, 1e30])
def test_row_15_one_item(capacity, priority):
    buffer = PrioritizedReplayBuffer(capacity)
    buffer.push({"x": np.array([7])})
    buffer.update_priorities(np.array([0]), np.array([priority]))
    batch = buffer.sample(9)
    assert (batch["x"].tolist(), batch["weight"].tolist()) == ([7] * 9, [1] * 9)


@pytest.mark.parametrize("axis", [0, 2])
def test_row_16_stacked_frames_in_a_dict_are_stored_once(axis):
    def episode(seed, dtype):
        obs, next_obs = sliding(noise(seed, 26, 40, 40).astype(dtype), axis=axis)
        steps = np.arange(25)
        return {
            "obs": {"camera": obs, "time": steps},
            "next_obs": {"camera": next_obs, "time": steps + 1},
            "reward": steps.astype(np.float32),
            "terminated": steps == 24,
            "truncated": steps < 0,
            "episode_id": np.full(25, seed),
            "episode_step": steps,
        }

    framed, plain = ReplayBuffer(190, n_step=3), ReplayBuffer(190, n_step=3)
    plain.push([episode(seed, np.int16) for seed in range(8)])
    episodes = [episode(seed, np.uint8) for seed in range(8)]
    tracemalloc.start()
    framed.push(episodes)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 1.25 * 8 * 26 * 40 * 40
    sample = as_arrays(framed.sample(300))
    assert sample["obs"]["camera"].dtype == sample["next_obs"]["camera"].dtype == np.uint8
    np.testing.assert_equal(sample, as_arrays(plain.sample(300)))


def test_row_16_a_buffer_larger_than_memory_is_refused_before_it_is_allocated():
    frames = np.zeros((1, 4, 1000, 1000), np.uint8)
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match="lower its capacity"):
            PrioritizedReplayBuffer(10**13, n_step=3)
        with pytest.raises(ConfigError, match=r"needs at least 50,000\.0 GB"):
            ReplayBuffer(50_000_000).push(
                {"obs": {"camera": frames}, "next_obs": {"camera": frames}}
            )
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()
