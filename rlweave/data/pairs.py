"""Pairs of snippets from episodes of different rank (Brown et al., ICML 2019)."""

from typing import Any

import numpy as np

from rlweave.data.demonstrations import Demonstrations
from rlweave.data.rows import joined, row_bytes
from rlweave.framework.batch import Batch, as_batch
from rlweave.framework.errors import ConfigError, StateError
from rlweave.framework.limits import require_room
from rlweave.framework.options import Count, Natural, check, check_flag
from rlweave.framework.tree import flatten, map_leaves

_MOST_PAIRS = 10_000_000
_LONGEST = 2**62  # NumPy can draw up to this, and snippets are cut to their episodes anyway


class SnippetPairs:
    """A fixed set of pairs for each member of an ensemble. `data_fetcher` samples it.

    Both snippets of a pair have one length, which is cut to the shorter episode's if need be.

    Args:
        pairs: How many each member has.
        lengths: The fewest and the most steps in a snippet; `None` pairs whole episodes.
        ordered: The better snippet starts no earlier in its episode than the worse one.
        past_ends: An episode that terminated goes on with no reward for as long as the other of
            its pair. So the ranking decides whether a step is worth more than having ended.

    Attributes:
        obs: The observation that each step reached, with the episodes one after the other.
    """

    def __init__(
        self,
        demonstrations: Demonstrations,
        pairs: int,
        *,
        members: int = 1,
        lengths: tuple[int, int] | None = (40, 50),
        ordered: bool = False,
        past_ends: bool = True,
        seed: int = 0,
    ) -> None:
        shape = check("members", members, Count), check("pairs", pairs, Count)
        if shape[0] * shape[1] > _MOST_PAIRS:
            raise ConfigError(f"at most {_MOST_PAIRS:,} pairs can be drawn; lower pairs or members")
        settings = {"pairs": pairs, "members": members}
        require_room(128 * shape[0] * shape[1], "drawing the pairs", settings)
        ordered = check_flag("ordered", ordered)
        self._rng = np.random.default_rng([check("seed", seed, Natural), 11])
        self._checksum = demonstrations.checksum()
        self.obs = joined([episode["next_obs"] for episode in demonstrations.episodes])
        episodes = _episode_pairs(self._rng, demonstrations.ranks, shape)
        # Where each snippet is in `obs`: [member, pair, 2], the worse one first.
        self._lengths = demonstrations.lengths[episodes]
        self._starts = demonstrations.lengths.cumsum()[episodes] - self._lengths
        if lengths is not None:
            real = self._lengths
            has_ended = np.array([bool(each["terminated"][-1]) for each in demonstrations.episodes])
            goes_on = has_ended[episodes] & check_flag("past_ends", past_ends)
            whole = np.where(goes_on, real.max(-1, keepdims=True), real)
            offsets, spans = _snippets(self._rng, whole, lengths, ordered)
            self._lengths = np.clip(real - offsets, 0, spans)
            self._starts += np.minimum(offsets, real - 1)
        self._times = np.arange(self._lengths.max())

    def __len__(self) -> int:
        return self._starts.shape[1]

    def sample(self, batch_size: int) -> Batch:
        """`obs` [member, batch, 2, time, …], and `valid`, which is false after a snippet's end."""
        steps = len(self._starts) * int(batch_size) * 2 * len(self._times)
        nbytes = steps * (row_bytes(flatten(self.obs)) + 16)  # with each step's row number
        require_room(nbytes, "a batch of pairs", "batch_size, members or the snippets' length")
        members = np.arange(len(self._starts))[:, None]
        chosen = members, self._rng.integers(len(self), size=(len(members), batch_size))
        valid = self._times < self._lengths[chosen][..., None]
        rows = self._starts[chosen][..., None] + self._times * valid
        return as_batch({"obs": map_leaves(lambda x: x.take(rows, 0), self.obs), "valid": valid})

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Each snippet's sum of one value a row of `obs`: [member, pair, 2], the worse first."""
        totals = np.concatenate([[0.0], values.cumsum(dtype=float)])
        return totals[self._starts + self._lengths] - totals[self._starts]

    def state_dict(self) -> dict[str, Any]:
        return {"checksum": self._checksum, "rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["checksum"] != self._checksum:
            raise StateError("the demonstrations have changed; put the run's own dataset back")
        self._rng.bit_generator.state = state["rng"]


def _episode_pairs(rng: np.random.Generator, ranks: np.ndarray, shape: Any) -> np.ndarray:
    """[*shape, 2], uniform over all pairs of a worse and a better episode."""
    order = ranks.argsort(kind="stable")
    below = np.searchsorted(ranks[order], ranks)  # how many episodes each one beats
    if not below.any():
        raise ConfigError(
            f"all {len(ranks)} episodes have the same rank, so none can be preferred; record "
            "episodes of differing skill"
        )
    better = rng.choice(len(ranks), shape, p=below / below.sum())
    return np.stack([order[rng.integers(below[better])], better], -1)


def _snippets(
    rng: np.random.Generator, whole: np.ndarray, limits: tuple[int, int], ordered: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The first step and the length of a snippet from episodes of `whole` [..., 2] steps."""
    fewest, most = (check("a snippet's length", limit, Count) for limit in limits)
    if fewest > most:
        raise ConfigError(f"the shortest snippet ({fewest}) is longer than the longest ({most})")
    fewest, most = min(fewest, _LONGEST), min(most, _LONGEST)
    length = np.minimum(rng.integers(fewest, most + 1, whole.shape[:-1]), whole.min(-1))
    spare = whole - length[..., None]
    worse = rng.integers((spare.min(-1) if ordered else spare[..., 0]) + 1)
    better = rng.integers(worse * ordered, spare[..., 1] + 1)
    return np.stack([worse, better], -1), np.stack([length, length], -1)
