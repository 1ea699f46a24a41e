"""The parts of a replay buffer that lives on a device. Sampling reads nothing back from it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlweave.framework.devices import dtype_of, to_device, torch_dtype, widest
from rlweave.framework.tree import Path

_FAN_OUT = 16


class TensorColumn:
    def __init__(self, capacity: int, example: Any, device: torch.device) -> None:
        given = dtype_of(example)
        self.dtype = np.dtype(np.float32) if given == np.float64 else given
        self.shape = tuple(example.shape[1:])
        dtype = torch_dtype(self.dtype)
        self._tensor = torch.empty(capacity, *self.shape, dtype=dtype, device=device)

    def write(self, slots: slice, rows: Any) -> None:
        self._tensor[slots] = to_device(rows, self._tensor.device).detach()

    def read(self, slots: Tensor) -> Tensor:
        return self._tensor.index_select(0, slots) if slots.dim() == 1 else self._tensor[slots]

    def save(self, size: int) -> Tensor:
        return self._tensor[:size]


class TensorSuccessors:
    """Each slot's successor in its episode, or else the slot itself."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self._capacity = capacity
        self._next = torch.arange(capacity + 1, device=device)  # the last takes unwanted writes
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
        is_open[:-1] &= ~joins
        self._tails = table[:, is_open]

    def follow(self, slots: Tensor, n: int) -> tuple[Tensor, Tensor]:
        """Paths [batch, n] from `slots`, which stay on their last slot, and their true lengths."""
        path = [slots]
        for _ in range(n - 1):
            path.append(self._next[path[-1]])
        paths = torch.stack(path, 1)
        return paths, 1 + (paths[:, 1:] != paths[:, :-1]).sum(1)

    def save(self, size: int) -> dict[str, Any]:
        return {"next": self._next[:size], "tails": self._tails}

    def load(self, saved: dict[str, Any]) -> None:
        self._next[: len(saved["next"])] = to_device(saved["next"], self._next.device)
        self._tails = to_device(saved["tails"], self._next.device)


class TensorSumTree:
    """Finds slots in proportion to their masses, as `SumTree` does."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self._levels: list[Tensor] = []  # leaves first; one row for each parent
        while not self._levels or capacity > 1:
            capacity = -(-capacity // _FAN_OUT)
            self._levels.append(
                torch.zeros(capacity, _FAN_OUT, dtype=widest(device), device=device)
            )
        self.masses = self._levels[0].view(-1)

    def set(self, slots: Tensor, masses: Any) -> None:
        for level in self._levels:
            level.view(-1)[slots] = masses
            slots = slots // _FAN_OUT
            masses = level[slots].sum(1)

    def fill(self, masses: Tensor) -> None:
        self.masses[: len(masses)] = to_device(masses, self.masses.device)
        for below, level in zip(self._levels, self._levels[1:], strict=False):
            level.view(-1)[: len(below)] = below.sum(1)

    def find(self, fractions: Tensor) -> Tensor:
        nodes = torch.zeros_like(fractions, dtype=torch.int64)
        targets = (fractions * self._levels[-1].sum())[:, None]
        for level in reversed(self._levels):
            children = level[nodes]
            ends = children.cumsum(1)
            # Rounding must not carry a target past the last child that has any mass.
            targets = targets.minimum(ends[:, -1:].nextafter(torch.zeros_like(targets)))
            child = (ends > targets).byte().argmax(1, keepdim=True)
            targets = (targets - (ends - children).gather(1, child)).clamp(min=0)
            nodes = nodes * _FAN_OUT + child[:, 0]
        return nodes
