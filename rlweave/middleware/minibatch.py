"""Feeds collected data to a learner in shuffled minibatches."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from rlweave.data.fields import flags
from rlweave.data.rows import all_rows, row_bytes
from rlweave.framework import ConfigError, Middleware, OnlineRLContext, combinator
from rlweave.framework.batch import Batch, as_arrays, as_batch, as_dict
from rlweave.framework.declare import declaration_of
from rlweave.framework.devices import take, to_device_of
from rlweave.framework.dispatch import Chain
from rlweave.framework.edits import Stretch
from rlweave.framework.limits import require_room
from rlweave.framework.options import Count, Epochs, Natural, check
from rlweave.framework.tree import Path, flatten, unflatten
from rlweave.policies import Learner

_Columns = dict[Path, Any]  # arrays, or a simulator's tensors; row numbers are always arrays
_Padding = Callable[[Any], Any]  # from a minibatch of real rows to one of the full size
_TABLES = ("sequences", "gapped_sequences")


def epochs(
    *steps: Middleware,
    times: int = 1,
    batch_size: int,
    sequence_length: int | None = None,
    seed: int = 0,
) -> Middleware:
    """Go `times` through the trajectories or episodes, running `steps` on each minibatch.

    Every real transition is used once a pass, in an order that follows `seed`. A minibatch holds
    up to `batch_size` of them and nothing else; `trainer` pads a short one only for a learner
    whose `takes_padding` is true.

    A learner ends the epochs early with a true `stop_epochs` in its output.

    With `sequence_length`, as a recurrent policy needs, the rows are runs of consecutive steps.
    `sequences` [sequence, time] then holds their row numbers. Beside a learner that takes padding,
    a minibatch with gaps has `gapped_sequences` instead, with -1 in each gap.
    """
    times, batch_size = check("times", times, Epochs), check("batch_size", batch_size, Count)
    length = check("sequence_length", sequence_length, Count | None)
    if batch_size % (length or 1):
        raise ConfigError(f"batch_size {batch_size} must be a multiple of sequence_length {length}")
    require_room(64 * batch_size, "a minibatch", {"batch_size": batch_size})
    shuffler = np.random.default_rng([check("seed", seed, Natural), 6])

    @combinator(
        *steps,
        passes="many",
        reads="trajectories" if length else "trajectories|episodes",
        gives={"train_data": "trajectories|episodes", "train_data.weight": ""},
        uses={"shuffler": shuffler},
        detail=f"times={times}, batch_size={batch_size}",
    )
    def epochs(ctx: OnlineRLContext, run: Chain) -> None:
        ctx.train_data = None
        data = ctx.episodes if ctx.trajectories is None else ctx.trajectories
        if data is None or not len(data):
            return
        columns, real = all_rows(data, as_tensors=ctx.data_device is not None)
        groups = _sequences(data, length) if length else real
        groups = np.arange(len(next(iter(columns.values())))) if groups is None else groups
        if not len(groups):
            return
        learners = list(_learners(run.steps))
        are_trainers = all(declaration_of(step).name == "trainer" for step in run.steps)
        read = _read_by(learners, columns) if are_trainers else columns
        # Without padding, only runs of one length can share a minibatch.
        is_regrouped = length and not any(getattr(x, "takes_padding", False) for x in learners)
        parts = (groups[shuffler.permutation(len(groups))] for _ in range(times))
        parts = (y for x in parts for y in _runs_by_length(x)) if is_regrouped else parts
        with Stretch(run.unedited):
            try:
                for rows in (rows for part in parts for rows in _split(part, batch_size)):
                    ctx.train_data, ctx._padding = _minibatch(read, rows, batch_size)
                    run(ctx)
                    if _asks_to_stop(ctx):
                        break
            finally:
                ctx._padding = None
        if read is not columns:  # for whatever reads it later
            ctx.train_data, _ = _minibatch(columns, rows, batch_size)

    return epochs


def _asks_to_stop(ctx: OnlineRLContext) -> bool:
    output = as_dict(object.__getattribute__(ctx, "train_output"))  # optional, so not declared
    return output is not None and bool(output.get("stop_epochs", False))


def _learners(steps: Iterable[Middleware]) -> Iterator[Any]:
    """Those of the trainers among these."""
    for step in map(declaration_of, steps):
        if step.name == "trainer":
            yield from step.uses.values()
        yield from _learners(step.children)


def _read_by(learners: list[Any], columns: _Columns) -> _Columns:
    unread = [x.unread_fields if isinstance(x, Learner) else () for x in learners]
    read = {p: x for p, x in columns.items() if not all(p[0] in each for each in unread)}
    return read if unread and len(read) < len(columns) else columns


def _sequences(trajectories: Any, length: int) -> np.ndarray:
    """The numbers of the rows [sequence, time], with -1 where there is no real step."""
    valid = flags("valid", as_arrays(as_dict(trajectories)["valid"]))
    settings = {"sequence_length": length, "num_envs": valid.shape[1]}
    require_room(16 * length * valid.shape[1], "a table of sequences", settings)
    rows = np.where(valid, np.arange(valid.size).reshape(valid.shape), -1).T
    groups = np.pad(rows, [(0, 0), (0, -len(valid) % length)], constant_values=-1)
    groups = groups.reshape(-1, length)
    return groups[(groups >= 0).any(axis=1)]


def _runs_by_length(groups: np.ndarray) -> Iterator[np.ndarray]:
    """The unbroken runs of real rows in these sequences, as one table for each length."""
    flat = np.pad(groups, [(0, 0), (1, 1)], constant_values=-1).ravel()
    starts, stops = (np.flatnonzero(np.diff(flat >= 0)) + 1).reshape(-1, 2).T
    for length in np.unique(stops - starts):
        yield flat[starts[stops - starts == length, None] + np.arange(length)]


def _split(groups: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """`groups` are shuffled row numbers: [row], or [sequence, time]."""
    count = size // groups[0].size
    return (groups[start : start + count] for start in range(0, len(groups), count))


def _minibatch(columns: _Columns, groups: np.ndarray, size: int) -> tuple[Batch, _Padding | None]:
    first, is_real = next(iter(columns.values())), groups.ravel() >= 0
    rows = to_device_of(real := groups.ravel()[is_real], first)
    batch = unflatten([(path, take(column, rows)) for path, column in columns.items()])
    weight = as_batch(batch["weight"]).float() if "weight" in batch else np.ones(len(real), "f")
    batch["weight"] = to_device_of(weight, first)
    if groups.ndim > 1:
        places = np.where(is_real, is_real.cumsum() - 1, -1).reshape(groups.shape)
        batch["sequences" if is_real.all() else "gapped_sequences"] = to_device_of(places, first)
    shape = (size // groups[0].size, *groups.shape[1:])
    is_full = len(real) == math.prod(shape)
    return as_batch(batch), None if is_full else _padding(is_real, shape, first)


def _padding(is_real: np.ndarray, shape: tuple[int, ...], example: Any) -> _Padding:
    """It pads what it is given, so a learner sees the changes of the middleware before it."""
    size, count = int(np.prod(shape)), np.count_nonzero(is_real)

    def pad(batch: Any) -> Any:
        data = as_arrays(batch) if type(example) is np.ndarray else as_dict(as_batch(batch))
        if type(data) is not dict or np.shape(data.get("weight", 0)) != (count,):
            return batch  # no longer this minibatch
        leaves = flatten({k: v for k, v in data.items() if k not in _TABLES})
        rows = {path: leaf for path, leaf in leaves.items() if leaf.shape[:1] == (count,)}
        require_room(size * row_bytes(rows), "a minibatch", {"batch_size": size})
        is_kept = np.concatenate([is_real, np.zeros(size - len(is_real), bool)])
        sources = (is_kept.cumsum() - 1).clip(0)  # a gap repeats a real row, which is finite
        sources = to_device_of(sources, example)
        padded = leaves | {path: take(leaf, sources) for path, leaf in rows.items()}
        padded["weight",] *= to_device_of(is_kept, example)
        if len(shape) > 1:
            padded["sequences",] = to_device_of(np.arange(size).reshape(shape), example)
        return as_batch(unflatten(padded.items()))

    return pad
