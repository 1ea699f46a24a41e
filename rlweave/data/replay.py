"""The uniform replay buffer."""

from typing import Annotated, Any

import numpy as np
import torch

from rlweave.data import numbering
from rlweave.data.columns import (
    Column,
    FrameColumn,
    FramePool,
    frame_axis,
    frame_bytes,
    load_frames,
    save_frames,
)
from rlweave.data.fields import retype
from rlweave.data.links import EpisodeIndex, Successors, TensorSuccessors
from rlweave.data.rows import real_rows, require_fitting_dtype, require_same_fields, row_bytes
from rlweave.data.sequences import Window, sequences_around
from rlweave.framework.batch import Batch, as_arrays, as_batch
from rlweave.framework.devices import dtype_of, to_device, to_device_of, torch_generator
from rlweave.framework.errors import ConfigError, StateError
from rlweave.framework.limits import require_room
from rlweave.framework.options import Count, Natural, Range, check
from rlweave.framework.tree import Path, Tree, unflatten

# In an n-step sample these come from the last transition; all else comes from the first.
_FROM_THE_LAST = frozenset({"next_obs", "next_action_mask", "terminated", "truncated"})
_EPISODE_PLACE = ("episode_id", "episode_step")
_TO_LINK = (*_EPISODE_PLACE, "terminated", "truncated")
# A sample walks its steps one by one.
NStep = Annotated[int, Range("at least 1 and at most 10,000", 1, 10_000)]


class ReplayBuffer:
    """A ring of the newest `capacity` transitions, sampled uniformly with replacement.

    It keeps whatever fields it is given, and allocates at the first push. With `n_step` above 1,
    a sample's `reward` is [batch, n_step], padded with zeros, and `steps` says how many are real.
    The policy does the discounting, so γ is set in one place. Steps are linked by `episode_id`, so
    an edited copy of an episode needs an id of its own. Whole episodes without ids are given some.
    """

    def __init__(self, capacity: int, *, n_step: int = 1, seed: int = 0) -> None:
        self.capacity = check("capacity", capacity, Count)
        self.n_step = check("n_step", n_step, NStep)
        self._rng = np.random.default_rng([check("seed", seed, Natural), 2])
        self.device: torch.device | None = None
        self._is_linked = self.n_step > 1
        self._successors: Any = None
        self._require_room(32)  # the least that a slot takes, whatever is pushed later
        self.clear()

    def keep_on(self, device: torch.device) -> None:
        """Hold tensors on this device. `data_pusher` asks so for a simulator's data.

        A buffer that has been given arrays already stays on the host.
        """
        if device != self.device and (self.device is not None or not self._pushed):
            state = self.state_dict() | {"is_resident": True, "successors": None}
            if self._successors and self.device is not None:
                state["successors"] = self._successors.save(len(self))
            self.device = device
            self.load_state_dict(state)

    def keep_sequences(self) -> None:
        """Link each step to the next, for `sample(window=…)`. `data_fetcher` asks for it."""
        self._is_linked = True
        if self._successors is not None:
            return
        size, device, first = self.capacity, self.device, self._pushed - len(self)
        self._successors = Successors(size) if device is None else TensorSuccessors(size, device)
        if self._pushed:
            self._require_places(self._columns)
            slots = np.arange(first, self._pushed) % size
            slots = to_device(slots, device) if device else slots
            self._link(first, {(x,): self._columns[x,].read(slots) for x in _TO_LINK})

    def _link(self, first: int, rows: dict[Path, Any]) -> None:
        if self.device is not None:
            self._successors.add(first, rows, self._columns)
        else:
            places = rows["episode_id",], rows["episode_step",]
            self._successors.add(first, *places, numbering.ends(rows), self._leads_to)

    def _require_places(self, fields: Any) -> None:
        if missing := {"reward", *_TO_LINK} - {path[0] for path in fields}:
            what = "n-step returns" if self.n_step > 1 else "sequences"
            raise ConfigError(
                f"{what} need {', '.join(sorted(missing))} in the data, or whole episodes"
            )

    def __len__(self) -> int:
        return min(self._pushed, self.capacity)

    def clear(self) -> None:
        """Drop every transition. The next push may have other fields."""
        self._pushed = self._sample_bytes = self._fitting_bytes = 0
        self._columns: dict[Path, Any] = {}
        self._successors = None
        if self._is_linked:
            self.keep_sequences()
        self._index = EpisodeIndex(self.capacity)  # filled only when `look_ahead` asks

    def push(self, data: Any) -> None:
        """Add trajectories [time, env], a list of episodes, or a flat batch."""
        rows = real_rows(data, as_tensors=self.device is not None)
        lengths = set(map(len, rows.values()))
        if len(lengths) > 1:
            raise ConfigError(f"the pushed fields have {sorted(lengths)} rows; they must agree")
        if not (count := sum(lengths)):
            return
        if ("episode_id",) not in rows:
            rows = self._with_numbers(data, as_arrays(rows))
        retype(rows, self._columns)
        if not self._columns:
            self._allocate(rows)
        require_same_fields(self._columns, rows)
        pairs = [(column, rows[path], path) for path, column in self._columns.items()]
        for column, given, path in pairs:
            if given.shape[1:] != column.shape:
                raise ConfigError(
                    f"{'.'.join(path)} has shape {tuple(given.shape[1:])}, but this buffer holds "
                    f"{column.shape}; use another buffer for other data"
                )
            if given.dtype is not column.dtype:
                require_fitting_dtype(path, dtype_of(given), column.dtype)
        done = 0
        while done < count:
            start = (self._pushed + done) % self.capacity
            # Short runs let the frame pool see obs and next_obs close together.
            run = min(count - done, self.capacity - start, count if self.device else 256)
            slots = slice(start, start + run)
            for column, given, _ in pairs:
                column.write(slots, given if run == count else given[done : done + run])
            self._on_write(slots)
            done += run
        if self._successors:
            self._link(self._pushed, rows)
        self._pushed += count

    def _leads_to(self, before: int, after: int) -> bool | None:
        """Whether one slot's `next_obs` is the other's `obs`; `None` if these are not held."""
        pairs = [
            (reached.read(np.array([before])), column.read(np.array([after])))
            for path, column in self._columns.items()
            if path[0] == "obs" and (reached := self._columns.get(("next_obs", *path[1:])))
        ]
        return all(np.array_equal(*pair) for pair in pairs) if pairs else None

    def _with_numbers(self, data: Any, rows: dict[Path, np.ndarray]) -> dict[Path, np.ndarray]:
        held = self._columns
        if not numbering.lacks_numbers(rows) or (held and ("episode_id",) not in held):
            return rows
        # Single steps get ids only to fit in: their n-step returns would all have one step.
        added = numbering.numbers(data, rows, self._pushed, self._is_linked or not held)
        return {path: x for path, x in added.items() if not held or path in held} | rows

    def _on_write(self, slots: slice) -> None:
        """A hook for buffers that keep something more for each slot."""

    def _allocate(self, rows: dict[Path, np.ndarray]) -> None:
        if self._is_linked:
            self._require_places(rows)
        if self.n_step > 1 and np.ndim(rows.get(("reward",), 0)) != 1:
            raise ConfigError("n-step returns need a reward that is one number a transition")
        axes = {path: None if self.device else frame_axis(x) for path, x in rows.items()}
        self._require_room(sum(_slot_bytes(path, rows[path], axis) for path, axis in axes.items()))
        self._sample_bytes = row_bytes(rows) + 32 * self.n_step  # with the slots that it walks
        pool = FramePool()
        self._columns = {
            path: Column(self.capacity, rows[path], self.device)
            if axis is None
            else FrameColumn(self.capacity, rows[path].shape[1:], axis, pool)
            for path, axis in axes.items()
        }

    def _require_room(self, slot_bytes: int) -> None:
        what = f"a buffer of {self.capacity:,} transitions"
        require_room(slot_bytes * self.capacity, what, "its capacity (buffer_size)", self.device)

    def sample(self, batch_size: int, *, window: Window | None = None) -> Batch:
        """A copy of random transitions, with the fields that were pushed, less `valid`.

        With a `window`, it gives sequences, as `data_fetcher` describes them.
        """
        self._require_data(batch_size * (window.span(self.n_step) if window else 1))
        if (device := self.device) is not None:
            how: Any = {"generator": torch_generator(self._rng, device), "device": device}
            return as_batch(self._read(torch.randint(len(self), (batch_size,), **how), window))
        slots = (self._rng.random(batch_size) * len(self)).astype(np.int64)  # `integers` is slow
        return as_batch(self._read(slots, window))

    def __getitem__(self, slots: Any) -> Batch:
        """The transitions in these slots, as `sample` would give them."""
        self._require_data()
        chosen = _positions(slots if isinstance(slots, slice) else as_arrays(slots), len(self))
        return as_batch(self._read(to_device(chosen, self.device) if self.device else chosen))

    def look_ahead(self, batch: Any, field: str, fractions: Any) -> Tree:
        """For each row of a sample, `field` of its own or a later step of its episode, as arrays.

        Args:
            field: A name such as "reward" or "next_obs.achieved_goal".
            fractions: How far ahead, for each row: 0 is its own step, and 1 the newest that is
                held. Uniform fractions make those two and all between them equally likely.
        """
        self._require_data()
        if self.device is not None:
            raise ConfigError("a buffer on a device cannot look ahead; leave out vector='tensor'")
        batch, fractions, root = as_arrays(batch), as_arrays(fractions), tuple(field.split("."))
        held = {p[len(root) :]: col for p, col in self._columns.items() if p[: len(root)] == root}
        if not held or not all(x in batch and (x,) in self._columns for x in _EPISODE_PLACE):
            raise ConfigError(
                f"looking ahead needs {field}, episode_id and episode_step in the data"
            )
        ids, steps = (batch[name] for name in _EPISODE_PLACE)
        if fractions.shape != ids.shape or not ((fractions >= 0) & (fractions <= 1)).all():
            raise ConfigError("look_ahead takes a fraction between 0 and 1 for each row")
        if (first := max(self._index.seen, self._pushed - len(self))) < self._pushed:
            new = np.arange(first, self._pushed) % self.capacity
            self._index.add(first, *(self._columns[name,].read(new) for name in _EPISODE_PLACE))
        slots = self._index.later(ids, steps, fractions)
        if () in held:
            return held[()].read(slots)
        return unflatten((path, column.read(slots)) for path, column in held.items())

    def _require_data(self, batch_size: int = 1) -> None:
        if batch_size < 1:
            raise ConfigError(f"batch_size must be at least 1, not {batch_size}")
        if not self._pushed:
            raise ConfigError("the buffer is empty; push to it before sampling")
        if (nbytes := int(batch_size) * self._sample_bytes) > self._fitting_bytes:
            settings = {"batch_size": batch_size, "n_step": self.n_step}
            require_room(nbytes, f"a batch of {batch_size:,} transitions", settings, self.device)
            self._fitting_bytes = nbytes

    def _steps(self, slots: Any) -> dict[str, Any]:
        return unflatten([(path, col.read(slots)) for path, col in self._columns.items()])

    def _read(self, slots: Any, window: Window | None = None) -> dict[str, Any]:
        if window is not None:
            self.keep_sequences()
            links = self._successors.before, self._successors.after
            return sequences_around(slots, links, self._steps, window, self.n_step, self._rng)
        if self.n_step == 1:
            return self._steps(slots)
        paths, steps = self._successors.follow(slots, self.n_step)
        where = {**dict.fromkeys(_FROM_THE_LAST, paths[:, -1]), "reward": paths}
        batch = unflatten((p, col.read(where.get(p[0], slots))) for p, col in self._columns.items())
        batch["reward"] *= to_device_of(np.arange(self.n_step), steps) < steps[:, None]
        batch["steps"] = steps
        return batch

    def _frame_columns(self) -> list[FrameColumn]:
        return [column for column in self._columns.values() if isinstance(column, FrameColumn)]

    def state_dict(self) -> dict[str, Any]:
        """Only the filled slots. As in torch, its arrays are views: save it before a push."""
        size, nothing = len(self), np.zeros(0, np.int64)
        return {
            "settings": (type(self).__name__, self.capacity, self.n_step),
            "pushed": self._pushed,
            "rng": self._rng.bit_generator.state,
            "columns": {
                path: column.read(nothing) if isinstance(column, FrameColumn) else column.save(size)
                for path, column in self._columns.items()
            },
            "frames": save_frames(self._frame_columns(), size),
            "successors": self._successors and self._successors.save(size),
            **({"is_resident": True} if self.device else {}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        settings = (type(self).__name__, self.capacity, self.n_step)
        if tuple(state["settings"]) != settings:
            raise StateError(f"kind, capacity and n_step were {state['settings']}, not {settings}")
        self.device = (self.device or torch.device("cpu")) if state.get("is_resident") else None
        self._is_linked |= bool(state["successors"])
        self.clear()
        self._pushed, self._rng.bit_generator.state = state["pushed"], state["rng"]
        if saved := dict(state["columns"]):
            retype(saved, {})
            self._allocate(saved)
        for path, column in self._columns.items():
            if not isinstance(column, FrameColumn):
                column.write(slice(len(self)), saved[path])
        load_frames(self._frame_columns(), len(self), state["frames"])
        if state["successors"]:
            self._successors.load(state["successors"])
        elif self._is_linked:  # it was saved before anything asked for sequences
            self._successors = None
            self.keep_sequences()


def _positions(slots: Any, size: int) -> np.ndarray:
    """`np.arange(size)[slots]`, at a cost that does not grow with the size."""
    if isinstance(slots, slice):
        return np.arange(*slots.indices(size))
    chosen = np.atleast_1d(slots)
    if chosen.dtype.kind == "i" and ((chosen >= 0) & (chosen < size)).all():
        return chosen
    return np.atleast_1d(np.arange(size)[slots])


def _slot_bytes(path: Path, example: np.ndarray, axis: int | None) -> int:
    if axis is None:
        return int(np.prod(example.shape[1:])) * example.itemsize
    # A step brings one new frame, which obs and next_obs share.
    return 0 if path[0] == "next_obs" else frame_bytes(example, axis)
