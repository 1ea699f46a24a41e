import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch

from rlweave import Batch
from rlweave.framework.batch import as_arrays, as_batch, as_dict
from rlweave.framework.tree import flatten, map_leaves, unflatten


def test_a_batch_is_a_treetensor_that_shares_memory():
    goal = np.arange(3.0)
    batch = as_batch({"obs": {"goal": goal}, "reward": torch.ones(3)})
    assert type(batch).__module__ == "treetensor.torch.tensor"
    batch.obs.goal[0] = 7
    assert goal[0] == 7
    assert np.shares_memory(as_arrays(batch)["obs"]["goal"], goal)
    assert batch[1:].obs.goal.tolist() == [1, 2]


@pytest.mark.parametrize("key", ["keys", "values", "items", "shape", "size", "a.b", ""])
def test_keys_that_hide_methods_survive(key):
    batch = as_batch({key: np.array([1]), "obs": as_batch({key: np.array([2])})})
    for each in (batch, copy.deepcopy(batch)):
        assert map_leaves(np.ndarray.tolist, as_arrays(each)) == {key: [1], "obs": {key: [2]}}


def test_any_mapping_becomes_a_batch_and_a_leaf_stays_a_tensor():
    batch = as_batch(OrderedDict(obs=OrderedDict(x=[1, 2])))
    assert isinstance(batch, Batch)
    assert as_dict(batch)["obs"]["x"].tolist() == [1, 2]
    assert as_batch(batch) is batch
    assert type(as_batch(np.zeros(2))) is torch.Tensor


def test_flatten_and_unflatten():
    tree = {"a": {"b": 1, "c": {"d": 2}}, "e": 3}
    assert flatten(tree) == {("a", "b"): 1, ("a", "c", "d"): 2, ("e",): 3}
    assert unflatten(flatten(tree).items()) == tree
    assert unflatten(flatten(5).items()) == 5
