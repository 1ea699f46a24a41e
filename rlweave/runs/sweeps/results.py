"""What a sweep knows of its runs and settings, and the order in which it ranks them."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from rlweave.framework.statistics import bootstrap_interval, has_enough_runs, interquartile_mean

ERROR = "error.txt"  # in the folder of a run that failed
SCORES = "scores.json"  # and in that of any run: its result at each stage that it has ended
RETRIES = 2  # after a run's process has died; it goes on from its last checkpoint
Status = Literal["finished", "stopped", "interrupted", "failed"]
_STANDING = ("finished", "stopped", "interrupted", "failed")

_interval = functools.lru_cache(1_000)(bootstrap_interval)  # each report asks for all of them again


class RunResult(NamedTuple):
    score: float | None = None
    is_whole: bool = False  # it reached its limits, or stopped itself
    error: str | None = None
    warnings: tuple[str, ...] = ()


@dataclass
class Setting:
    """One choice of the searched values, with a run for each seed."""

    number: int
    values: dict[str, Any]
    folders: dict[int, Path]  # by seed
    status: Status = "interrupted"  # until it ends
    share: float = 0.0  # of the limits, at the last stage that it reported
    runs: list[RunResult] = field(default_factory=list)  # at that stage, in the seeds' order
    earlier: list[float] = field(default_factory=list)  # its score at each stage before
    error: str | None = None  # a fault that is no one run's
    # From before the sweep was resumed: the furthest share of any run, and where it was stopped.
    reached: float = 0.0
    stopped_at: float | None = None

    @property
    def scores(self) -> list[float]:
        return [run.score for run in self.runs if run.score is not None]

    @property
    def score(self) -> float | None:
        """None unless every seed has one: the survivors alone would flatter it."""
        is_complete = len(self.scores) == len(self.folders)
        return interquartile_mean(self.scores) if is_complete else None

    @property
    def interval(self) -> tuple[float, float] | None:
        has_spread = self.score is not None and has_enough_runs([np.array(self.scores)])
        return _interval(tuple(self.scores)) if has_spread else None

    def record(self, share: float, runs: list[RunResult]) -> None:
        if self.score is not None:
            self.earlier.append(self.score)
        self.share, self.runs = share, runs

    def conclude(self) -> None:
        if self.error or self.score is None:
            self.status = "failed"
        else:
            self.status = "finished" if self.share == 1 else "stopped"


def ranked(settings: Iterable[Setting]) -> list[Setting]:
    """Finished ones first, by score. A tie goes to the better worst seed, then the faster one."""

    def order(setting: Setting) -> tuple[Any, ...]:
        score = setting.score
        merits = [] if score is None else [score, min(setting.scores), *setting.earlier[::-1]]
        falling = [-merit for merit in (setting.share, *merits)]
        return _STANDING.index(setting.status), falling, setting.number

    return sorted(settings, key=order)


def best_of(settings: Iterable[Setting]) -> Setting | None:
    return next((each for each in ranked(settings) if each.status == "finished"), None)
