"""Running summaries of named numbers, in constant memory."""

import math
from typing import Any, NamedTuple

from rlweave.framework.errors import ConfigError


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

    def add(self, name: str, value: Any) -> None:
        """Record a number, or every element of a list, array or tensor."""
        if type(value) is not float:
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
        for name, (n, mean, squares, least, greatest) in other._running.items():
            own = self._running.setdefault(name, [0, mean, 0.0, least, greatest])
            total, delta = own[0] + n, mean - own[1]
            own[2] += squares + delta * delta * own[0] * n / total
            own[0], own[1] = total, own[1] + delta * n / total
            own[3], own[4] = min(own[3], least), max(own[4], greatest)

    def summary(self) -> dict[str, Summary]:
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
        return len(self._running)

    def __contains__(self, name: str) -> bool:
        return name in self._running

    def state_dict(self) -> dict[str, list[float]]:
        return {name: list(running) for name, running in self._running.items()}

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        self._running = {name: list(running) for name, running in state.items()}
