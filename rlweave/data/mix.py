"""Batches drawn from several buffers. `data_fetcher` takes a mix where it takes a buffer."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlweave.data.numbering import BOOKKEEPING
from rlweave.data.rows import joined
from rlweave.framework.batch import Batch, as_arrays, as_batch, as_dict
from rlweave.framework.errors import ConfigError
from rlweave.framework.limits import require_room
from rlweave.framework.options import NonNegative, check

# For the rows of a buffer that lacks what another one's have.
_DEFAULTS = {"weight": np.float32(1), **dict.fromkeys(("slot", *BOOKKEEPING), -1)}
_OF_COLLECTING = ("inference_output", "info")  # left out unless all have them; no dataset has


class NamedMix:
    """A full batch from each buffer, under its name: `batch.normal`, `batch.failures`.

    To update priorities, the learner returns `priority` as a tree with the same names.
    """

    def __init__(self, buffers: Mapping[str, Any]) -> None:
        if not buffers:
            raise ConfigError("a mix needs at least one buffer")
        self.buffers = dict(buffers)

    def is_ready(self, size: int) -> bool:
        return all(_holds(name, buffer, size) for name, buffer in self.buffers.items())

    def sample(self, batch_size: int, **options: Any) -> Batch:
        return as_batch({k: _sample(b, batch_size, options) for k, b in self.buffers.items()})

    def slots_of(self, batch: Any) -> dict[str, Any] | None:
        parts = as_dict(batch).items()
        return {name: part["slot"] for name, part in parts if "slot" in part} or None

    def update_priorities(self, slots: Mapping[str, Any], priorities: Any) -> None:
        priorities = as_dict(priorities)
        if not isinstance(priorities, dict):
            raise ConfigError("with a NamedMix the learner must give its priorities by name")
        for name in slots.keys() & priorities.keys():
            self.buffers[name].update_priorities(slots[name], priorities[name])


class WeightedMix:
    """One batch whose rows come from the buffers in fixed shares, in the order given.

    `source` holds the place of each row's buffer.
    """

    def __init__(self, buffers: Mapping[str, Any], weights: Mapping[str, float]) -> None:
        if buffers.keys() != weights.keys() or not any(weights.values()):
            raise ConfigError("a WeightedMix needs a weight for each buffer's name, not all 0")
        self.buffers = dict(buffers)
        shares = np.array([check(f"the weight of {k}", weights[k], NonNegative) for k in buffers])
        self._ends = shares.cumsum() / shares.sum()

    def _parts(self, total: int) -> list[tuple[int, Any, int]]:
        sizes = np.diff(np.rint(self._ends * total), prepend=0).astype(int).tolist()
        return [(k, b, sizes[k]) for k, b in enumerate(self.buffers.values()) if sizes[k]]

    def is_ready(self, size: int) -> bool:
        """Whether every buffer holds its share of `size`."""
        shares = np.diff(self._ends, prepend=0)
        return all(
            _holds(name, buffer, max(round(share * size), int(share > 0)))
            for (name, buffer), share in zip(self.buffers.items(), shares, strict=True)
        )

    def sample(self, batch_size: int, **options: Any) -> Batch:
        require_room(8 * int(batch_size), "a batch", {"batch_size": batch_size})
        parts = [
            {**as_arrays(_sample(buffer, size, options)), "source": np.full(size, source)}
            for source, buffer, size in self._parts(batch_size)
        ]
        for name in _OF_COLLECTING:
            if not all(name in part for part in parts):
                parts = [{k: x for k, x in part.items() if k != name} for part in parts]
        for name, default in _DEFAULTS.items():
            for shape in {part[name].shape[1:] for part in parts if name in part}:
                for part in parts:
                    part.setdefault(name, np.full((len(part["source"]), *shape), default))
        return as_batch(joined(parts))

    def slots_of(self, batch: Any) -> Any:
        return as_dict(batch).get("slot")

    def update_priorities(self, slots: Any, priorities: Any) -> None:
        start = 0
        for _, buffer, size in self._parts(len(slots)):
            rows, start = slice(start, start + size), start + size
            if hasattr(buffer, "update_priorities"):
                buffer.update_priorities(slots[rows], priorities[rows])


def _holds(name: str, buffer: Any, size: int) -> bool:
    if size > getattr(buffer, "capacity", size):
        raise ConfigError(
            f"the buffer {name!r} holds at most {buffer.capacity} transitions, and training waits "
            f"for {size}; raise its capacity, or lower the batch size or the warm-up"
        )
    return buffer.is_ready(size) if size and hasattr(buffer, "is_ready") else len(buffer) >= size


def _sample(buffer: Any, size: int, options: dict[str, Any]) -> Batch:
    has_beta = hasattr(buffer, "update_priorities")
    return buffer.sample(size, **{k: x for k, x in options.items() if has_beta or k != "beta"})
