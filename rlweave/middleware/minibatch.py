"""Feeds collected data to a learner in shuffled minibatches."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from rlweave.data.rows import all_rows
from rlweave.framework import ConfigError, Middleware, OnlineRLContext, combinator
from rlweave.framework.batch import Batch, as_arrays, as_batch
from rlweave.framework.dispatch import Chain
from rlweave.framework.options import Count, Natural, check
from rlweave.framework.tree import Path, flatten, map_leaves, unflatten


def epochs(
    *steps: Middleware,
    times: int = 1,
    batch_size: int,
    sequence_length: int | None = None,
    seed: int = 0,
) -> Middleware:
    """Go `times` through the trajectories or episodes, running `steps` on each minibatch.

    Every real transition is used once a pass. Minibatches all have `batch_size` rows: a short
    one is padded, and its `weight` is 0 there.

    With `sequence_length`, as a recurrent policy needs, the rows are runs of consecutive steps.
    `sequences` [sequence, time] then holds their row numbers.
    """
    times, batch_size = check("times", times, Count), check("batch_size", batch_size, Count)
    length = check("sequence_length", sequence_length, Count | None)
    if batch_size % (length or 1):
        raise ConfigError(f"batch_size {batch_size} must be a multiple of sequence_length {length}")
    shuffler = np.random.default_rng([check("seed", seed, Natural), 6])
    extra = {"sequences": torch.arange(batch_size).view(-1, length)} if length else {}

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
        columns, groups = _sequences(data, length) if length else _single_rows(data)
        for _ in range(times):
            order = groups[shuffler.permutation(len(groups))].ravel()
            for ctx.train_data in _minibatches(columns, order, batch_size, extra):
                run(ctx)

    return epochs


_Table = tuple[dict[Path, np.ndarray], np.ndarray]  # columns, and groups of their rows (-1: none)


def _single_rows(data: Any) -> _Table:
    columns, real = all_rows(data)
    if real is None:
        return columns, np.arange(len(next(iter(columns.values()))))
    end = real.max(initial=-1) + 1  # padding repeats the last row, and a phantom one may hold NaN
    return {path: column[:end] for path, column in columns.items()}, real


def _sequences(trajectories: Any, length: int) -> _Table:
    columns = flatten(as_arrays(trajectories))
    valid = columns[("valid",)]
    rows = np.arange(valid.size).reshape(valid.shape).T
    groups = np.pad(rows, [(0, 0), (0, -len(valid) % length)], constant_values=-1).reshape(
        -1, length
    )
    flat = {path: column.reshape(valid.size, *column.shape[2:]) for path, column in columns.items()}
    return flat, groups[(valid.ravel()[groups] & (groups >= 0)).any(axis=1)]


def _minibatches(
    columns: dict[Path, np.ndarray], order: np.ndarray, size: int, extra: dict[str, Any]
) -> Iterator[Batch]:
    if not len(order):
        return
    order = np.concatenate([order, np.full(-len(order) % size, -1)])
    shuffled = {path: column.take(order, axis=0) for path, column in columns.items()}
    weight = (order >= 0) * shuffled.pop(("valid",), True) * shuffled.get(("weight",), 1)
    shuffled["weight",] = weight.astype(np.float32)
    table = unflatten(shuffled.items())
    for start in range(0, len(order), size):
        yield as_batch(map_leaves(itemgetter(slice(start, start + size)), table) | extra)
