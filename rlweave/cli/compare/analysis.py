"""From scored runs to the figures of a comparison, and to what a reader must know beside them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rlweave.cli.compare.entries import Entry, Groups
from rlweave.framework import statistics
from rlweave.framework.statistics import Tasks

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


class Pair(NamedTuple):
    name: str
    other: str
    chance: Estimate  # that a run of the first beats one of the other

    @property
    def verdict(self) -> str:
        if self.chance.interval is None:
            return "too few seeds to tell"
        low, high = self.chance.interval
        return "better" if low > 0.5 else "worse" if high < 0.5 else "cannot tell at these seeds"


class Comparison(NamedTuple):
    tasks: list[str]
    scales: Scales  # empty for one task's own returns
    groups: list[Group]  # the highest IQM first
    pairs: list[Pair]
    notes: list[str]


def has_enough_seeds(scores: Tasks) -> bool:
    """With fewer, a 95% interval would miss the truth more than one time in ten."""
    runs = [task.shape[-1] for task in scores]
    return min(runs) >= 5 or (min(runs) >= 3 and sum(runs) >= 9)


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
    groups.sort(key=lambda group: -group.iqm.value)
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
    return (low, high) if low < high else (low - 1, high)  # then every run is a best one


def _group(name: str, entries: dict[str, list[Entry]], scales: Scales) -> Group:
    scores = [
        normalized(np.sort([entry.score for entry in members]), task, scales)
        for task, members in entries.items()
    ]
    interval = None
    if has_enough_seeds(scores):
        low, high = statistics.interval(statistics.pooled_iqm, scores)
        interval = float(low), float(high)
    return Group(name, entries, scores, Estimate(float(statistics.pooled_iqm(scores)), interval))


def _pairs(groups: Sequence[Group], baseline: str | None) -> list[tuple[Group, Group]]:
    if baseline is not None:
        (other,) = (group for group in groups if group.name == baseline)
        return [(group, other) for group in groups if group is not other]
    if len(groups) > _MOST_FOR_ALL_PAIRS:
        return [(groups[0], other) for other in groups[1:]]
    return list(itertools.combinations(groups, 2))


def _pair(group: Group, other: Group) -> Pair:
    both = group.scores, other.scores
    interval = statistics.improvement_interval(*both) if all(map(has_enough_seeds, both)) else None
    return Pair(group.name, other.name, Estimate(float(statistics.improvement(*both)), interval))


def _notes(task: str, entries: Sequence[Entry], groups: Groups) -> Iterator[str]:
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
