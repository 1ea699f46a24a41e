"""Which slots of a replay buffer hold what came before and after a transition in its episode."""

import warnings
from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlweave.data.sequences import walk
from rlweave.framework.devices import to_device
from rlweave.framework.errors import ConfigError, RlweaveWarning
from rlweave.framework.tree import Path, map_leaves

_NONE = -1
LeadsTo = Callable[[int, int], bool | None]  # do these slots' observations join up, if it has any


class Successors:
    """A successor is newer than its transition, so the ring never overwrites it first."""

    def __init__(self, capacity: int) -> None:
        self._next = np.full(capacity, _NONE)
        self._previous = np.zeros(capacity, np.int64)  # true only where `_next` agrees
        # By id: the number and episode step of each unfinished episode's newest transition.
        # Managers with one seed give their episodes the same ids.
        self._tails: dict[int, list[tuple[int, int]]] = {}

    def add(
        self, first: int, ids: np.ndarray, steps: np.ndarray, ended: np.ndarray, leads_to: LeadsTo
    ) -> None:
        """Link new transitions, which are numbered from `first` in the order of all pushes."""
        capacity = len(self._next)
        rows = zip(ids.tolist(), steps.tolist(), ended.tolist(), strict=True)
        for number, (episode, step, is_last) in enumerate(rows, first):
            self._next[number % capacity] = _NONE
            tails = self._tails.pop(episode, [])
            if len(tails) == 1 and tails[0][1] + 1 == step:
                before: int | None = tails.pop()[0]
            else:
                before = self._take_fitting(tails, number, step, leads_to) if tails else None
            if before is not None and number - before < capacity:
                self._next[before % capacity] = number % capacity
                self._previous[number % capacity] = before % capacity
            if not is_last:
                tails.append((number, step))
            if tails:
                self._tails[episode] = tails

    def _take_fitting(
        self, tails: list[tuple[int, int]], number: int, step: int, leads_to: LeadsTo
    ) -> int | None:
        """Of several episodes with one id, remove the tail that this transition goes on from."""
        capacity = len(self._next)
        tails[:] = [tail for tail in tails if number - tail[0] < capacity]
        fitting = [tail for tail in reversed(tails) if tail[1] + 1 == step]
        if tails and leads_to(number % capacity, number % capacity) is not None:
            fitting = [x for x in fitting if leads_to(x[0] % capacity, number % capacity)]
        elif any(step <= tail[1] for tail in tails) or len(fitting) > 1:
            warnings.warn(
                "two unfinished episodes in this buffer have one id, and no obs and next_obs to "
                "tell them apart, so their n-step returns stop short; give each make_env that "
                "fills it a seed of its own",
                RlweaveWarning,
                stacklevel=4,
            )
            fitting = fitting if len(fitting) == 1 else []
        if not fitting:
            return None
        tails.remove(fitting[0])
        return fitting[0][0]

    def follow(self, slots: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Paths [batch, n] from `slots`, which stay on their last slot, and their true lengths."""
        path, steps = [slots], np.ones(len(slots), np.int64)
        for _ in range(n - 1):
            following = self._next[path[-1]]
            goes_on = following != _NONE
            if len(path) > 8 and not goes_on.any():  # asking costs as much as a step
                path += path[-1:] * (n - len(path))
                break
            path.append(np.where(goes_on, following, path[-1]))
            steps += goes_on
        return np.stack(path, axis=1), steps

    def after(self, slots: np.ndarray) -> np.ndarray:
        following = self._next[slots]
        return np.where(following == _NONE, slots, following)

    def before(self, slots: np.ndarray) -> np.ndarray:
        earlier = self._previous[slots]
        return np.where(self._next[earlier] == slots, earlier, slots)

    def save(self, size: int) -> dict[str, Any]:
        return {"next": self._next[:size], "tails": map_leaves(list, self._tails)}

    def load(self, saved: dict[str, Any]) -> None:
        self._next[: len(saved["next"])] = saved["next"]
        self._tails = map_leaves(list, saved["tails"])
        linked = np.flatnonzero(self._next != _NONE)
        self._previous[self._next[linked]] = linked


class TensorSuccessors:
    """Links by sorting, which needs no read from the device. A slot with none leads to itself."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self._capacity = capacity
        self._next = torch.arange(capacity + 1, device=device)  # the last takes unwanted writes
        self._previous = self._next.clone()  # true only where `_next` agrees
        # Of each unfinished episode's newest transition: id, step, number, and 0 for "not ended".
        self._tails = self._next.new_zeros(4, 0)

    def add(self, first: int, rows: Mapping[Path, Any], columns: Mapping[Path, Any]) -> None:
        """Link the `rows`, numbered from `first`, that have just been written to the `columns`."""
        names, capacity = ("episode_id", "episode_step", "terminated", "truncated"), self._capacity
        ids, steps, terminated, truncated = (to_device(rows[x,], self._next.device) for x in names)
        total = first + len(ids)
        numbers = torch.arange(first, total, device=ids.device)
        self._next[numbers % capacity] = numbers % capacity
        new = torch.stack([ids, steps, numbers, terminated.logical_or(truncated)])
        table = torch.cat([self._tails, new], 1)
        table = table[:, table[0].argsort(stable=True)]  # each episode's steps become neighbours
        ids, steps, numbers, ended = table
        slots, is_open = numbers % capacity, (ended == 0) & (numbers >= total - capacity)
        before, after = slots[:-1], slots[1:]
        joins = is_open[:-1] & (ids[1:] == ids[:-1]) & (steps[1:] == steps[:-1] + 1)
        for path, column in columns.items():  # managers with one seed give the same ids
            if path[0] == "obs" and (reached := columns.get(("next_obs", *path[1:]))):
                is_same = (reached.read(before) == column.read(after)).unsqueeze(-1).flatten(1)
                joins &= is_same.all(1) | (numbers[:-1] >= first)
        self._next[torch.where(joins, before, capacity)] = after
        self._previous[torch.where(joins, after, capacity)] = before
        is_open[:-1] &= ~joins
        self._tails = table[:, is_open]

    def follow(self, slots: Tensor, n: int) -> tuple[Tensor, Tensor]:
        """Paths [batch, n] from `slots`, which stay on their last slot, and their true lengths."""
        return walk(slots, self.after, n)

    def after(self, slots: Tensor) -> Tensor:
        return self._next[slots]

    def before(self, slots: Tensor) -> Tensor:
        earlier = self._previous[slots]
        return torch.where(self._next[earlier] == slots, earlier, slots)

    def save(self, size: int) -> dict[str, Any]:
        return {"next": self._next[:size], "tails": self._tails}

    def load(self, saved: dict[str, Any]) -> None:
        self._next[: len(saved["next"])] = to_device(saved["next"], self._next.device)
        self._tails = to_device(saved["tails"], self._next.device)
        slots = torch.arange(len(self._next), device=self._next.device)
        self._previous[torch.where(self._next != slots, self._next, self._capacity)] = slots


class EpisodeIndex:
    """Finds any later step of an episode at once, where `Successors` would walk to it.

    It can be built again from the buffer's own fields, so it is not saved.
    """

    def __init__(self, capacity: int) -> None:
        self.seen, self._capacity = 0, capacity
        # By id: the steps, and their transitions' numbers. The one that grew last is at the end.
        self._episodes: OrderedDict[int, tuple[array[int], array[int]]] = OrderedDict()

    def add(self, first: int, ids: np.ndarray, steps: np.ndarray) -> None:
        """Take in the newest transitions, numbered from `first` in the order of all pushes."""
        episodes, oldest = self._episodes, first + len(ids) - self._capacity
        while episodes and next(iter(episodes.values()))[1][-1] < oldest:
            episodes.popitem(last=False)
        rows = zip(ids.tolist(), steps.tolist(), strict=True)
        for number, (episode, step) in enumerate(rows, first):
            held, numbers = episodes.setdefault(episode, (array("q"), array("q")))
            if held and step <= held[-1]:
                raise ConfigError(
                    "two episodes in this buffer have one id, so their steps cannot be told "
                    "apart; push each step once and in order, and give each make_env that fills "
                    "it a seed of its own"
                )
            held.append(step)
            numbers.append(number)
            episodes.move_to_end(episode)
            if len(held) > 2 * self._capacity:  # an episode that never ends
                del held[: self._capacity], numbers[: self._capacity]
        self.seen = first + len(ids)

    def later(self, ids: np.ndarray, steps: np.ndarray, fractions: np.ndarray) -> np.ndarray:
        """The slots at these fractions of the way from each step to its episode's newest."""
        found, oldest = [], self.seen - self._capacity
        rows = zip(ids.tolist(), steps.tolist(), fractions.tolist(), strict=True)
        for episode, step, fraction in rows:
            held, numbers = self._episodes.get(episode, ((), ()))
            place, size = bisect_left(held, step), len(held)
            if place == size or held[place] != step or numbers[place] < oldest:
                raise ConfigError(
                    f"step {step} of episode {episode} is not in this buffer; use the buffer that "
                    "the batch was sampled from, before the next push"
                )
            found.append(numbers[place + int(fraction * (size - place)) if fraction < 1 else -1])
        return np.array(found, np.int64) % self._capacity
