"""Sequences from buffers and datasets, whose observations say where each step belongs."""

import numpy as np
import pytest
import torch

from rlweave import OnlineRLContext
from rlweave.data import PrioritizedReplayBuffer, ReplayBuffer, WeightedMix, dataset_from_arrays
from rlweave.data.sequences import Window
from rlweave.framework import ConfigError
from rlweave.framework.batch import as_arrays, as_batch
from rlweave.framework.tree import flatten
from rlweave.middleware import data_fetcher
from rlweave.policies.core.memory import as_rows, by_sequence

ENVS = 3


def rollouts(count, steps, seed=0):
    """An observation is [environment, episode, step], and a reward is the step."""
    rng, place = np.random.default_rng(seed), np.zeros((ENVS, 3), np.float32)
    place[:, 0] = place[:, 1] = range(ENVS)
    for _ in range(count):
        rows = []
        for _ in range(steps):
            ends = rng.random((2, ENVS)) < 0.06
            after = place + np.float32([0, 0, 1])
            rows.append(
                {"obs": place, "next_obs": after, "reward": place[:, 2], "action": place[:, :1] / 4}
                | {"terminated": ends[0], "truncated": ends[1], "valid": np.ones(ENVS, bool)}
                | {"episode_id": place[:, 1].astype(int), "episode_step": place[:, 2].astype(int)}
            )
            fresh = place * np.float32([1, 1, 0]) + np.float32([0, ENVS, 0])
            place = np.where(ends.any(0)[:, None], fresh, after)
        yield as_batch({name: np.stack([row[name] for row in rows]) for name in rows[0]})


def filled(kind, n_step=1):
    """With the steps that it holds. A buffer has wrapped round, in the middle of a rollout."""
    pushed = [*rollouts(9, 5)]
    if kind == "dataset":
        names = "obs", "action", "reward", "next_obs", "terminated", "truncated"
        pushed[-1].truncated[-1] = True
        order = np.random.default_rng(0).permutation(9 * 5 * ENVS)
        rows = {x: torch.cat([each[x].flatten(0, 1) for each in pushed])[order] for x in names}
        return dataset_from_arrays(**rows, n_step=n_step), {*map(tuple, rows["obs"].tolist())}
    buffer = (PrioritizedReplayBuffer if "prior" in kind else ReplayBuffer)(66, n_step=n_step)
    if "tensor" in kind:
        buffer.keep_on(torch.device("cpu"))
    if kind != "asked late":
        buffer.keep_sequences()
    for each in pushed:
        buffer.push(each)
    return buffer, {*map(tuple, buffer[np.arange(66)].obs.tolist())}


KINDS = ["arrays", "tensors", "priorities", "priorities on tensors", "asked late", "dataset"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_sequence_is_one_stretch_of_one_episode_that_the_buffer_still_holds(kind):
    source, held = filled(kind)
    batch = as_arrays(source.sample(300, window=Window(5, 3)))
    assert batch["obs"].shape == (300, 8, 3) and batch["learned"].shape == (300, 5)
    for obs, valid, learned in zip(batch["obs"], batch["valid"], batch["learned"], strict=True):
        real = obs[valid]
        assert valid[: len(real)].all() and learned.max() < len(real)
        assert np.array_equal(real, real[0] + np.arange(len(real))[:, None] * [0, 0, 1])
        assert {*map(tuple, real.tolist())} <= held
        assert learned.min() == 3 or (*real[0, :2], real[0, 2] - 1) not in held
    assert batch["valid"].all(1).any() and not batch["valid"].all()


@pytest.mark.parametrize("kind", ["arrays", "tensors", "dataset"])
def test_every_step_is_learned_from_equally_often(kind):
    source, held = filled(kind)
    batch = as_arrays(source.sample(60_000, window=Window(6, 2)))
    seen = batch["obs"][np.arange(60_000)[:, None], batch["learned"]].reshape(-1, 3)
    counts = np.unique(seen @ [10**6, 10**3, 1], return_counts=True)[1]
    assert len(counts) == len(held)
    np.testing.assert_allclose(counts, counts.mean(), rtol=0.2)


@pytest.mark.parametrize("kind", ["arrays", "tensors", "dataset"])
def test_a_target_of_several_steps_stops_where_the_episode_does(kind):
    source, held = filled(kind, n_step=3)
    batch = source.sample(100, window=Window(4, 2))
    rows = as_arrays(as_rows(None, {name: batch[name] for name in batch.keys()}))  # noqa: SIM118
    for obs, after, rewards in zip(rows["obs"], rows["next_obs"], rows["reward"], strict=True):
        steps = [obs[2] + k for k in range(3) if (*obs[:2], obs[2] + k) in held]
        assert rewards.tolist() == steps + [0] * (3 - len(steps))
        assert after.tolist() == [*obs[:2], steps[-1] + 1]


def test_a_sequence_has_one_priority_that_leans_to_its_largest_error():
    errors = {"priority": torch.tensor([1.0, 3.0, 0.0, 0.0])}
    assert by_sequence(errors, 2)["priority"].tolist() == pytest.approx([2.9, 0])
    buffer, _ = filled("priorities")
    buffer.update_priorities(np.arange(66), np.where(np.arange(66) == 40, 1e9, 0.0))
    batch, wanted = as_arrays(buffer.sample(50, window=Window(4))), as_arrays(buffer[[40]])["obs"]
    assert (batch["slot"] == 40).all()
    assert all(
        (x[k] == wanted).all(1).any() for x, k in zip(batch["obs"], batch["learned"], strict=True)
    )


def test_the_buffer_holds_no_more_for_longer_sequences():
    def size(length):
        buffer, _ = filled("asked late")
        buffer.sample(2, window=Window(length, length))
        return sum(getattr(x, "nbytes", 0) for x in flatten(buffer.state_dict()).values())

    assert size(2) == size(200) > 0


def test_a_mix_gives_sequences_from_each_part():
    parts = {"own": filled("arrays")[0], "logged": filled("dataset")[0]}
    fetch = data_fetcher(WeightedMix(parts, {"own": 1, "logged": 1}), 8, sequence_length=3)
    next(fetch(ctx := OnlineRLContext()))
    assert ctx.train_data.obs.shape == (8, 3, 3) and ctx.train_data.source.sum() == 4


def test_what_cannot_give_sequences_is_refused():
    with pytest.raises(ConfigError, match="give sequence_length too"):
        data_fetcher(ReplayBuffer(9), 2, burn_in=3)
    buffer = ReplayBuffer(9)
    buffer.push({"obs": np.zeros((2, 1)), "reward": np.zeros(2)})
    with pytest.raises(ConfigError, match=r"sequences need .* in the data, or whole episodes"):
        data_fetcher(buffer, 2, sequence_length=3)
