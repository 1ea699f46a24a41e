"""Finds entries of `info` by dotted keys, in a single environment's and in a vector's."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

FINAL_OBS_KEYS = ("final_obs", "final_observation", "terminal_observation")
NAMES = "*"  # as a key, it gives the dotted names of all the entries
_FINAL = (*FINAL_OBS_KEYS, "final_info")


def info_value(info: Mapping[Any, Any], key: str) -> Any:
    """A copy of `info[key]` or, for "a.b", of `info["a"]["b"]`. `None` if there is none."""
    if key in info:
        return _copy(info[key])
    if key == NAMES:
        return [*_names(info)]
    for head, rest in _splits(key) if "." in key else ():
        if isinstance(info.get(head), Mapping):
            return info_value(info[head], rest)
    return None


def info_column(info: Mapping[Any, Any], key: str, rows: int) -> list[Any]:
    """The same for each row of a vector. Gymnasium marks those that gave one under `_key`."""
    if key in info:
        values, given = info[key], info.get(f"_{key}", [True] * rows)
        return [_row(values, i) if given[i] else None for i in range(rows)]
    if key == NAMES:
        own = {k: x for k, x in info.items() if str(k).lstrip("_") not in _FINAL}
        return [[*_names(own)]] * rows
    for head, rest in _splits(key):
        if isinstance(info.get(head), Mapping):
            inner = info_column(info[head], rest, rows)
            return [x if _is_given(info, head, i) else None for i, x in enumerate(inner)]
        if head in info:  # it may hold a dict for each environment
            each = info_column(info, head, rows)
            return [info_value(x, rest) if isinstance(x, Mapping) else None for x in each]
    return [None] * rows


def _splits(key: str) -> Iterator[tuple[str, str]]:
    """At each dot, because a key may itself hold one."""
    return ((key[:k], key[k + 1 :]) for k, letter in enumerate(key) if letter == ".")


def _copy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy(inner) for key, inner in value.items()}
    return None if value is None else np.array(value)


def _is_given(info: Mapping[Any, Any], key: Any, i: int) -> bool:
    return f"_{key}" not in info or bool(info[f"_{key}"][i])


def _entries(info: Mapping[Any, Any]) -> list[Any]:
    """Its keys, without a vector's masks."""
    return [key for key in info if not (str(key).startswith("_") and str(key)[1:] in info)]


def _row(values: Any, i: int) -> Any:
    if type(values) is not np.ndarray or not values.ndim:
        if isinstance(values, Mapping):
            return {k: _row(values[k], i) for k in _entries(values) if _is_given(values, k, i)}
        if np.isscalar(values) or getattr(values, "ndim", 1) == 0:  # one for the whole vector
            return values
    return values[i].copy() if isinstance(values[i], np.ndarray) else values[i]


def _names(info: Mapping[Any, Any], prefix: str = "") -> Iterator[str]:
    for key in _entries(info):
        if isinstance(info[key], Mapping):
            yield from _names(info[key], f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"
