"""Whole episodes with a ranking, in memory."""

import zlib
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from gymnasium import Space

from rlweave.data.fields import typed
from rlweave.envs.fit import require_fitting_spaces
from rlweave.framework.batch import as_arrays
from rlweave.framework.errors import ConfigError
from rlweave.framework.options import Fraction, check
from rlweave.framework.tree import Tree, flatten

FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
MASKS = ("action_mask", "next_action_mask")  # kept where there are any
AS_RECORDED = "use the environment, keywords and wrappers that it was recorded with"


def ranks_of(scores: Any) -> np.ndarray:
    """0 for the lowest score, 1 for the next, and so on. Equal scores share a rank."""
    return np.unique(scores, return_inverse=True)[1]


def ranking(returns: np.ndarray, ranks: Any) -> np.ndarray:
    """Each episode's rank, by the given numbers or else by its return."""
    scores = returns if ranks is None else np.asarray(ranks, float)
    if scores.shape != returns.shape or not np.isfinite(scores).all():
        raise ConfigError(f"ranks must be {len(returns)} finite numbers, one for each episode")
    return ranks_of(scores)


def highest(ranks: np.ndarray, share: float) -> np.ndarray:
    """The numbers of this share from the top, and of all that rank with the last of them."""
    count = max(1, round(check("share", share, Fraction) * len(ranks)))
    return np.flatnonzero(ranks >= np.sort(ranks)[-count])


def spread(ranks: np.ndarray, count: int) -> np.ndarray:
    """Flags `count` episodes, spread evenly over the ranks."""
    order, is_chosen = ranks.argsort(kind="stable"), np.zeros(len(ranks), bool)
    is_chosen[order[(np.arange(1, 2 * count, 2) * len(ranks)) // (2 * count)]] = True
    return is_chosen


class Demonstrations:
    """Episodes, as `collector(episodes=…)` gives them, each with a rank. Higher is better.

    Args:
        ranks: One number for each episode; only their order counts. By default, the returns.

    Attributes:
        episodes: For each, a dict of arrays [time], which a replay buffer accepts.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        episodes: Sequence[Any],
        *,
        ranks: Any = None,
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.episodes: list[dict[str, Tree]] = [
            checked_episode(number, as_arrays(episode)) for number, episode in enumerate(episodes)
        ]
        if not self.episodes:
            raise ConfigError("there are no episodes; record some first")
        self.lengths = np.array([len(episode["reward"]) for episode in self.episodes])
        self.returns = np.array([episode["reward"].sum(dtype=float) for episode in self.episodes])
        self.ranks = ranking(self.returns, ranks)

    def __len__(self) -> int:
        return len(self.episodes)

    def select(self, numbers: Any) -> Self:
        """The episodes with these numbers."""
        episodes = [self.episodes[number] for number in numbers]
        return type(self)(
            self.observation_space, self.action_space, episodes, ranks=self.ranks[numbers]
        )

    def best(self, share: float) -> Self:
        """This share of the episodes from the top, and all that rank with the last of them."""
        return self.select(highest(self.ranks, share))

    def split(self, share: float) -> tuple[Self, Self]:
        """The rest, and this share of the episodes (two or more), spread evenly over the ranks."""
        count = max(2, round(check("share", share, Fraction) * len(self)))
        is_held = spread(self.ranks, count)
        if min(len(set(self.ranks[side])) for side in (is_held, ~is_held)) < 2:
            raise ConfigError(
                f"with {count} of {len(self)} episodes held out, one side has no two of different "
                "rank; record more episodes, or hold none out"
            )
        return self.select(np.flatnonzero(~is_held)), self.select(np.flatnonzero(is_held))

    def require_fit(self, env: Any) -> None:
        """Refuse an environment, or anything with its spaces, that these cannot be from."""
        require_fitting_spaces("the dataset", self, env, AS_RECORDED)

    def checksum(self) -> int:
        """Of the ranks and the observations reached: all that a reward is learned from."""
        total = zlib.crc32(self.ranks.astype("<i8").tobytes())
        for episode in self.episodes:
            for _, leaf in sorted(flatten(episode["next_obs"]).items()):
                total = zlib.crc32(leaf.tobytes(), total)
        return total


def checked_episode(number: int, episode: dict[str, Tree]) -> dict[str, Tree]:
    if missing := [field for field in FIELDS if field not in episode]:
        raise ConfigError(f"episode {number} has no {', '.join(missing)}")
    kept = typed({field: episode[field] for field in (*FIELDS, *MASKS) if field in episode})
    for path, leaf in flatten(kept).items():
        if not len(leaf) or len(leaf) != len(kept["reward"]):
            raise ConfigError(
                f"episode {number} has {len(leaf)} of {'.'.join(path)} and {len(kept['reward'])} "
                "rewards; give one of each for every step, and at least one step"
            )
        if not np.isfinite(leaf).all():
            raise ConfigError(f"{'.'.join(path)} of episode {number} is not finite; leave it out")
    return kept
