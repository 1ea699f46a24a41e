"""Reads loosely typed flags, rewards, masks and info by their plain meaning, or refuses them."""

import sys
from contextlib import suppress
from typing import Any

import numpy as np

from rlweave.framework.errors import ConfigError, EnvError

_FLOAT32 = np.dtype(np.float32)
_TOP_BYTES = slice(3 if sys.byteorder == "little" else 0, None, 4)


def is_finite(array: np.ndarray) -> bool:
    if array.size <= 256 and array.dtype is _FLOAT32:
        # Only numbers of 2¹²⁷ and more, infinities and NaNs have these top bytes.
        tops = array.tobytes()[_TOP_BYTES]
        if 0x7F not in tops and 0xFF not in tops:
            return True
    return 0 not in np.isfinite(array).tobytes()  # a third of the time of `.all()`


def as_numbers(name: str, value: Any, count: int) -> np.ndarray:
    """float64 [count], from real numbers or bools in any array, list or tensor of that size."""
    if type(value) is np.ndarray and value.dtype.kind == "f" and value.shape == (count,):
        return value.astype(np.float64)
    with suppress(TypeError, ValueError):
        array = np.asarray(value)
        array = np.array(array.tolist()) if array.dtype.kind == "O" else array
        if array.dtype.kind in "biuf" and array.size == count:
            return array.astype(np.float64).reshape(count)
    wanted = "one real number" if count == 1 else f"{count} real numbers, one for each environment"
    raise ConfigError(f"{name} is {value!r:.80}; it must be {wanted}")


def as_number(name: str, value: Any) -> float:
    if isinstance(value, (float, int, np.floating, np.integer)):
        return float(value)
    return float(as_numbers(name, value, 1)[0])


def as_flags(name: str, value: Any, count: int) -> np.ndarray:
    """A new bool [count], from bools, or from numbers that are 0 or 1."""
    if type(value) is np.ndarray and value.dtype == bool and value.shape == (count,):
        return value.copy()
    with suppress(ConfigError):
        numbers = as_numbers(name, value, count)
        if ((numbers == 0) | (numbers == 1)).all():
            return numbers == 1
    each = "" if count == 1 else f" for each of {count} environments"
    raise ConfigError(f"{name} is {value!r:.80}; it must be one True or False (or 1 or 0){each}")


def as_flag(name: str, value: Any) -> bool:
    if type(value) is bool or type(value) is np.bool_ or (type(value) is int and value in (0, 1)):
        return bool(value)
    return bool(as_flags(name, value, 1)[0])


def as_legal(mask: np.ndarray) -> np.ndarray:
    """Where an action mask is above 0. A mask to add to logits would mean the opposite."""
    if mask.dtype.kind == "O":
        mask = np.array(mask.tolist())
    if mask.dtype.kind not in "bu" and not (mask.dtype.kind in "if" and mask.min() >= 0):
        raise ConfigError(
            f"the action mask is {mask.tolist()!r:.80}; give 1 or True for each legal value, and "
            "0 or False for the others"
        )
    return mask != 0


def stack_info(key: str, values: list[Any], shapes: dict[str, tuple[int, ...]]) -> np.ndarray:
    """float32, with NaN where an environment did not give the key. `shapes` is kept up to date."""
    given = {i: value for i, value in enumerate(values) if value is not None}
    shape = shapes.setdefault(key, np.shape(next(iter(given.values()), 0)))
    rows = np.full((len(values), *shape), np.nan, np.float32)
    try:
        for i, value in given.items():
            rows[i] = np.asarray(value, np.float32).reshape(shape)
    except (TypeError, ValueError) as error:
        raise EnvError(
            f"info[{key!r}] cannot be kept ({error}); it must be a number, or an array of "
            "one shape that is there from the first step"
        ) from error
    return rows


def info_flags(key: str, values: np.ndarray) -> np.ndarray:
    """float [rows] of 1, 0, or NaN where it is missing, from rows that `stack_info` gave."""
    flags = values.reshape(len(values), -1)
    if flags.shape[1] != 1 or not (np.isnan(flags) | (flags == 0) | (flags == 1)).all():
        raise ConfigError(
            f"info[{key!r}] is {values.tolist()!r:.80} as episodes end; it must be one True or "
            "False (or 1 or 0) for each, so correct it or give it another name"
        )
    return flags[:, 0]
