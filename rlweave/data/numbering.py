"""Gives recorded episodes the fields by which a collector tells its own apart."""

from typing import Any

import numpy as np

from rlweave.data.fields import flags
from rlweave.data.rows import real_rows
from rlweave.framework.tree import Path

BOOKKEEPING = ("episode_id", "episode_step", "train_iter")
Rows = dict[Path, np.ndarray]


def lacks_numbers(rows: Rows) -> bool:
    """Whether these are transitions that do not say which episode they are from."""
    has_ends = ("terminated",) in rows and ("truncated",) in rows
    return has_ends and ("episode_id",) not in rows and ("episode_step",) not in rows


def ends(rows: Rows) -> np.ndarray:
    return flags("terminated", rows["terminated",]) | flags("truncated", rows["truncated",])


def numbers(data: Any, rows: Rows, first: int, must_be_whole: bool) -> Rows:
    """The missing fields for the `rows` of `data`, which are numbered from `first`.

    A list says where its episodes end. A flat batch is cut wherever a step does not begin where
    the one before arrived, and with `must_be_whole` gets nothing unless each cut is at an end.
    """
    is_last = ends(rows)
    if isinstance(data, list | tuple) and all(np.ndim(x["terminated"]) == 1 for x in data):
        lengths = [len(real_rows(episode)["terminated",]) for episode in data]
        is_last[np.cumsum(lengths) - 1] = True
    else:
        is_break = _breaks(rows)
        if must_be_whole and (is_break & ~is_last).any():
            return {}
        is_last |= is_break
    places = np.arange(len(is_last))
    starts = np.maximum.accumulate(places * np.roll(is_last, 1))
    return {
        ("episode_id",): -1 - first - starts,  # a collector's are not negative
        ("episode_step",): places - starts,
        ("train_iter",): np.full(len(places), -1),
    }


def _breaks(rows: Rows) -> np.ndarray:
    pairs = [(x, rows.get(("next_obs", *p[1:]))) for p, x in rows.items() if p[0] == "obs"]
    is_break = np.full(len(rows["terminated",]), not pairs)
    for obs, reached in pairs:
        if reached is None or reached.shape != obs.shape:
            return np.ones_like(is_break)
        is_break[:-1] |= (obs[1:] != reached[:-1]).any(axis=tuple(range(1, obs.ndim)))
    is_break[-1] = True
    return is_break
