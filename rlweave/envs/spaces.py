"""Turns the values of a Gymnasium space into trees of arrays, and back.

A Dict becomes a dict and a Tuple a dict with the keys "0", "1", …. Values keep the environment's
own units and offsets; only their dtypes change, to ones that torch computes with.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from gymnasium import spaces

from rlweave.envs.values import as_legal
from rlweave.framework.errors import ConfigError
from rlweave.framework.tree import Path, Tree, leaf_at, unflatten

_UNBOUNDED = 1e30  # environments write float32's largest number when they mean infinity


class BoxToNormalize(spaces.Box):
    """Raw observations that the policy must normalise, in place of `NormalizeObservation`."""


class PrivilegedDict(spaces.Dict):
    """A simulator's observation groups, of which the actor must not see all."""

    actor_keys: tuple[str, ...]
    critic_keys: tuple[str, ...]
    doubtful_keys: tuple[str, ...] = ()  # kept from the actor, though they may be meant for it


@dataclass(frozen=True)
class Leaf:
    """One Box, Discrete, MultiDiscrete or MultiBinary inside a space."""

    name: str  # for messages, such as obs['camera']
    keys: tuple[Any, ...]  # where it is in the environment's value
    path: Path  # where it is in the tree
    space: Any
    shape: tuple[int, ...]
    dtype: np.dtype  # in the tree

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def is_box(self) -> bool:
        return isinstance(self.space, spaces.Box)

    @property
    def is_image(self) -> bool:
        """A Box of at least 8×8 that has channels, or that holds bytes from 0 to 255."""
        if not self.is_box or sum(side >= 8 for side in self.shape) < 2:
            return False
        is_bytes = self.space.dtype == np.uint8 and self.space.high.max() == 255
        return len(self.shape) in (3, 4) or (len(self.shape) == 2 and bool(is_bytes))

    def choices(self) -> tuple[np.ndarray, np.ndarray]:
        """For a discrete leaf, each element's first value and number of values."""
        if isinstance(self.space, spaces.MultiBinary):
            return np.zeros(self.size, np.int64), np.full(self.size, 2)
        sizes = self.space.n if isinstance(self.space, spaces.Discrete) else self.space.nvec
        return np.ravel(self.space.start).astype(np.int64), np.ravel(sizes).astype(np.int64)

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """For a Box, each element's bounds, with huge ones given as infinite."""
        low, high = (np.ravel(b).astype(np.float64) for b in (self.space.low, self.space.high))
        return np.where(low < -_UNBOUNDED, -np.inf, low), np.where(high > _UNBOUNDED, np.inf, high)


class Codec:
    """Converts between one space's values and their leaves: a list of arrays in a fixed order."""

    def __init__(self, space: spaces.Space, *, is_action: bool = False) -> None:
        self.space = space
        try:
            self.leaves = list(_leaves(space, "action" if is_action else "obs", (), is_action))
            if not self.leaves:
                raise ConfigError(f"{space} holds nothing; give it a Box or a Discrete")
        except ConfigError as error:
            raise ConfigError(f"{error}{'' if is_action else _filter_advice(space)}") from None
        self.is_plain = not self.leaves[0].path
        self._converters = [_converter(leaf.space) for leaf in self.leaves]
        # For rows that are `legal` already, float32 needs only a copy.
        self._finishers = [
            np.ndarray.copy if leaf.space.dtype == np.float32 else self._converters[k]
            for k, leaf in enumerate(self.leaves)
        ]
        discrete = [leaf.choices()[1] for leaf in self.leaves if not leaf.is_box]
        # How many values each discrete element has. An action mask has one flag for each value.
        self.choice_sizes = np.concatenate([np.zeros(0, np.int64), *discrete])

    def pick(self, value: Any) -> list[Any]:
        """The leaves of one value, or of a vector environment's batch, as they are."""
        return [value] if self.is_plain else [leaf_at(value, leaf.keys) for leaf in self.leaves]

    def read(self, value: Any, batch: tuple[int, ...] = ()) -> list[np.ndarray]:
        """Checked copies of the leaves, in the tree's dtypes."""
        if self.is_plain and type(value) is np.ndarray:
            leaf = self.leaves[0]
            if value.dtype is leaf.dtype and value.shape == batch + leaf.shape:
                return [value.copy()]
        try:
            given = [np.asarray(part) for part in self.pick(value)]
            arrays = [given[k].astype(leaf.dtype, "C") for k, leaf in enumerate(self.leaves)]
        except (LookupError, TypeError, ValueError) as error:
            raise ConfigError(f"the value does not fit its space, {self.space}: {error}") from error
        for leaf, part, array in zip(self.leaves, given, arrays, strict=True):
            if array.shape != (*batch, *leaf.shape):
                raise ConfigError(
                    f"{leaf.name} has shape {array.shape}, but its space, {leaf.space}, "
                    f"calls for {(*batch, *leaf.shape)}"
                )
            if part.dtype != leaf.dtype and leaf.dtype.kind != "f" and (part != array).any():
                raise ConfigError(
                    f"{leaf.name} holds {part[part != array][0]}, which its space, {leaf.space}, "
                    "cannot; declare the dtype that the environment really gives"
                )
        return arrays

    def to_tree(self, arrays: Sequence[Any]) -> Tree:
        if self.is_plain:
            return arrays[0]
        return unflatten((leaf.path, arrays[k]) for k, leaf in enumerate(self.leaves))

    def from_tree(self, tree: Tree) -> list[Any]:
        return [tree] if self.is_plain else [leaf_at(tree, leaf.path) for leaf in self.leaves]

    def to_values(self, arrays: Sequence[np.ndarray], *, are_legal: bool = False) -> list[Any]:
        """One value for each row: a fresh copy, inside the bounds, in the space's own dtypes."""
        convert = self._finishers if are_legal else self._converters
        if self.is_plain:
            return _rows(self.leaves[0], convert[0](arrays[0]))
        columns = [_rows(x, convert[k](arrays[k])) for k, x in enumerate(self.leaves)]
        return [_nest(self.space, iter(row)) for row in zip(*columns, strict=True)]

    def legal(self, k: int, array: np.ndarray) -> np.ndarray:
        """Rows of leaf `k` as the environment would get them, but in the tree's dtype."""
        return self._converters[k](array).astype(array.dtype, copy=False)

    def to_batched_value(self, arrays: Sequence[np.ndarray]) -> Any:
        """Like `to_values`, in the form that a vector environment takes."""
        if self.is_plain:
            return self._converters[0](arrays[0])
        return _nest(self.space, (convert(arrays[k]) for k, convert in enumerate(self._converters)))

    def nest(self, arrays: Sequence[np.ndarray]) -> Any:
        """The leaves, unchanged, in the space's own dicts and tuples."""
        return _nest(self.space, iter(arrays))

    def flat_mask(self, mask: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        """A mask as one flag per value. It may come nested, as `space.sample` takes it."""
        pieces = [np.reshape(piece, (*batch, -1)) for piece in _pieces(mask, self.space)]
        flat = np.concatenate(pieces, -1) if pieces else np.zeros(0)
        if flat.shape[-1] != self.choice_sizes.sum():
            raise ConfigError(
                f"the action mask has {flat.shape[-1]} flags, but {self.space} has "
                f"{self.choice_sizes.sum()} discrete values; give one flag for each, or turn "
                "masks off with mask_key=None"
            )
        return as_legal(flat)

    def sample(self, rng: np.random.Generator, rows: int, mask: np.ndarray | None) -> Tree:
        """Uniformly random values, legal under the mask. Unbounded elements are normal."""
        scores = rng.random((rows, self.choice_sizes.sum())) + (0 if mask is None else mask)
        pieces = iter(np.split(scores, np.cumsum(self.choice_sizes)[:-1], axis=1))
        arrays = []
        for leaf in self.leaves:
            if leaf.is_box:
                flat = _sample_box(leaf, rng, rows)
            else:
                flat = np.stack([first + next(pieces).argmax(1) for first in leaf.choices()[0]], 1)
            arrays.append(flat.astype(leaf.dtype).reshape(rows, *leaf.shape))
        return self.to_tree(arrays)


def _sample_box(leaf: Leaf, rng: np.random.Generator, rows: int) -> np.ndarray:
    low, high = leaf.bounds()
    bounded, is_real = np.isfinite(high - low), np.dtype(leaf.space.dtype).kind == "f"
    margin = 0.0 if is_real else 0.5  # so that rounding gives the two ends their full share
    normal = rng.standard_normal((rows, leaf.size))
    ends = np.where(bounded, low - margin, 0), np.where(bounded, high + margin, 1)
    flat = np.select(
        [bounded, np.isfinite(low), np.isfinite(high)],
        [rng.uniform(*ends, normal.shape), low + abs(normal), high - abs(normal)],
        normal,
    )
    return flat if is_real else np.rint(flat).clip(low, high)


def _children(space: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(space, spaces.Dict):
        return list(space.spaces.items())
    return list(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def _leaves(space: Any, name: str, keys: tuple[Any, ...], is_action: bool) -> Iterator[Leaf]:
    children = _children(space)
    if (children or (keys and children == [])) and len({str(key) for key, _ in children}) == len(
        children
    ):
        for key, child in children:
            yield from _leaves(child, f"{name}[{key!r}]", (*keys, key), is_action)
        return
    if not isinstance(
        space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    ):
        raise ConfigError(
            f"{name} is {space}, which no recipe can use; wrap the environment so that it has "
            "only Box, Discrete, MultiDiscrete and MultiBinary, in any Tuple or Dict that has "
            "distinct keys"
        )
    dtype: np.dtype = np.dtype(np.int64)
    if isinstance(space, spaces.Box) and (is_action or np.issubdtype(space.dtype, np.floating)):
        dtype = np.dtype(np.float32)
    elif not is_action and isinstance(space, spaces.Box | spaces.MultiBinary):
        own = np.dtype(space.dtype)  # torch has few operations on unsigned types above 8 bits
        dtype = own if own.kind != "u" or own.itemsize == 1 else dtype
    yield Leaf(name, keys, tuple(map(str, keys)), space, tuple(space.shape or ()), dtype)


def _filter_advice(space: Any) -> str:
    """For a Dict with parts of no use, such as MiniGrid's mission: the wrapper that drops them."""
    usable = []
    for key, child in space.items() if isinstance(space, spaces.Dict) else ():
        with suppress(ConfigError):
            usable += [key] * bool([*_leaves(child, "", (key,), False)])
    if not 0 < len(usable) < len(getattr(space, "spaces", ())):
        return ""
    advice = f'. To keep the usable parts, add the wrapper "FilterObservation({usable!r})"'
    is_minigrid = type(space.get("mission")).__module__.startswith("minigrid")
    return advice + ", or minigrid.wrappers:ImgObsWrapper for the grid alone" * is_minigrid


def _converter(space: Any) -> Any:
    if not isinstance(space, spaces.Box):
        return operator.methodcaller("astype", space.dtype)
    low, high, dtype = space.low[None], space.high[None], np.dtype(space.dtype)
    return partial(_clipped if dtype.kind == "f" else _rounded, low, high, dtype)


def _clipped(low: np.ndarray, high: np.ndarray, dtype: np.dtype, array: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(array, low), high, dtype=dtype)


def _rounded(low: np.ndarray, high: np.ndarray, dtype: np.dtype, array: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(array), low, high).astype(dtype)


def _rows(leaf: Leaf, array: np.ndarray) -> list[Any]:
    if leaf.shape:
        # Iterating over an array ends in an IndexError, which costs more than a few rows do.
        return [*map(array.__getitem__, range(len(array)))]
    if not leaf.is_box:
        return [*array.flat]
    return [array[i, ...] for i in range(len(array))]  # a scalar Box wants a 0-d array


def _nest(space: Any, parts: Iterator[Any]) -> Any:
    children = _children(space)
    if children is None:
        return next(parts)
    nested = {key: _nest(child, parts) for key, child in children}
    return nested if isinstance(space, spaces.Dict) else tuple(nested.values())


def _pieces(mask: Any, space: Any) -> Iterator[Any]:
    if isinstance(mask, dict):
        for key, child in _children(space) or []:
            yield from _pieces(mask.get(key), child)
    elif isinstance(mask, tuple):
        children = dict(enumerate(child for _, child in _children(space) or []))
        for place, part in enumerate(mask):
            yield from _pieces(part, children.get(place))
    elif mask is not None:
        yield mask


def space_to_data(space: Any) -> dict[str, Any]:
    """A space as plain data, for policy snapshots."""
    children = _children(space)
    if children is not None:
        kind = "Dict" if isinstance(space, spaces.Dict) else "Tuple"
        return {"kind": kind, "spaces": [(key, space_to_data(child)) for key, child in children]}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "MultiBinary", "n": space.n}
    dtype = np.dtype(space.dtype).name
    if isinstance(space, spaces.Box):
        return {"kind": "Box", "low": space.low, "high": space.high, "dtype": dtype}
    if isinstance(space, spaces.Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
    return {"kind": "MultiDiscrete", "nvec": space.nvec, "start": space.start, "dtype": dtype}


def space_from_data(data: dict[str, Any]) -> spaces.Space:
    arguments = {name: value for name, value in data.items() if name != "kind"}
    if "spaces" in data:
        children = [(key, space_from_data(child)) for key, child in data["spaces"]]
        # A list of pairs keeps its order, where Gymnasium would sort a dict.
        is_dict = data["kind"] == "Dict"
        return spaces.Dict(children) if is_dict else spaces.Tuple(child for _, child in children)
    kinds: Any = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    return {kind.__name__: kind for kind in kinds}[data["kind"]](**arguments)
