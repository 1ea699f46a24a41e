"""Turns any form of collected data into one table of real transitions."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlweave.data.fields import flags
from rlweave.framework.batch import as_arrays, as_batch, as_dict
from rlweave.framework.devices import take, to_device_of
from rlweave.framework.errors import ConfigError
from rlweave.framework.tree import Path, Tree, flatten, map_leaves


def real_rows(data: Any, *, as_tensors: bool = False) -> dict[Path, Any]:
    """The columns of trajectories [time, env], a list of episodes or a flat batch, in time order.

    Rows that are not `valid` are left out, and so is that field. With `as_tensors`, trajectories
    and batches stay on their device, and only `valid` is read from it.
    """
    columns, real = all_rows(data, as_tensors=as_tensors)
    if real is None:
        return columns
    real = to_device_of(real, next(iter(columns.values()), real))
    return {path: take(x, real) for path, x in columns.items()}


def all_rows(data: Any, *, as_tensors: bool = False) -> tuple[dict[Path, Any], Any]:
    """The same columns with no row left out, and the numbers of the real rows unless all are."""
    if isinstance(data, list | tuple):
        columns = flatten(joined(data))
    else:
        columns = flatten(as_dict(as_batch(data)) if as_tensors else as_arrays(data))
    valid = columns.pop(("valid",), None)
    valid = as_arrays(valid) if as_tensors and valid is not None else valid
    marker = columns.get(("terminated",)) if valid is None else valid
    if marker is not None and marker.ndim > 1:
        columns = {path: _flat(path, x, marker.shape) for path, x in columns.items()}
    if valid is not None and len(real := flags("valid", valid).ravel().nonzero()[0]) < valid.size:
        return columns, real
    return columns, None


def _flat(path: Path, column: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if column.shape[:2] != shape:
        raise ConfigError(
            f"the flags are {list(shape)}, which means [time, env], but {'.'.join(path)} is "
            f"{list(column.shape)}; in a flat batch, give one flag a row, with no further axis"
        )
    return column.reshape(shape[0] * shape[1], *column.shape[2:])


def row_bytes(columns: Mapping[Path, np.ndarray]) -> int:
    return sum(math.prod(column.shape[1:]) * column.itemsize for column in columns.values())


def joined(batches: Any) -> Tree:
    """Batches with the same fields, one after the other, as arrays."""
    trees = [as_arrays(batch) for batch in batches]
    for tree in trees[1:]:
        require_same_fields(flatten(trees[0]), flatten(tree))
    try:
        return map_leaves(lambda *parts: np.concatenate(parts), *trees) if trees else {}
    except ValueError as error:
        raise ConfigError(
            f"data that is stored or mixed together needs the same shapes and n_step: {error}"
        ) from error


def require_fitting_dtype(path: Path, given: np.dtype, held: np.dtype) -> None:
    """Storage takes its dtypes from the first data, and NumPy would round later data to them."""
    if (held.kind != "f" or held.itemsize < 4) and not np.can_cast(given, held):
        raise ConfigError(
            f"{'.'.join(path)} is now {given}, but it was first stored as {held}; give it the "
            "same dtype from the start"
        )


def require_same_fields(before: Any, now: Any) -> None:
    if before.keys() != now.keys():
        odd = sorted(".".join(path) for path in before.keys() ^ now.keys())
        raise ConfigError(
            f"some transitions have {', '.join(odd)} and others do not; data that is stored or "
            "mixed together needs the same fields"
        )
