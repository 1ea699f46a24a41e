"""Storage for the transitions of one collection."""

import operator
from typing import Any

import numpy as np
import torch

from rlweave.data.fields import typed
from rlweave.data.rows import require_fitting_dtype, require_same_fields
from rlweave.framework.batch import Batch, as_arrays, as_batch, as_dict
from rlweave.framework.devices import dtype_of, to_device
from rlweave.framework.errors import ConfigError
from rlweave.framework.limits import require_room
from rlweave.framework.options import Count, check
from rlweave.framework.tree import Path, Tree, flatten, map_leaves


class RolloutStorage:
    """Arrays [time, env], allocated at the first step. They double if `steps` is too few."""

    def __init__(self, steps: int = 128) -> None:
        self._capacity, self._length = check("steps", steps, Count), 0
        self._columns: dict[str, Tree] = {}
        _require_room(self._capacity, 64)  # the least that a step takes
        self.device: torch.device | None = None

    def keep_on(self, device: torch.device) -> None:
        """Hold tensors on this device, in place of arrays. A collector of a simulator asks so."""
        self.device = device
        self._columns = map_leaves(lambda leaf: to_device(leaf, device), self._columns)

    def __len__(self) -> int:
        return self._length

    def clear(self) -> None:
        self._length = 0

    def append(self, transition: Any) -> None:
        """Copy in one step: a dict of arrays, or a Batch, with a row for each environment."""
        if (device := self.device) is not None:
            step = map_leaves(lambda leaf: to_device(leaf, device).detach(), as_dict(transition))
        else:
            step = transition if type(transition) is dict else as_arrays(transition)
        if not self._columns:
            _require_room(self._capacity, _bytes(step), device)
            self._columns = map_leaves(self._allocate, step)
        elif self._length == self._capacity:
            _require_room(2 * self._capacity, _bytes(step), device)
            self._capacity *= 2
            join: Any = np.concatenate if device is None else torch.cat
            self._columns = map_leaves(lambda x: join([x, x]), self._columns)
        try:
            _write(self._columns, step, self._length, ())
        except ConfigError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            require_same_fields(flatten(self._columns), flatten(step))
            raise ConfigError(
                f"{error.args[0]} has changed its shape: {error.__cause__}"
            ) from error
        self._length += 1

    def _allocate(self, value: Any) -> Any:
        if self.device is not None:
            return value.new_empty(self._capacity, *value.shape)
        return np.empty((self._capacity, *np.shape(value)), np.asarray(value).dtype)

    def arrays(self) -> dict[str, Tree]:
        """What has been appended. It shares this storage, so it is good until the next append."""
        if self._length == self._capacity:
            return self._columns.copy()
        return map_leaves(lambda leaf: leaf[: self._length], self._columns)

    def last(self) -> Batch:
        """The newest step, [env]. Changing its tensors in place changes what is stored."""
        if not self._length:
            raise ConfigError("the storage is empty; read last() after a step, as in after_step")
        return as_batch(map_leaves(lambda leaf: leaf[self._length - 1], self._columns))

    def state_dict(self) -> dict[str, Any]:
        return {"length": self._length, "steps": self.arrays() if self._length else {}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clear()
        for time in range(state["length"]):
            self.append(map_leaves(operator.itemgetter(time), state["steps"]))


def _bytes(step: Tree) -> int:
    return sum(_sized(leaf).nbytes for leaf in flatten(step).values())


def _sized(leaf: Any) -> Any:
    return leaf if isinstance(leaf, torch.Tensor) else np.asarray(leaf)


def _require_room(steps: int, step_bytes: int, device: torch.device | None = None) -> None:
    settings = "the collector's steps (collect_steps), or num_envs"
    require_room(steps * step_bytes, f"a rollout of {steps:,} steps", settings, device)


def _write(columns: dict[str, Tree], step: dict[str, Tree], time: int, path: Path) -> None:
    if len(step) != len(columns):
        raise LookupError(".".join(path))
    for key, column in columns.items():
        value = step[key]
        if type(column) is dict:
            _write(column, value, time, (*path, key))
            continue
        if type(value) is not type(column) or value.dtype is not column.dtype:
            require_fitting_dtype((*path, key), dtype_of(_sized(value)), dtype_of(column))
        try:
            column[time] = value
        except (ValueError, RuntimeError) as error:
            raise ValueError(".".join((*path, key))) from error


class EpisodeStorage:
    """Cuts trajectories into whole episodes, and keeps the beginnings of unfinished ones."""

    def __init__(self) -> None:
        self._begun: dict[int, list[Tree]] = {}  # by environment, in pieces
        self._whole: list[Tree] = []

    def __len__(self) -> int:
        """The number of whole episodes."""
        return len(self._whole)

    def add(self, trajectories: Any) -> None:
        data = typed(trajectories)
        ended = data["terminated"] | data["truncated"]
        # Episodes are queued in the order in which they ended.
        starts = dict.fromkeys(range(ended.shape[1]), 0)
        for time, env in np.argwhere(ended).tolist():
            self._extend(data, env, starts[env], time + 1)
            starts[env] = time + 1
            if pieces := self._begun.pop(env, None):
                episode = map_leaves(lambda *parts: np.concatenate(parts), *pieces)
                episode["truncated"][-1] |= data["truncated"][time, env]  # a worker's failure
                self._whole.append(episode)
        for env, start in starts.items():
            self._extend(data, env, start, len(ended))

    def _extend(self, data: Tree, env: int, start: int, stop: int) -> None:
        times = start + np.flatnonzero(data["valid"][start:stop, env])
        if not len(times):
            return
        piece = map_leaves(lambda leaf: leaf[times, env], data)
        before = self._begun.pop(env, [])
        # Another collector on the same environments may have taken a part of this episode.
        if piece["episode_step"][0] == 0:
            self._begun[env] = [piece]
        elif before and (before[-1]["episode_id"][-1], before[-1]["episode_step"][-1] + 1) == (
            piece["episode_id"][0],
            piece["episode_step"][0],
        ):
            before.append(piece)
            self._begun[env] = before

    def take(self, count: int) -> list[Batch]:
        """Remove and return up to `count` of the oldest whole episodes."""
        taken, self._whole = self._whole[:count], self._whole[count:]
        return [as_batch(episode) for episode in taken]

    def state_dict(self) -> dict[str, Any]:
        return {"begun": map_leaves(list, self._begun), "whole": list(self._whole)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._begun = map_leaves(list, state["begun"])
        self._whole = [map_leaves(np.copy, episode) for episode in state["whole"]]
