"""Running summaries of named numbers, in constant memory."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rlweave.framework.errors import ConfigError

_MANY = 64  # elements, which are quicker to sum up together
_MOST_WAITING = 4096


def score_text(score: float, form: str = ".2f") -> str:
    """A return in small units keeps three digits, where `form` would print 0.00."""
    return format(score, ".3g" if 0 < abs(score) < 0.1 else form)


class Summary(NamedTuple):
    n: int
    mean: float
    std: float
    min: float
    max: float


class Metrics:
    """What middleware have measured since the logger last drained it."""

    def __init__(self) -> None:
        # Per name: count, mean, sum of squared deviations (Welford), least, greatest.
        self._running: dict[str, list[float]] = {}
        self._waiting: dict[Callable[[list[Any]], None], list[Any]] = {}

    def later(self, record: Callable[[list[Any]], None], item: Any) -> None:
        """Keep an item, such as a tensor on a GPU, so that many can be read from there at once.

        `record` gets a list of its items when the iteration ends, or when any metric is read.
        """
        (items := self._waiting.setdefault(record, [])).append(item)
        if len(items) >= _MOST_WAITING:
            self.settle()

    def settle(self) -> None:
        """Record all that `later` has kept."""
        while self._waiting:
            record = next(iter(self._waiting))
            record(self._waiting.pop(record))

    def add(self, name: str, value: Any) -> None:
        """Record a number, or every element of a list, array or tensor."""
        if type(value) is not float:
            if type(value) is np.ndarray and value.size > _MANY and value.dtype.kind in "biuf":
                wide = value.astype(np.float64)
                sums = wide.mean(), wide.var() * wide.size, wide.min(), wide.max()
                self._merge(name, wide.size, *map(float, sums))
                return
            if hasattr(value, "reshape"):
                value = value.reshape(-1).tolist()
            for item in value if isinstance(value, list | tuple) else [value]:
                if not hasattr(item, "__float__"):
                    raise ConfigError(f"the metric {name!r} takes numbers, not {item!r}")
                self.add(name, float(item))
            return
        running = self._running.get(name)
        if running is None:
            self._running[name] = [1, value, 0.0, value, value]
            return
        running[0] += 1
        delta = value - running[1]
        running[1] += delta / running[0]
        running[2] += delta * (value - running[1])
        if value < running[3]:
            running[3] = value
        elif value > running[4]:
            running[4] = value

    def set(self, name: str, value: Any) -> None:
        """Record only this value, as for a running total."""
        self._running.pop(name, None)
        self.add(name, value)

    def merge(self, other: "Metrics") -> None:
        """Add all that `other` has recorded (Chan, Golub and LeVeque 1979)."""
        for name, running in other.state_dict().items():
            self._merge(name, *running)

    def _merge(
        self, name: str, n: float, mean: float, squares: float, least: float, greatest: float
    ) -> None:
        own = self._running.setdefault(name, [0, mean, 0.0, least, greatest])
        total, delta = own[0] + n, mean - own[1]
        own[2] += squares + delta * delta * own[0] * n / total
        own[0], own[1] = total, own[1] + delta * n / total
        own[3], own[4] = min(own[3], least), max(own[4], greatest)

    def summary(self) -> dict[str, Summary]:
        self.settle()
        return {
            name: Summary(int(n), mean, math.sqrt(squares / n), least, greatest)
            for name, (n, mean, squares, least, greatest) in self._running.items()
        }

    def drain(self) -> dict[str, Summary]:
        """Return the summary and start afresh."""
        summary = self.summary()
        self._running.clear()
        return summary

    def __len__(self) -> int:
        self.settle()
        return len(self._running)

    def __contains__(self, name: str) -> bool:
        self.settle()
        return name in self._running

    def state_dict(self) -> dict[str, list[float]]:
        self.settle()
        return {name: list(running) for name, running in self._running.items()}

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        self._waiting.clear()
        self._running = {name: list(running) for name, running in state.items()}
