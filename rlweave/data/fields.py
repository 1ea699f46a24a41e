"""The plain meaning of a transition's fields, in whatever dtypes they were given."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlweave.framework.batch import as_arrays, as_batch, as_dict
from rlweave.framework.devices import dtype_of, to_device_of
from rlweave.framework.errors import ConfigError
from rlweave.framework.tree import Path

_FLAGS = ("terminated", "truncated", "valid", "failed", "action_mask", "next_action_mask")
_COUNTS = ("episode_id", "episode_step")
_BOOL, _INT, _FLOAT = map(np.dtype, (bool, np.int64, np.float32))
_STORED = {
    **{(name,): _BOOL for name in ("terminated", "truncated")},
    **{(name,): _INT for name in _COUNTS},
    ("reward",): _FLOAT,
}


def flags(name: str, values: Any) -> np.ndarray:
    """Booleans, from booleans or from 0 and 1 of any dtype."""
    array = np.asarray(values)
    return array if array.dtype == bool else _exactly(name, array, bool, "true or false, or 1 or 0")


def counts(name: str, values: np.ndarray) -> np.ndarray:
    return values if values.dtype == np.int64 else _exactly(name, values, np.int64, "whole numbers")


def _exactly(name: str, array: np.ndarray, dtype: type, wanted: str) -> np.ndarray:
    odd = array.ravel()
    if array.dtype.kind in "biuf" or not array.size:
        with np.errstate(invalid="ignore"):
            converted: np.ndarray = array.astype(dtype)
        if not len(odd := array[converted != array]):
            return converted
    raise ConfigError(f"{name} must hold {wanted}, not {odd[:1].tolist()[0]!r}")


def typed(data: Any) -> dict[str, Any]:
    """Transitions as arrays, with boolean flags, integer ids and a float32 reward."""
    fields = dict(as_arrays(data))
    for names, convert in ((_FLAGS, flags), (_COUNTS, counts)):
        fields |= {name: convert(name, fields[name]) for name in names if name in fields}
    if type(reward := fields.get("reward")) is np.ndarray:
        fields["reward"] = reward.astype(np.float32, copy=False)
    return fields


def typed_tensors(data: Any) -> dict[str, Any]:
    """The same as tensors, on their own device. Only fields of another dtype are read."""
    fields = as_dict(as_batch(data))
    wanted = {**dict.fromkeys(_FLAGS, _BOOL), **dict.fromkeys(_COUNTS, _INT), "reward": _FLOAT}
    given = {k: x for k, x in fields.items() if k in wanted and type(x) is not dict}
    odd = typed({name: x for name, x in given.items() if dtype_of(x) != wanted[name]})
    return fields | {name: to_device_of(x, fields[name]) for name, x in odd.items()}


def retype(rows: dict[Path, Any], held: Mapping[Path, Any]) -> None:
    """Like `typed`, in place, for rows that join the `held` columns of a buffer.

    Flags keep the dtype that they first came in, for a learner that computes with them.
    """
    for path, dtype in _STORED.items():
        given = rows.get(path)
        if given is not None and given.dtype is not dtype and dtype_of(given) != dtype:
            plain = typed({path[0]: given})[path[0]]
            rows[path] = plain.astype(dtype_of(held.get(path, given))) if dtype is _BOOL else plain
