"""The plain meaning of a transition's fields, in whatever dtypes they were given."""

from typing import Any

import numpy as np

from rlweave.framework.batch import as_arrays
from rlweave.framework.errors import ConfigError

_FLAGS = ("terminated", "truncated", "valid", "failed", "action_mask", "next_action_mask")
_COUNTS = ("episode_id", "episode_step")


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
