"""Proportional prioritised replay (Schaul et al., ICLR 2016)."""

from typing import Any

import numpy as np
import torch

from rlweave.data.replay import ReplayBuffer
from rlweave.data.sequences import Window
from rlweave.framework.batch import Batch, as_arrays, as_batch
from rlweave.framework.devices import (
    dtype_of,
    take,
    to_device,
    to_device_of,
    torch_generator,
    widened,
    zeros,
)
from rlweave.framework.errors import ConfigError, NonFiniteError
from rlweave.framework.options import Fraction, NonNegative, check

_FLOOR = 1e-6  # added to every priority, so that no transition is lost for good
_FAN_OUT = 16  # a wide tree has few levels, and each level costs a few NumPy calls


class SumTree:
    """Finds slots in proportion to their masses, in O(log n) and a whole batch at once."""

    def __init__(self, capacity: int, device: torch.device | None = None) -> None:
        self._levels: list[Any] = []  # leaves first; one row for each parent
        while not self._levels or capacity > 1:
            capacity = -(-capacity // _FAN_OUT)
            self._levels.append(zeros((capacity, _FAN_OUT), np.float64, device))
        self.masses = self._levels[0].reshape(-1)
        self._nearly_one = 1 - float(np.finfo(dtype_of(self.masses)).eps)

    def set(self, slots: Any, masses: Any) -> None:
        for level in self._levels:
            level.reshape(-1)[slots] = masses
            slots = slots // _FAN_OUT
            masses = take(level, slots).sum(1)  # summed afresh, so rounding never builds up

    def fill(self, masses: Any) -> None:
        """Set the first slots. `set` would sum each parent again for every leaf below it."""
        masses = to_device_of(masses, self.masses)
        for level in self._levels:
            level.reshape(-1)[: len(masses)] = masses
            masses = level[: -(-len(masses) // _FAN_OUT)].sum(1)

    def find(self, fractions: Any) -> Any:
        """The slots at these fractions, in [0, 1), of the total mass."""
        nodes, targets = (fractions < 0) * 0, fractions * self._levels[-1].sum()
        for level in reversed(self._levels):
            children = take(level, nodes)
            ends = children.cumsum(1)
            # Rounding must not carry a target past the last child that has any mass.
            targets = targets.clip(max=ends[:, -1] * self._nearly_one)
            is_before = ends <= targets[:, None]
            targets = (targets - (children * is_before).sum(1)).clip(min=0)
            nodes = nodes * _FAN_OUT + is_before.sum(1).clip(max=_FAN_OUT - 1)
        return nodes


class PrioritizedReplayBuffer(ReplayBuffer):
    """Samples in proportion to priority ** alpha. New transitions get the highest so far.

    A sample also has `slot`, for `update_priorities`, and `weight`: the importance weight
    (N·P) ** -beta, divided by the batch's largest. A sequence has those of the step that was drawn
    for it.
    """

    def __init__(
        self,
        capacity: int,
        *,
        alpha: float = 0.6,
        beta: float = 0.4,
        n_step: int = 1,
        seed: int = 0,
    ) -> None:
        self.alpha, self.beta = check("alpha", alpha, NonNegative), check("beta", beta, Fraction)
        super().__init__(capacity, n_step=n_step, seed=seed)

    def clear(self) -> None:
        super().clear()
        self._tree = SumTree(self.capacity, self.device)
        self._highest: Any = 1.0

    def _on_write(self, slots: slice) -> None:
        self._tree.set(
            to_device_of(np.arange(slots.start, slots.stop), self._tree.masses), self._highest
        )

    def sample(
        self, batch_size: int, *, beta: float | None = None, window: Window | None = None
    ) -> Batch:
        self._require_data(batch_size * (window.span(self.n_step) if window else 1))
        slots = self._tree.find(self._stratified(batch_size))
        masses = self._tree.masses[slots]
        weight = as_batch((masses.min() / masses) ** (self.beta if beta is None else beta))
        return as_batch({**self._read(slots, window), "slot": slots, "weight": weight.float()})

    def _stratified(self, count: int) -> Any:
        """One draw from each of `count` equal parts of [0, 1)."""
        if (device := self.device) is None:
            return (np.arange(count) + self._rng.random(count)) / count
        how: Any = {"device": device, "dtype": self._tree.masses.dtype}
        draws = torch.rand(count, generator=torch_generator(self._rng, device), **how)
        return (torch.arange(count, **how) + draws) / count

    def update_priorities(self, slots: Any, priorities: Any) -> None:
        """On a device, one that is not finite spoils the next weights, and `trainer` says so."""
        slots, priorities = (
            to_device(x, self.device).detach() if self.device else as_arrays(x)
            for x in (slots, priorities)
        )
        if priorities.shape != slots.shape or not (
            self.device or 0 <= slots.min() <= slots.max() < len(self)
        ):
            raise ConfigError("update_priorities takes a sample's `slot` and a priority for each")
        if not (self.device or np.isfinite(priorities).all()):
            raise NonFiniteError("a priority is not finite; the learner has diverged")
        masses = (abs(widened(priorities)) + _FLOOR) ** self.alpha
        self._tree.set(slots, masses)
        self._highest = masses.max().clip(min=self._highest)

    def state_dict(self) -> dict[str, Any]:
        masses = self._tree.masses[: len(self)]
        return {**super().state_dict(), "masses": masses, "highest": float(self._highest)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._tree.fill(state["masses"])
        self._highest = state["highest"]
