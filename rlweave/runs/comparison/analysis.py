"""From scored runs to the figures of a comparison, and to what a reader must know beside them."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rlweave.framework import statistics
from rlweave.framework.statistics import Tasks
from rlweave.runs.comparison.entries import Entry, Groups

Scales = Mapping[str, tuple[float, float]]  # by task, the returns that count as 0 and as 1
_MOST_FOR_ALL_PAIRS = 5
_BUDGET_SLACK = 1.05


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # None with too few seeds


class Group(NamedTuple):
    name: str
    entries: dict[str, list[Entry]]  # by task
    scores: Tasks  # normalised
    iqm: Estimate
    is_finished: bool = True  # whether all its runs have reached their limits


class Pair(NamedTuple):
    name: str
    other: str
    chance: Estimate  # that a run of the first beats one of the other
    is_finished: bool = True

    @property
    def verdict(self) -> str:
        if not self.is_finished:
            return "some runs are unfinished"
        if self.chance.interval is None:
            return "too few seeds to tell"
        low, high = self.chance.interval
        return "better" if low > 0.5 else "worse" if high < 0.5 else "cannot tell at these seeds"


class Comparison(NamedTuple):
    tasks: list[str]
    scales: Scales  # empty for one task's own returns
    groups: list[Group]  # the highest IQM first, and those with unfinished runs last
    pairs: list[Pair]
    notes: list[str]


def compare(scored: Groups, scales: Scales, baseline: str | None = None) -> Comparison:
    tasks = list(next(iter(scored.values())))
    by_task = {task: [x for group in scored.values() for x in group[task]] for task in tasks}
    notes = [note for task, entries in by_task.items() for note in _notes(task, entries, scored)]
    if not scales and len(tasks) > 1:
        scales = {task: _span(entries) for task, entries in by_task.items()}
        notes.append(
            "0 and 1 are each environment's worst and best run here, so the IQMs depend on who is "
            "compared; for fixed ends, give --scale"
        )
    scales = {task: scales[task] for task in tasks if task in scales}
    groups = [_group(name, entries, scales) for name, entries in scored.items()]
    groups.sort(key=lambda group: (not group.is_finished, -group.iqm.value))
    if few := [group.name for group in groups if group.iqm.interval is None]:
        notes.append(
            f"too few seeds for an interval: {'; '.join(few)}. That takes 5 on each environment, "
            "or 3 on each and 9 runs in all"
        )
    pairs = [_pair(*pair) for pair in _pairs(groups, baseline)]
    return Comparison(tasks, scales, groups, pairs, notes)


def normalized(returns: np.ndarray, task: str, scales: Scales) -> np.ndarray:
    low, high = scales.get(task, (0.0, 1.0))
    return (returns - low) / (high - low)


def _span(entries: Sequence[Entry]) -> tuple[float, float]:
    low, high = min(x.score for x in entries), max(x.score for x in entries)
    is_tie = math.isclose(low, high, rel_tol=1e-6)
    return (high - max(abs(high), 1), high) if is_tie else (low, high)  # all are best ones in a tie


def _group(name: str, entries: dict[str, list[Entry]], scales: Scales) -> Group:
    scores = [
        normalized(np.sort([entry.score for entry in members]), task, scales)
        for task, members in entries.items()
    ]
    interval = None
    if statistics.has_enough_runs(scores):
        low, high = statistics.interval(statistics.pooled_iqm, scores)
        interval = float(low), float(high)
    is_finished = not any(x.run.shortfall for members in entries.values() for x in members)
    iqm = Estimate(float(statistics.pooled_iqm(scores)), interval)
    return Group(name, entries, scores, iqm, is_finished)


def _pairs(groups: Sequence[Group], baseline: str | None) -> list[tuple[Group, Group]]:
    if baseline is not None:
        (other,) = (group for group in groups if group.name == baseline)
        return [(group, other) for group in groups if group is not other]
    if len(groups) > _MOST_FOR_ALL_PAIRS:
        return [(groups[0], other) for other in groups[1:]]
    return list(itertools.combinations(groups, 2))


def _pair(group: Group, other: Group) -> Pair:
    both = group.scores, other.scores
    interval = (
        statistics.improvement_interval(*both)
        if all(map(statistics.has_enough_runs, both))
        else None
    )
    chance = Estimate(float(statistics.improvement(*both)), interval)
    return Pair(group.name, other.name, chance, group.is_finished and other.is_finished)


def _notes(task: str, entries: Sequence[Entry], groups: Groups) -> Iterator[str]:
    if short := [f"{x.run.folder} ({x.run.shortfall})" for x in entries if x.run.shortfall]:
        yield f"unfinished, so their groups come last and get no verdict: {', '.join(short)}"
    yield from (x.changed_code for x in entries if x.changed_code)
    budgets, units = [entry.budget for entry in entries], {entry.unit for entry in entries}
    if len(units) > 1 or max(budgets) > _BUDGET_SLACK * min(budgets):
        each = "; ".join(f"{name} {_budget(group[task])}" for name, group in groups.items())
        yield f"the budgets differ on {task}: {each}"
    for setting in ("env_kwargs", "wrappers"):
        first, *others = (getattr(entry.config, setting) for entry in entries)
        if any(other != first for other in others):
            yield f"the groups differ in their {setting} on {task}, and each is scored with its own"


def _budget(entries: Sequence[Entry]) -> str:
    ends = dict.fromkeys(end(entry.budget for entry in entries) for end in (min, max))
    return f"{' to '.join(f'{end:,}' for end in ends)} {entries[0].unit}"
