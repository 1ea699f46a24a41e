"""Keeps an agent's last transition until no more reward can come for it."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from rlweave.framework.tree import Path, Tree, flatten, unflatten

# With several groups, these fields are dicts by group. The others have a row for every agent.
BY_GROUP = ("obs", "next_obs", "action", "action_mask", "next_action_mask", "inference_output")


class WaitingRows:
    """A row that waits is not `valid` at its own step. It takes the place of a later, empty one.

    So it reaches the estimators and the buffers once, with all its reward. None waits until an
    absent agent has been seen to get any.
    """

    def __init__(self, groups: Mapping[str, slice], rows: int) -> None:
        self._groups = groups
        self.is_needed = False
        self._waited = np.full(rows, -1)  # steps, or -1 where nothing waits
        self._kept: dict[Path, np.ndarray] = {}

    def clear(self) -> None:
        self._waited[:] = -1

    def exchanged(
        self,
        transition: dict[str, Tree],
        gammas: Mapping[str, float],
        *,
        late: np.ndarray,
        leaves: np.ndarray,
        is_due: np.ndarray,
    ) -> dict[str, Tree]:
        """Add the `late` rewards, give out the rows that are due, and keep those that leave."""
        columns = {path: np.array(leaf) for path, leaf in flatten(transition).items()}
        if self._kept.keys() != columns.keys():  # another collector's fields
            self._kept = deepcopy(columns)
            self.clear()
        self._waited += (is_waiting := self._waited >= 0)
        for name, rows in self._groups.items():
            discount = gammas[name] ** self._waited[rows].clip(0)
            self._kept["reward",][rows] += late[rows] * discount * is_waiting[rows]
        is_due = is_due & is_waiting
        for path, column in columns.items():
            is_own = len(self._groups) > 1 and path[0] in BY_GROUP
            rows, kept = self._groups[path[1]] if is_own else slice(None), self._kept[path]
            column[is_due[rows]] = kept[is_due[rows]]
            kept[leaves[rows]] = column[leaves[rows]]
        for name in ("valid", "terminated", "truncated"):
            columns[name,] &= ~leaves
        self._waited[is_due], self._waited[leaves] = -1, 0
        return unflatten(columns.items())

    def state_dict(self) -> dict[str, Any]:
        return deepcopy({"is_needed": self.is_needed, "waited": self._waited, "kept": self._kept})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.is_needed, self._waited, self._kept = deepcopy(state).values()
