"""A fixed set of episodes to sample from, as from a replay buffer."""

import copy
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
from gymnasium import Space

from rlweave.data.demonstrations import (
    AS_RECORDED,
    highest,
    naming,
    ranking,
    require_unbroken,
    spread,
)
from rlweave.data.replay import NStep
from rlweave.data.rows import require_same_fields, row_bytes
from rlweave.data.sequences import Window, sequences_around
from rlweave.envs.fit import require_fitting_spaces
from rlweave.framework.batch import Batch, as_arrays, as_batch
from rlweave.framework.errors import ConfigError, RlweaveWarning, StateError
from rlweave.framework.limits import require_room
from rlweave.framework.options import Count, Fraction, Natural, check
from rlweave.framework.tree import Path, Tree, flatten, unflatten

_WITH_NEXT = ("obs", "action_mask")  # a step's next one is in the following row
_ENDS = ("terminated", "truncated")


class DatasetBuffer:
    """What `load_dataset` and `dataset_from_arrays` give.

    Its samples have the form of a `ReplayBuffer`'s. It holds each observation once, and
    its `state_dict` has none of the data.

    Args:
        rows: The number of steps plus the number of episodes.
        lengths: If given, `episodes` is one block that holds episodes of these lengths.
        are_whole: False if some are only pieces of episodes.

    Attributes:
        lengths, returns, ranks: For each episode.
        reference_scores: The returns that count as 0 and as 100, or `None`.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        episodes: Iterable[dict[str, Tree]],
        *,
        rows: int,
        lengths: np.ndarray | None = None,
        are_whole: bool = True,
        ranks: Any = None,
        reference_scores: tuple[float, float] | None = None,
        n_step: int = 1,
        seed: int = 0,
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.reference_scores, self.n_step = reference_scores, check("n_step", n_step, NStep)
        self._rng = np.random.default_rng([check("seed", seed, Natural), 2])
        self._columns: dict[Path, np.ndarray] = {}
        self.has_whole_episodes, self.is_stated = are_whole, (True, True)
        free, sizes, returns = 0, [], []
        for number, episode in enumerate(episodes):
            with naming(number):
                if lengths is None:
                    require_unbroken(episode)
            sizes.append(own := np.array([len(episode["reward"])]) if lengths is None else lengths)
            free = self._write(flatten(episode), own, free, rows)
            returns.append(np.add.reduceat(episode["reward"].astype(float), own.cumsum() - own))
        if not returns:
            raise ConfigError("there are no episodes; record some first")
        self.lengths, self.returns = np.concatenate(sizes), np.concatenate(returns)
        self._starts = (self.lengths + 1).cumsum() - self.lengths - 1
        self.ranks = ranking(self.returns, ranks)
        # An episode that ends with neither flag was cut off.
        terminated, truncated = (self._columns[name,] for name in _ENDS)
        last = self._starts + self.lengths - 1
        truncated[last] |= ~terminated[last]
        self._ends = np.flatnonzero(terminated | truncated)
        self._index()

    def _write(self, leaves: dict[Path, np.ndarray], lengths: Any, start: int, rows: int) -> int:
        """Store episodes, each with a row for its last observation. Returns the next free row."""
        own = {path: x for path, x in leaves.items() if not path[0].startswith("next_")}
        if not self._columns:
            require_room(rows * (row_bytes(own) + 8), "it", "the number of its episodes")
            self._columns = {p: np.zeros((rows, *x.shape[1:]), x.dtype) for p, x in own.items()}
        require_same_fields(self._columns, own)
        places = start + np.arange(lengths.sum()) + np.arange(len(lengths)).repeat(lengths)
        last = lengths.cumsum() - 1
        if (stop := places[-1] + 1) >= rows:
            raise ConfigError("it has more steps than its total_steps says; correct that")
        for path, column in self._columns.items():
            column[places] = own[path]
            if path[0] in _WITH_NEXT:
                column[places[last] + 1] = leaves[f"next_{path[0]}", *path[1:]][last]
        return stop + 1

    def _index(self) -> None:
        self._rows = np.repeat(self._starts - (self.lengths.cumsum() - self.lengths), self.lengths)
        self._rows += np.arange(len(self._rows))
        self._is_last = np.isin(self._rows, self._ends, kind="table")
        self._largest_batch = 0

    def __len__(self) -> int:
        return len(self._rows)

    def is_ready(self, size: int) -> bool:
        """Always: it will never hold more, so there is nothing to wait for."""
        return True

    @property
    def has_masks(self) -> bool:
        return ("action_mask",) in self._columns

    def sample(self, batch_size: int, *, window: Window | None = None) -> Batch:
        """A copy of random transitions or, with a `window`, of sequences as in `data_fetcher`."""
        rows = batch_size * (window.span(self.n_step) if window else 1)
        if rows > self._largest_batch or batch_size < 1:
            nbytes = check("batch_size", rows, Count) * 2 * row_bytes(self._columns)
            settings = {"batch_size": batch_size, "n_step": self.n_step}
            require_room(nbytes + 16 * batch_size * self.n_step, "a batch", settings)
            self._largest_batch = rows
        slots = (self._rng.random(batch_size) * len(self)).astype(np.int64)
        return self[slots] if window is None else self.sequences(slots, window, self._rng)

    def keep_sequences(self) -> None:
        """Refuse to give sequences, if it has no whole episodes to take them from."""
        self.require_whole_episodes("a memory")

    def sequences(self, slots: np.ndarray, window: Window, rng: np.random.Generator) -> Batch:
        """Sequences around these transitions, at offsets that `rng` draws."""
        self.keep_sequences()
        is_last, single = self._is_last, self._single()
        links = (lambda k: k - ~is_last[k - 1]), (lambda k: k + ~is_last[k])
        around = slots, links, lambda k: as_arrays(single[k])
        return as_batch(sequences_around(*around, window, self.n_step, rng))

    def _single(self) -> Self:
        """The same data, one step at a time."""
        single = copy.copy(self)
        single.n_step = 1
        return single

    def __getitem__(self, slots: Any) -> Batch:
        """These transitions, as `sample` would give them."""
        first = last = np.atleast_1d(self._rows[slots])
        if self.n_step > 1:
            last = np.minimum(first + (self.n_step - 1), self._ends[self._ends.searchsorted(first)])
        leaves = []
        for (name, *rest), column in self._columns.items():
            leaves.append(((name, *rest), column.take(last if name in _ENDS else first, 0)))
            if name in _WITH_NEXT:
                leaves.append(((f"next_{name}", *rest), column.take(last + 1, 0)))
        batch = unflatten(leaves)
        if self.n_step > 1:
            walk = first[:, None] + np.arange(self.n_step)
            rewards = self._columns["reward",].take(walk, mode="clip")
            batch |= {"reward": rewards * (walk <= last[:, None]), "steps": last - first + 1}
        return as_batch(batch)

    def transitions(self) -> dict[str, Tree]:
        """All of them as arrays, one step at a time, in the order of their episodes."""
        return as_arrays(self._single()[:])

    def require_whole_episodes(self, purpose: str) -> None:
        """Refuse a `purpose` that needs returns, if the rows could not be joined into episodes."""
        if not self.has_whole_episodes:
            raise ConfigError(
                f"{purpose} needs whole episodes, and these rows do not show which one follows "
                "which; sort them by episode and time, and flag where each episode ends"
            )

    def observations(self, size: int = 1024) -> Iterator[Tree]:
        """The `obs` of every transition, as arrays of `size` rows at a time."""
        held = [(path[1:], x) for path, x in self._columns.items() if path[0] == "obs"]
        for start in range(0, len(self), size):
            yield unflatten((p, x.take(self._rows[start : start + size], 0)) for p, x in held)

    def select(self, numbers: Any) -> Self:
        """The episodes with these numbers, over the same memory."""
        part = copy.copy(self)
        part._starts, part.lengths = self._starts[numbers], self.lengths[numbers]
        part.returns, part.ranks = self.returns[numbers], self.ranks[numbers]
        part._rng = copy.deepcopy(self._rng)
        part._index()
        return part

    def best(self, share: float) -> Self:
        """This share of the episodes from the top, and all that rank with the last of them."""
        if share != 1:
            self.require_whole_episodes("best_share")
        return self.select(highest(self.ranks, share))

    def split(self, share: float) -> tuple[Self, Self]:
        """The rest, and this share of the episodes (one or more), spread evenly over the ranks."""
        episodes = len(self.lengths)
        count = max(1, round(check("share", share, Fraction) * episodes))
        if count >= episodes:
            raise ConfigError(
                f"holding out {count} of {episodes} episodes leaves none to learn from; lower "
                "held_out"
            )
        is_held = spread(self.ranks, count)
        return self.select(~is_held), self.select(is_held)

    def require_fit(self, env: Any) -> None:
        """Refuse an environment, or anything with its spaces, that this cannot be from."""
        require_fitting_spaces("the dataset", self, env, AS_RECORDED)
        if self.has_masks and getattr(env, "action_mask", True) is None:
            raise ConfigError(
                "the dataset has action masks, and the environment gives none; set mask_key"
            )
        if (limit := getattr(env, "step_limit", None)) and limit < self.lengths.max():
            message = (
                f"the environment's limit of {limit} steps is below the {self.lengths.max()} of "
                "the dataset's longest episode, so their returns differ; set max_episode_steps"
            )
            warnings.warn(message, RlweaveWarning, stacklevel=2)

    def state_dict(self) -> dict[str, Any]:
        return {"pushed": len(self), "rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["pushed"] != len(self):
            raise StateError(
                f"the run learned from {state['pushed']:,} transitions, and this dataset gives "
                f"{len(self):,}; use the same dataset and the same share of it"
            )
        self._rng.bit_generator.state = state["rng"]
