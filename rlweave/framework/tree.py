"""Nested dictionaries of arrays or tensors: the plain form of a `Batch`. A leaf is a tree too."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

Tree: TypeAlias = Any
Path: TypeAlias = tuple[str, ...]


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to each leaf of `tree`, with the matching leaves of `others`."""
    if type(tree) is not dict:
        return function(tree, *others)
    if others:
        return {k: map_leaves(function, v, *[o[k] for o in others]) for k, v in tree.items()}
    return {k: map_leaves(function, v) if type(v) is dict else function(v) for k, v in tree.items()}


def flatten(tree: Tree, prefix: Path = ()) -> dict[Path, Any]:
    """The leaves by their paths."""
    if type(tree) is not dict:
        return {prefix: tree}
    flat = {}
    for key, value in tree.items():
        if type(value) is dict:
            flat.update(flatten(value, (*prefix, key)))
        else:
            flat[(*prefix, key)] = value
    return flat


def unflatten(items: Iterable[tuple[Path, Any]]) -> Tree:
    """The tree with these leaves at these paths."""
    tree: dict[str, Any] = {}
    for path, leaf in items:
        if not path:
            return leaf
        node = tree
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = leaf
    return tree


def leaf_at(tree: Tree, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def first_leaf(tree: Tree) -> Any:
    return next(iter(flatten(tree).values())) if type(tree) is dict else tree


def is_arrays(tree: Tree) -> bool:
    """Whether it is a plain tree whose every leaf is a NumPy array."""
    if type(tree) is not dict:
        return type(tree) is np.ndarray
    for value in tree.values():  # a generator would cost more than the loop
        if type(value) is not np.ndarray and not is_arrays(value):
            return False
    return True
