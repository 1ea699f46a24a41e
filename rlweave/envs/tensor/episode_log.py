"""Keeps what a simulator's steps must tell the host, and reads it all at once."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlweave.framework.errors import EnvError, NonFiniteError

# More than this is read at once, unasked.
_MOST_STEPS, _MOST_NUMBERS = 4096, 2**24


class Check(NamedTuple):
    field: str
    values: Tensor  # [env], and not finite where something is wrong
    wrong: str
    error: type[Exception]


def finite(field: str, values: Tensor, fix: str = "correct the simulator") -> Check:
    sums = values if values.dim() == 1 else values.flatten(1).sum(1)  # one pass, and no branch
    return Check(field, sums, f"is not finite in float32; {fix}", NonFiniteError)


def holds(field: str, truths: Tensor, wrong: str) -> Check:
    truths = truths if truths.dim() == 1 else truths.flatten(1).all(1)
    return Check(field, torch.where(truths, 0.0, torch.nan), wrong, EnvError)


@dataclass(slots=True)
class Report:
    """What has happened since the last one."""

    returns: np.ndarray = field(default_factory=lambda: np.zeros(0))  # of the episodes that ended
    lengths: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    figures: dict[str, np.ndarray] = field(default_factory=dict)  # to log, by metric
    info_names: set[str] = field(default_factory=set)


class _Entry(NamedTuple):
    numbers: Tensor  # the checks' values, then the reward, the end flags and the figures
    checks: list[Check]
    sizes: dict[str, int]  # of the figures
    steps: int
    steps_taken: int  # before them
    plain: dict[str, float]  # the figures that were on the host already
    of_episodes: set[str]  # those that count once for each episode that ended


class EpisodeLog:
    def __init__(self, name: str, rows: int) -> None:
        self._name, self._rows = name, rows
        self.clear()

    def clear(self) -> None:
        """Every episode is at its beginning."""
        self.returns, self.lengths = np.zeros(self._rows), np.zeros(self._rows, np.int64)
        self.has_finished = np.zeros(self._rows, bool)  # an episode, since then
        self.is_cut = np.zeros(self._rows, bool)  # it began at an age above 0
        self.is_foreign = np.zeros(self._rows, bool)  # an evaluation began it
        self._unread: list[_Entry] = []
        self._ended: list[tuple[np.ndarray, np.ndarray]] = []
        self._figures: dict[str, list[Any]] = defaultdict(list)

    def add(
        self,
        checks: list[Check],
        reward: Tensor,
        ends: Tensor,
        figures: Mapping[str, Tensor | float],
        of_episodes: set[str],
        steps_taken: int,
    ) -> None:
        """`checks` are in the order of cause and effect, so that the first to fail is named.

        `ends` are 0 where an episode goes on, 1 where its task ended it, and 2 where time ran out.
        The rows of several steps follow each other.
        """
        tensors = {name: x.reshape(-1) for name, x in figures.items() if isinstance(x, Tensor)}
        plain = {name: x for name, x in figures.items() if not isinstance(x, Tensor)}
        numbers = torch.cat([*(x.values for x in checks), reward, ends, *tensors.values()])
        sizes = {name: len(x) for name, x in tensors.items()}
        steps = len(reward) // self._rows
        self._unread.append(_Entry(numbers, checks, sizes, steps, steps_taken, plain, of_episodes))
        if len(self._unread) >= min(_MOST_STEPS, _MOST_NUMBERS // len(numbers)):
            self.read()

    def read(self) -> None:
        """The one host read."""
        entries, self._unread = self._unread, []
        if entries:
            numbers = torch.cat([entry.numbers for entry in entries]).numpy(force=True)
            ends = np.cumsum([len(entry.numbers) for entry in entries])
            for entry, own in zip(entries, np.split(numbers, ends), strict=False):
                self._take_in(entry, own)

    def _take_in(self, entry: _Entry, numbers: np.ndarray) -> None:
        start = (len(entry.checks) + 2) * entry.steps * self._rows
        table = numbers[:start].reshape(-1, entry.steps, self._rows)
        if not np.isfinite(table[:-2]).all():
            time, which, env = np.argwhere(~np.isfinite(table[:-2].swapaxes(0, 1)))[0]
            self._add_steps(*table[-2:, :time])
            check, taken = entry.checks[which], entry.steps_taken + time * self._rows
            raise check.error(
                f"{check.field} of environment {env} of {self._name}, at step {self.lengths[env]} "
                f"of its episode (env_step {taken}), {check.wrong}"
            )
        self._add_steps(table[-2], table[-1])
        figures: dict[str, Any] = dict(entry.plain)
        for name, size in entry.sizes.items():
            figures[name], start = numbers[start : start + size], start + size
        for name, values in figures.items():
            count = np.count_nonzero(table[-1]) if name in entry.of_episodes else 1
            self._figures[name].append(np.repeat(values, count))

    def _add_steps(self, rewards: np.ndarray, ends: np.ndarray) -> None:
        """Both are [time, env]."""
        first = 0
        for time in [*np.flatnonzero(ends[:-1].any(1)), len(ends) - 1][: len(ends)]:
            self.returns += rewards[first : time + 1].sum(0, np.float64)
            self.lengths += time + 1 - first
            first = time + 1
            if len(ended := ends[time].nonzero()[0]):
                whole = ended[~self.is_cut[ended] | (ends[time, ended] == 1)]
                whole = whole[~self.is_foreign[whole]]
                self._ended.append((self.returns[whole], self.lengths[whole]))
                self.has_finished[whole] = True
                self.is_cut[ended] = self.is_foreign[ended] = False
                self.returns[ended], self.lengths[ended] = 0, 0

    def report(self) -> Report:
        self.read()
        report = Report(*map(np.concatenate, zip(*self._ended, strict=True)))  # type: ignore[arg-type]
        for name, parts in sorted(self._figures.items()):
            values = np.concatenate(parts)
            report.figures[name] = values[np.isfinite(values)]  # NaN stands for "not given"
        self._ended, self._figures = [], defaultdict(list)
        return report
