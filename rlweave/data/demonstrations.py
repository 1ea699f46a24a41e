"""Whole episodes with a ranking, in memory."""

import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import numpy as np
from gymnasium import Space

from rlweave.data.fields import typed
from rlweave.envs.fit import require_fitting_spaces
from rlweave.envs.spaces import Codec
from rlweave.framework.batch import as_arrays
from rlweave.framework.errors import ConfigError, RlweaveWarning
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
            *checked_episodes(episodes, observation_space, action_space)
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


def checked_episodes(
    episodes: Iterable[Any],
    observation_space: Space,
    action_space: Space,
    *,
    are_numbered: bool = True,
) -> Iterator[dict[str, Tree]]:
    """Each with its fields typed, and its actions as they ran. An error names its episode."""
    codecs = Codec(observation_space), Codec(action_space, is_action=True)
    clipped = total = 0
    for number, episode in enumerate(episodes):
        with naming(number) if are_numbered else nullcontext():
            kept = _checked(as_arrays(episode), *codecs)
        given, actions = codecs[1].from_tree(kept["action"]), codecs[1]
        ran = [actions.legal(k, x) if actions.leaves[k].is_box else x for k, x in enumerate(given)]
        if changed := sum(
            np.sum(abs(x - y) > 1e-5 * abs(x)) for x, y in zip(ran, given, strict=True)
        ):
            kept["action"] = actions.to_tree(ran)
        clipped, total = clipped + changed, total + sum(x.size for x in ran)
        yield kept
    if clipped:
        message = (
            f"{clipped / total:.1%} of the actions' numbers are outside {action_space}, and are "
            "clipped, as an environment would clip them; if they ran so, state wider bounds"
        )
        warnings.warn(message, RlweaveWarning, stacklevel=2)


@contextmanager
def naming(episode: int) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"episode {episode}: {error}") from None


def _checked(episode: dict[str, Tree], observations: Codec, actions: Codec) -> dict[str, Tree]:
    if missing := [field for field in FIELDS if field not in episode]:
        raise ConfigError(f"it has no {', '.join(missing)}")
    kept = typed({field: episode[field] for field in (*FIELDS, *MASKS) if field in episode})
    steps = len(kept["reward"])
    for path, leaf in flatten(kept).items():
        if not len(leaf) or len(leaf) != steps:
            raise ConfigError(
                f"it has {len(leaf)} of {'.'.join(path)} and {steps} rewards; give one of each for "
                "every step, and at least one step"
            )
        if not np.isfinite(leaf).all():
            raise ConfigError(f"its {'.'.join(path)} is not finite; leave it out")
    for name in ("reward", "terminated", "truncated"):
        if kept[name].size != steps:
            raise ConfigError(f"its {name} is {list(kept[name].shape)}; give one for each step")
        kept[name] = kept[name].reshape(steps)
    for name, codec in (("obs", observations), ("next_obs", observations), ("action", actions)):
        _require_in_space(name, codec, kept[name], steps)
    if "action_mask" in kept:
        _require_legal(actions, kept["action"], kept["action_mask"])
    return kept


def _require_in_space(name: str, codec: Codec, tree: Tree, steps: int) -> None:
    """A Box's bounds are left to the caller."""
    given = flatten(tree)
    for leaf in codec.leaves:
        field, array = ".".join((name, *leaf.path)), given.get(leaf.path)
        if array is None or array.shape != (steps, *leaf.shape):
            shape = "missing" if array is None else list(array.shape)
            raise ConfigError(f"{field} is {shape}, and {leaf.space} needs {[steps, *leaf.shape]}")
        if leaf.is_box and leaf.dtype.kind != "f" and (array != array.astype(leaf.dtype)).any():
            raise ConfigError(f"{field} holds a value that {leaf.space} cannot; declare its dtype")
        if not leaf.is_box:
            (first, sizes), flat = leaf.choices(), array.reshape(steps, -1)
            if len(odd := flat[(flat < first) | (flat >= first + sizes) | (flat % 1 != 0)]):
                raise ConfigError(f"{field} holds {odd[0]}, which is not in {leaf.space}")


def _require_legal(actions: Codec, action: Tree, mask: np.ndarray) -> None:
    pairs = zip(actions.from_tree(action), actions.leaves, strict=True)
    chosen = [x.reshape(len(x), -1) - leaf.choices()[0] for x, leaf in pairs if not leaf.is_box]
    if mask.shape[1:] != (actions.choice_sizes.sum(),):
        raise ConfigError(f"its action_mask needs one flag for each value of {actions.space}")
    places = np.hstack(chosen).astype(int) + actions.choice_sizes.cumsum() - actions.choice_sizes
    if len(odd := np.flatnonzero(~np.take_along_axis(mask, places, 1).all(1))):
        raise ConfigError(f"the action of step {odd[0]} is one that its mask forbids; correct one")


def require_unbroken(episode: dict[str, Tree]) -> None:
    """For a store that keeps each observation once, and would put the next row's in its place."""
    for name in (name for name in ("obs", "action_mask") if f"next_{name}" in episode):
        reached = flatten(episode[f"next_{name}"])
        for path, leaf in flatten(episode[name]).items():
            if len(odd := np.argwhere(leaf[1:] != reached[path][:-1])):
                raise ConfigError(
                    f"the next_{name} of step {odd[0, 0]} is not the {name} of the step after it; "
                    "split the episode there, if need be into episodes of one step"
                )
