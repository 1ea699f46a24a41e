"""The parameters that a curriculum may give an environment."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlweave.framework.errors import ConfigError


def checked_parameters(values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy as plain data, which a checkpoint can hold."""
    for name in values:
        if not isinstance(name, str) or not name.isidentifier() or name.startswith("_"):
            raise ConfigError(f"{name!r} cannot be a parameter; name a public attribute")
    return {name: _plain(name, value) for name, value in values.items()}


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in (list, tuple):
        return type(value)(_plain(name, item) for item in value)
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value.copy()
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise ConfigError(
        f"the parameter {name} cannot be a {type(value).__name__}, which is not saved with a run; "
        "give a number, text, a NumPy array or a list"
    )


def changed(before: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that are not so already."""
    return {k: x for k, x in values.items() if k not in before or not _is_same(before[k], x)}


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return np.array_equal(a, b) if np.ndarray in (type(a), type(b)) else a == b
