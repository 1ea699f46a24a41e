"""A run's log, as the series that a diagnosis reads."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlweave.middleware.logfiles import axis_of

_UNITS = {"env_step": "steps", "train_iter": "updates", "iteration": "iterations"}


class Level(NamedTuple):
    """The returns of some episodes."""

    mean: float
    std: float
    episodes: float
    at: float  # where the last of them was logged

    def is_above(self, other: "Level", errors: float) -> bool:
        """By this many standard errors of the difference."""
        error = math.sqrt(self.std**2 / self.episodes + other.std**2 / other.episodes)
        return self.mean - other.mean > errors * error + 1e-6 * abs(other.mean)


def pooled(levels: Sequence[Level]) -> Level:
    mean, std, episodes, at = np.array(levels).T
    total = np.average(mean, weights=episodes)
    variance = np.average(std**2 + (mean - total) ** 2, weights=episodes)
    return Level(float(total), math.sqrt(variance), float(episodes.sum()), float(at.max()))


class Log:
    """Its rows, placed by steps if the run counts them, or else by updates or iterations."""

    def __init__(self, rows: Sequence[dict[str, Any]]) -> None:
        self.axis = axis_of(rows[-1])
        self.rows = [row for row in rows if row.get(self.axis) is not None]
        self.end, self.unit = self.rows[-1][self.axis], _UNITS[self.axis]
        self.names = sorted({name for row in rows for name in row})

    def series(self, name: str, since: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """Where a metric was logged, and its values, from this share of the run on."""
        points = [(row[self.axis], row[name]) for row in self.rows if row.get(name) is not None]
        x, y = np.array(points, float).reshape(-1, 2).T
        return x[x >= since * self.end], y[x >= since * self.end]

    def values(self, name: str, since: float = 0.0) -> np.ndarray:
        return self.series(name, since)[1]

    def named(self, ending: str) -> list[str]:
        """The metric of this name, and that of each group of agents."""
        return [name for name in self.names if f"/{name}".endswith(f"/{ending}")]

    def training(self) -> list[Level]:
        levels, before = [], 0
        for row in self.rows:
            count, before = row.get("env_episode", before) - before, row.get("env_episode", before)
            levels += self._level(row, "episode", max(count, 1))
        return levels

    def evaluations(self, episodes: int) -> list[Level]:
        return [level for row in self.rows for level in self._level(row, "eval", episodes)]

    def _level(self, row: dict[str, Any], kind: str, episodes: int) -> list[Level]:
        if (mean := row.get(f"{kind}/return_mean")) is None:
            return []
        return [Level(mean, row.get(f"{kind}/return_std") or 0.0, episodes, row[self.axis])]
