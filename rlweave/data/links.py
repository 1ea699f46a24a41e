"""Which slot of a replay buffer holds each transition's successor, for n-step returns."""

import warnings
from typing import Any

import numpy as np

from rlweave.framework.errors import RlweaveWarning

_NONE = -1


class Successors:
    """A successor is newer than its transition, so the ring never overwrites it first."""

    def __init__(self, capacity: int) -> None:
        self._next = np.full(capacity, _NONE)
        # For each unfinished episode: the number and episode step of its newest transition.
        self._tails: dict[int, tuple[int, int]] = {}

    def add(self, first: int, ids: np.ndarray, steps: np.ndarray, ended: np.ndarray) -> None:
        """Link new transitions, which are numbered from `first` in the order of all pushes."""
        capacity = len(self._next)
        rows = zip(ids.tolist(), steps.tolist(), ended.tolist(), strict=True)
        for number, (episode, step, is_last) in enumerate(rows, first):
            self._next[number % capacity] = _NONE
            tail = self._tails.pop(episode, None)
            if tail and tail[1] + 1 == step and number - tail[0] < capacity:
                self._next[tail[0] % capacity] = number % capacity
            elif tail and step <= tail[1]:
                warnings.warn(
                    "two unfinished episodes in this buffer have one id, so n-step returns may "
                    "mix them; give each make_env that fills it a seed of its own",
                    RlweaveWarning,
                    stacklevel=3,
                )
            if not is_last:
                self._tails[episode] = number, step

    def follow(self, slots: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Paths [batch, n] from `slots`, which stay on their last slot, and their true lengths."""
        path, steps = [slots], np.ones(len(slots), np.int64)
        for _ in range(n - 1):
            following = self._next[path[-1]]
            goes_on = following != _NONE
            path.append(np.where(goes_on, following, path[-1]))
            steps += goes_on
        return np.stack(path, axis=1), steps

    def save(self, size: int) -> dict[str, Any]:
        return {"next": self._next[:size], "tails": dict(self._tails)}

    def load(self, saved: dict[str, Any]) -> None:
        self._next[: len(saved["next"])] = saved["next"]
        self._tails = dict(saved["tails"])
