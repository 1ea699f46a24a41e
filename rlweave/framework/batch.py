"""`Batch`, the tree of batched tensors that middleware pass to each other.

A field named like a method (`keys`, `values`, `shape`) hides that method of a treetensor, and
users' observations may have such keys. So the library works on `as_dict(batch)`.
"""

import traceback
import warnings
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rlweave.framework.errors import suggest
from rlweave.framework.tree import Tree, is_arrays, map_leaves

with warnings.catch_warnings():
    # Both packages call deprecated parts of torch and NumPy as they load.
    warnings.simplefilter("ignore", FutureWarning)
    warnings.simplefilter("ignore", DeprecationWarning)
    import treetensor.torch
    from treevalue import TreeValue
    from treevalue.tree.common import create_storage

Batch: TypeAlias = treetensor.torch.Tensor


def as_batch(tree: Tree) -> Any:
    """A `Batch` that shares memory with a nested dict of tensors or arrays.

    A single array gives a tensor. Prefer this to `Batch(a_dict)`, which formats every leaf as
    text and is hundreds of times slower.
    """
    if type(tree) is dict:
        return _wrap(_tensors(tree))
    if isinstance(tree, TreeValue):
        return tree
    converted = _tensor(tree)
    return _wrap(converted) if type(converted) is dict else converted


def _wrap(tensors: dict[str, Any]) -> Batch:
    # Past treetensor's metaclass and constructor, which only convert what is converted already.
    batch = TreeValue.__new__(Batch, storage := create_storage(tensors))
    TreeValue.__init__(batch, storage)
    return batch


def _tensors(tree: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: torch.from_numpy(x)
        if type(x) is np.ndarray
        else x
        if type(x) is Tensor
        else _tensors(x)
        if type(x) is dict
        else _tensor(x)
        for key, x in tree.items()
    }


def as_dict(batch: Any) -> Tree:
    """The tensors of a `Batch` as nested dicts. Tensors and plain trees pass through."""
    return TreeValue._detach(batch).dump() if isinstance(batch, TreeValue) else batch


def as_arrays(batch: Any) -> Tree:
    """A `Batch` or tensor as NumPy arrays, which share its memory on the CPU."""
    if type(batch) is Tensor:
        return batch.numpy(force=True)
    return batch if is_arrays(batch) else map_leaves(_array, as_dict(batch))


def _tensor(leaf: Any) -> Any:
    if type(leaf) is np.ndarray:
        return torch.from_numpy(leaf)
    if isinstance(leaf, Tensor):
        return leaf
    if isinstance(leaf, TreeValue):
        return as_dict(leaf)
    return _tensors(leaf) if isinstance(leaf, Mapping) else torch.as_tensor(leaf)


def _array(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.numpy(force=True)
    return as_arrays(leaf) if isinstance(leaf, TreeValue) else np.asarray(leaf)


def missing_field(error: AttributeError) -> str | None:
    """What to say if the error is a Batch's, which would blame one of its tensors."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    reader = ""
    for frame in frames:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("treetensor", "treevalue"):
            reader = frame.f_code.co_name
        elif isinstance(batch := frame.f_locals.get("self"), TreeValue):
            advice = suggest(error.name or "", as_dict(batch))
            return f"{reader} reads {error.name!r} from a Batch that has no such field; {advice}"
    return None
