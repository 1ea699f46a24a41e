"""The lines of a comparison's figure: performance profiles and learning curves, with bands."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rlweave.framework import statistics
from rlweave.framework.statistics import Tasks
from rlweave.runs.comparison.analysis import Comparison, Scales, normalized
from rlweave.runs.plots.curves import Curve, LoggedRun

_POINTS, _RESAMPLES = 100, 2_000
_METRICS = {"eval/return_mean": "evaluation", "episode/return_mean": "training"}
_RATES = {"env_step": "speed/env_steps_per_second", "train_iter": "speed/updates_per_second"}
_AXES = {"env_step": "environment steps", "train_iter": "updates", "seconds": "seconds"}


class Line(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    band: tuple[np.ndarray, np.ndarray] | None


def _line(x: np.ndarray, statistic: Callable[[Tasks], np.ndarray], tasks: Tasks) -> Line:
    is_known = statistics.has_enough_runs(tasks)
    band = statistics.interval(statistic, tasks, resamples=_RESAMPLES) if is_known else None
    return Line(x, statistic(tasks), band)


def profiles(result: Comparison) -> list[Line]:
    """For each group, the share of its runs that score above each threshold."""
    scores = np.concatenate([task for group in result.groups for task in group.scores])
    margin = 0.05 * (np.ptp(scores) or 1)
    x = np.linspace(scores.min() - margin, scores.max() + margin, 3 * _POINTS)
    above = [[1.0 * (task > x[:, None]) for task in group.scores] for group in result.groups]
    return [_line(x, statistics.mean_over_tasks, tasks) for tasks in above]


def timed(run: LoggedRun) -> LoggedRun:
    """With `seconds` in each row, from its speeds. So the time between two attempts is not in."""
    rows: list[dict[str, Any]] = []
    seconds, before = 0.0, dict.fromkeys(_RATES, 0.0)
    for row in run.rows:
        if counter := next((name for name, rate in _RATES.items() if row.get(rate)), None):
            seconds += (row[counter] - before.get(counter, 0)) / row[_RATES[counter]]
        rows.append(before := row | {"seconds": seconds})
    return run._replace(rows=rows)


def learning_curves(result: Comparison, against: str) -> tuple[list[Line], str, str] | None:
    """Each group's IQM over time, and the axes' names. `None` if the runs share no curve."""
    entries = [x for group in result.groups for each in group.entries.values() for x in each]
    logs = {entry.run.folder: timed(entry.run) for entry in entries}
    counter = "env_step" if all(entry.unit == "steps" for entry in entries) else "train_iter"
    x = "seconds" if against == "time" else counter
    for metric, kind in _METRICS.items():
        curves = {folder: run.curve(x, metric) for folder, run in logs.items()}
        if min(len(xs) for xs, _ in curves.values()) < 2:
            continue

        by_group = [
            {task: [curves[entry.run.folder] for entry in each] for task, each in x.entries.items()}
            for x in result.groups
        ]
        ends = {t: np.median([xs[-1] for x in by_group for xs, _ in x[t]]) for t in result.tasks}
        is_share = bool(max(ends.values()) > 1.25 * min(ends.values()))
        lines = [_pooled(group, ends if is_share else {}, result.scales) for group in by_group]
        name = _AXES[x] + ", as a share of each task's median run" * is_share
        return lines, name, f"IQM of the {'normalised ' * bool(result.scales)}{kind} return"
    return None


def _pooled(group: dict[str, list[Curve]], lengths: dict[str, Any], scales: Scales) -> Line:
    """Only where every run has a value: no curve is extended."""
    tasks = [
        [(xs / lengths.get(task, 1), normalized(ys, task, scales)) for xs, ys in curves]
        for task, curves in group.items()
    ]
    every = [xs for curves in tasks for xs, _ in curves]
    first, last = max(xs[0] for xs in every), min(xs[-1] for xs in every)
    if first > last:
        return Line(np.zeros(0), np.zeros(0), None)
    x = np.linspace(first, last, _POINTS)
    values = [np.stack([np.interp(x, *curve) for curve in curves], -1) for curves in tasks]
    return _line(x, statistics.pooled_iqm, values)
