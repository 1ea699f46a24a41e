"""Finds the episodes among logged transitions, whatever order their rows are in."""

from typing import NamedTuple

import numpy as np

from rlweave.framework.tree import Tree, flatten

_ORDERED_SHARE = 0.9  # of the rows that end no episode, which lead to the row after them
_ROWS_AT_ONCE = 1 << 14


class Episodes(NamedTuple):
    order: np.ndarray  # the rows, episode by episode
    lengths: np.ndarray
    are_whole: bool  # if not, some are only pieces, and their returns mean nothing


def find_episodes(obs: Tree, next_obs: Tree, ended: np.ndarray) -> Episodes:
    """A row leads to the next row that fits, or in a shuffled log to the only one that does."""
    count, before, after = len(ended), _digests(obs), _digests(next_obs)
    leads_on = ~ended[:-1] & (after[:-1] == before[1:])
    is_ordered = bool(leads_on.sum() >= _ORDERED_SHARE * (~ended[:-1]).sum())
    if is_ordered:
        rows = np.flatnonzero(leads_on)
        followers = rows + 1
    else:
        starts, stops = _lone(before, np.arange(count)), _lone(after, np.flatnonzero(~ended))
        _, left, right = np.intersect1d(after[stops], before[starts], True, True)
        rows, followers = stops[left], starts[right]
    previous = np.arange(count)
    previous[followers] = rows
    first, depth = _chains(previous)
    order, lengths = np.lexsort((depth, first)), np.unique(first, return_counts=True)[1]
    cut = np.count_nonzero(~ended[order[lengths.cumsum() - 1]])
    return Episodes(order, lengths, is_ordered or int(cut) <= max(1, 0.1 * len(lengths)))


def _digests(tree: Tree) -> np.ndarray:
    """64 bits for each row. Two rows that differ share them about once in 2⁶⁴ pairs."""
    rng, leaves = np.random.default_rng(0), [leaf for _, leaf in sorted(flatten(tree).items())]
    total = np.zeros(len(leaves[0]), np.uint64)
    for leaf in leaves:
        salts = rng.integers(0, 2**64, leaf[0].size, np.uint64)
        size = max(_ROWS_AT_ONCE * 16 // len(salts), 1)
        for start in range(0, len(leaf), size):
            x = np.ascontiguousarray(leaf[start : start + size]).reshape(-1, len(salts))
            x = x.view(f"u{x.itemsize}").astype(np.uint64) + salts
            for _ in range(2):  # a product alone would leave the low bits unmixed
                x = (x ^ x >> np.uint64(31)) * (salts | np.uint64(1))
            total[start : start + size] += (x ^ x >> np.uint64(29)).sum(1, np.uint64)
    return total


def _lone(digests: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Those of these rows whose value no other of them has."""
    _, places, counts = np.unique(digests[rows], return_index=True, return_counts=True)
    return rows[places[counts == 1]]


def _chains(previous: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's first one, and its distance from that. Each pass doubles the reach."""
    rows = np.arange(len(previous))
    first, depth = previous, (previous != rows).astype(np.int64)
    for _ in range(len(rows).bit_length()):
        if np.array_equal(further := first[first], first):
            break
        first, depth = further, depth + depth[first]
    is_loop = previous[first] != first  # which has no first row, so each stands alone
    return np.where(is_loop, rows, first), np.where(is_loop, 0, depth)
