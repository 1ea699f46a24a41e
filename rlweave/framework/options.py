"""Frozen dataclasses that check their own fields against their annotations."""

import dataclasses
import functools
import math
import numbers
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin, get_type_hints

import numpy as np

from rlweave.framework.errors import ConfigError, suggest


@dataclass(frozen=True)
class Range:
    """The numbers that a field accepts, and how to say so."""

    words: str
    low: float
    high: float = math.inf
    open_low: bool = False

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high and not (self.open_low and value == self.low)


Count = Annotated[int, Range("at least 1", 1)]
Natural = Annotated[int, Range("at least 0", 0)]
Positive = Annotated[float, Range("above 0", 0, open_low=True)]
NonNegative = Annotated[float, Range("at least 0", 0)]
Fraction = Annotated[float, Range("between 0 and 1", 0, 1)]
# Limits, signals and checkpoints wait for an iteration's end, so an iteration must have one.
Updates = Annotated[int, Range("at least 0 and at most 10,000,000 updates or passes", 0, 10**7)]
Epochs = Annotated[int, Range("at least 1 and at most 100,000 epochs", 1, 100_000)]
Size = Annotated[int, Range("at least 1 and at most 1,000,000,000", 1, 10**9)]


def check(name: str, value: Any, kind: Any) -> Any:
    """Return `value` as the annotation `kind` describes it, or raise a `ConfigError`."""
    origin, args = get_origin(kind), get_args(kind)
    if origin is Annotated:
        value = check(name, value, args[0])
        if isinstance(args[1], Range) and not args[1].holds(value):
            raise ConfigError(f"{name} must be {args[1].words}, not {value!r}")
        return value
    if origin in (Union, types.UnionType):
        # Only `X | None` is supported. TOML has no null, so files spell it "none".
        is_none = value is None or (isinstance(value, str) and value.lower() == "none")
        return None if is_none else check(name, value, args[0])
    if origin is Literal:
        if value not in args:
            raise ConfigError(f"{name} cannot be {value!r}; {suggest(str(value), args)}")
        return value
    if origin is tuple:
        if not isinstance(value, list | tuple):
            raise ConfigError(f"{name} must be a list, such as [{value!r}], not {value!r}")
        return tuple(check(f"each of {name}", item, args[0]) for item in value)
    if kind in (int, float):
        return _number(name, value, kind)
    if not isinstance(value, origin or kind):
        words = {bool: "true or false", str: "text", dict: "a table"}
        wanted = words.get(origin or kind, f"a {(origin or kind).__name__}")
        raise ConfigError(f"{name} must be {wanted}, not {value!r}")
    return value


def check_flag(name: str, value: Any) -> bool:
    """An argument that is true or false, also as 1 or 0. Text such as "no" would be truthy."""
    if isinstance(value, numbers.Real | np.bool_) and value in (0, 1):
        return bool(value)
    return check(name, value, bool)


def _number(name: str, value: Any, kind: type) -> Any:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    is_huge = isinstance(value, int) and value.bit_length() > 1023  # no float holds it
    if not is_number or is_huge or not math.isfinite(value):
        raise ConfigError(f"{name} must be a finite number, not {value!r}")
    if kind(value) != value and kind is int:  # 1e5 is a whole number too
        raise ConfigError(f"{name} must be a whole number, not {value!r}")
    return kind(value)


def _read_annotations(cls: type) -> dict[str, Any]:
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


_annotations: Callable[[type], dict[str, Any]] = functools.cache(_read_annotations)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base of policies' options and recipes' configs."""

    def __post_init__(self) -> None:
        for name, kind in _annotations(type(self)).items():
            object.__setattr__(self, name, check(name, getattr(self, name), kind))

    def merged(self, values: Mapping[str, Any], prefix: str = "") -> Self:
        """A copy with `values` laid over it. A mapping reaches into nested options and dicts."""
        known = _annotations(type(self))
        changes: dict[str, Any] = {}
        for name, value in values.items():
            if name not in known:
                near = [prefix + path for path in self._paths()]
                inner = next((path for path in near if path.endswith(f".{name}")), prefix + name)
                raise ConfigError(f"unknown option {prefix + name!r}; {suggest(inner, near)}")
            current = getattr(self, name)
            if isinstance(current, Options) and isinstance(value, Mapping):
                changes[name] = current.merged(value, f"{prefix}{name}.")
            elif isinstance(current, dict) and isinstance(value, dict):
                changes[name] = current | value
            else:
                changes[name] = check(prefix + name, value, known[name])
        return dataclasses.replace(self, **changes)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def _paths(self) -> list[str]:
        paths = []
        for name in _annotations(type(self)):
            value = getattr(self, name)
            inner = value._paths() if isinstance(value, Options) else []
            paths += [name, *(f"{name}.{path}" for path in inner)]
        return paths
