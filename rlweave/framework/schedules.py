"""Numbers that change with a run's progress, and cadences that say when something is due."""

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from rlweave.framework.errors import ConfigError
from rlweave.framework.options import Count, Natural, Positive, check

Schedule: TypeAlias = Callable[[Any], float]

# The context field that each unit counts.
COUNTERS = {
    "env_steps": "env_step",
    "train_iters": "train_iter",
    "episodes": "env_episode",
    "iterations": "iteration",
}


def one_unit(owner: str, **lengths: float | None) -> tuple[str, Any]:
    """The one unit that was given, with its length."""
    given = [(unit, length) for unit, length in lengths.items() if length is not None]
    if len(given) != 1:
        raise ConfigError(f"{owner} takes exactly one of {', '.join(f'{u}=' for u in lengths)}")
    unit, length = given[0]
    return unit, check(unit, length, Positive if unit == "seconds" else Count)


def run_length(ctx: Any, unit: str) -> int:
    """The total that `Task.run` was given in this unit."""
    if COUNTERS[unit] not in ctx._limits:
        raise ConfigError(
            f"a schedule with {unit}=None follows the run's max_{unit}, and this run has none; "
            "give either of them a number"
        )
    return max(ctx._limits[COUNTERS[unit]], 1)


def _progress(owner: str, after: int, lengths: dict[str, int | None]) -> Schedule:
    is_whole_run = [*lengths.values()] == [None]
    given = dict.fromkeys(lengths, 1) if is_whole_run else lengths
    unit, length = one_unit(owner, **{**dict.fromkeys(COUNTERS), **given})
    if unit not in COUNTERS:
        raise ConfigError(f"{owner} counts in {', '.join(COUNTERS)}, not in {unit}")
    counter, after = COUNTERS[unit], check("after", after, Natural)

    def progress(ctx: Any) -> float:
        span = max(run_length(ctx, unit) - after, 1) if is_whole_run else length
        return min(max(getattr(ctx, counter) - after, 0) / span, 1.0)

    return progress


def linear(start: float, end: float, *, after: int = 0, **length: int | None) -> Schedule:
    """Go from `start` to `end` over `env_steps=`, `train_iters=`, `episodes=` or `iterations=`.

    It stays at `start` until that counter reaches `after`. A length of `None` ends with the run.
    """
    progress = _progress("linear", after, length)
    start, end = check("start", start, float), check("end", end, float)
    return lambda ctx: end + (start - end) * (1.0 - progress(ctx))


def exponential(start: float, end: float, *, after: int = 0, **length: int | None) -> Schedule:
    """Like `linear`, by a constant factor a step. Both ends must be above 0.

    `after` and the `length` are as for `linear`.
    """
    progress = _progress("exponential", after, length)
    ratio = check("end", end, Positive) / check("start", start, Positive)
    return lambda ctx: start * ratio ** progress(ctx)


def values_now(schedules: Mapping[str, Schedule | float], ctx: Any) -> dict[str, float]:
    return {key: value(ctx) if callable(value) else value for key, value in schedules.items()}


class Cadence:
    """Due once whenever a counter has crossed another multiple of the period."""

    def __init__(self, unit: str, period: float, *, at_start: bool = False) -> None:
        self.unit, self.period = unit, period
        self.reads = (COUNTERS[unit],) if unit in COUNTERS else ()
        self.clock: Callable[[], float] = lambda: time.monotonic()  # learners share one
        self._crossed = -1 if at_start else 0
        self._started: float | None = None

    def due(self, ctx: Any) -> bool:
        if self.unit == "seconds":
            if self._started is None:
                self._started = self.clock() - max(self._crossed, 0) * self.period
            count = self.clock() - self._started
        else:
            # The running iteration counts, so a period of 1 is due every time.
            count = getattr(ctx, COUNTERS[self.unit]) + (self.unit == "iterations")
        crossed = int(count // self.period)
        if crossed <= self._crossed:
            return False
        self._crossed = crossed
        return True

    def state_dict(self) -> dict[str, Any]:
        # In the counter's own units, so that the period may change between runs.
        return {"unit": self.unit, "reached": self._crossed * self.period}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["unit"] != self.unit:
            raise ValueError(f"it counted {state['unit']} and now counts {self.unit}")
        self._crossed, self._started = int(state["reached"] // self.period), None
