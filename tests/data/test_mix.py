import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlweave.data import NamedMix, PrioritizedReplayBuffer, ReplayBuffer, WeightedMix
from rlweave.framework.batch import as_batch
from rlweave.framework.errors import ConfigError


def holding(*values, kind=ReplayBuffer, capacity=10):
    buffer = kind(capacity)
    buffer.push({"x": np.array(values)})
    return buffer


@given(st.lists(st.integers(0, 9), min_size=1, max_size=4).filter(any), st.integers(1, 99))
def test_a_weighted_batch_has_each_buffers_share(weights, size):
    buffers = {f"b{k}": holding(k) for k in range(len(weights))}
    mix = WeightedMix(buffers, dict(reversed(list(zip(buffers, weights, strict=True)))))
    batch = mix.sample(size)
    counts = np.bincount(batch["x"].numpy(), minlength=len(weights))
    assert batch["x"].equal(batch["source"])
    assert counts.sum() == size
    np.testing.assert_allclose(counts, size * np.array(weights) / sum(weights), atol=1.0001)
    assert not counts[np.array(weights) == 0].any()
    assert mix.slots_of(batch) is None


def test_a_mix_is_ready_when_every_share_is_there():
    buffers = {"a": holding(1, 2, 3), "b": holding(4), "unused": ReplayBuffer(5)}
    mix = WeightedMix(buffers, {"a": 3, "b": 1, "unused": 0})
    assert [mix.is_ready(size) for size in (4, 8)] == [True, False]
    named = NamedMix({"a": buffers["a"], "b": buffers["b"]})
    assert [named.is_ready(size) for size in (1, 2)] == [True, False]


def test_a_mix_asks_a_member_that_knows_when_it_is_ready():
    buffers = {"a": holding(1, 2, 3), "fussy": holding(1, 2, 3)}
    buffers["fussy"].is_ready = lambda size: False
    assert not NamedMix(buffers).is_ready(2)
    assert not WeightedMix(buffers, {"a": 1, "fussy": 1}).is_ready(2)
    assert WeightedMix(buffers, {"a": 1, "fussy": 0}).is_ready(2)


def test_a_mix_that_could_never_be_ready_says_so():
    buffers = {"small": holding(1, capacity=2)}
    for mix in (NamedMix(buffers), WeightedMix(buffers, {"small": 1})):
        with pytest.raises(ConfigError, match="'small' holds at most 2"):
            mix.is_ready(3)


def test_weighted_priorities_reach_their_own_buffer():
    prioritized = holding(1, 2, kind=PrioritizedReplayBuffer)
    mix = WeightedMix({"a": holding(0), "b": prioritized}, {"a": 1, "b": 1})
    batch = mix.sample(4, beta=1.0)
    assert (batch["x"].tolist(), batch["weight"].tolist()) == ([0, 0, 1, 2], [1] * 4)
    mix.update_priorities(mix.slots_of(batch), torch.tensor([1e9, 1e9, 0, 1e9]))
    assert prioritized.sample(50)["x"].tolist() == [2] * 50


def test_named_priorities_reach_their_own_buffer():
    prioritized = holding(1, 2, kind=PrioritizedReplayBuffer)
    mix = NamedMix({"keys": holding(0), "values": prioritized})
    batch = mix.sample(2, beta=1.0)
    assert (batch["keys"]["x"].tolist(), batch["values"]["x"].tolist()) == ([0, 0], [1, 2])
    priorities = as_batch({"keys": torch.ones(2), "values": torch.tensor([1e9, 0])})
    mix.update_priorities(mix.slots_of(batch), priorities)
    assert prioritized.sample(50)["x"].tolist() == [1] * 50
    with pytest.raises(ConfigError, match="by name"):
        mix.update_priorities(mix.slots_of(batch), torch.ones(2))


@pytest.mark.parametrize("weights", [{"a": 1}, {"a": 0, "b": 0}, {"a": 2, "b": -1}])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ConfigError, match="weight"):
        WeightedMix({"a": holding(0), "b": holding(1)}, weights)


def test_buffers_of_different_shapes_cannot_share_a_batch():
    with pytest.raises(ConfigError, match="same shapes"):
        WeightedMix({"a": holding(0), "b": holding([1, 2])}, {"a": 1, "b": 1}).sample(2)
