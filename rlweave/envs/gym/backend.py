"""What the manager asks of the things that really step environments."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rlweave.envs.spaces import Codec
from rlweave.framework.errors import ConfigError

Leaves = list[np.ndarray]
_MOST_RECENT = 256  # steps


@dataclass(slots=True)
class View:
    """What the agents see: fresh arrays, one row for each environment."""

    obs: Leaves
    mask: np.ndarray | None  # from `info`


@dataclass(slots=True)
class Outcome:
    reached: View  # where the step led, before any reset
    current: View  # where the next step starts; the same object if nothing was reset
    reward: np.ndarray  # float64
    terminated: np.ndarray
    truncated: np.ndarray
    ended: np.ndarray | None  # either of the two; None if no episode ended
    valid: np.ndarray | None  # None if every row is a real transition
    info: dict[str, list[Any]]  # by key, then by environment; None where it is missing
    score: np.ndarray | None = None  # the task's own reward, if wrappers change it
    lost_life: np.ndarray | None = None  # ends the episode for learning, while the game goes on


class Backend(Protocol):
    num_envs: int
    observations: Codec
    actions: Codec
    has_statistics: bool
    step_limit: int | None  # no episode is longer
    sources: list[int]  # the identities of its environments, if they are in this process

    def reset(self, seed: int, episode: int) -> View:
        """Start episode number `episode` in every environment."""

    def step(self, action: Leaves, info_keys: Sequence[str]) -> Outcome: ...

    def call(self, name: str, arguments: Sequence[Any], is_lasting: bool) -> list[Any]:
        """Call a method of each environment. A lasting call is repeated for a replaced one."""

    def set_parameters(self, values: dict[str, Any]) -> None:
        """Set these attributes in mid-episode. Earlier ones that are left out are put back."""

    def save(self) -> list[Any]:
        """What `restore` needs, as plain data."""

    def restore(self, saved: list[Any], obs: Leaves) -> str | None:
        """Go back to a saved moment, at which `obs` was seen. If that fails, say why."""

    def save_statistics(self) -> list[Any]:
        """The wrappers' running statistics, which outlast episodes."""

    def load_statistics(self, saved: list[Any]) -> None: ...

    def close(self) -> None: ...


def episode_seed(seed: int, index: int, episode: int) -> int:
    """Unrelated for neighbouring seeds, environments and episodes."""
    digest = hashlib.blake2b(f"{seed} {index} {episode}".encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1  # some simulators take only a signed 32-bit seed


class ActionLog:
    """The actions since a seeded reset. Replaying them restores even MuJoCo and Box2D.

    Past `limit` actions it forgets them all, so endless episodes do not fill the memory.
    """

    def __init__(self, actions: Codec, limit: int, width: int = 1) -> None:
        self._leaves, self._limit, self._width = actions.leaves, limit, width
        self.clear()

    def clear(self) -> None:
        self._bytes = [bytearray() for _ in self._leaves]
        self.steps = 0

    def add(self, action: Leaves, rows: slice = slice(None), steps: int = 1) -> None:
        self.steps += steps
        if self.steps * self._width > self._limit:
            self._bytes = []
        for k, log in enumerate(self._bytes):
            log += action[k][rows].tobytes()

    def save(self) -> dict[str, Any]:
        actions = [
            np.frombuffer(log, leaf.dtype).reshape(-1, self._width, *leaf.shape).copy()
            for log, leaf in zip(self._bytes, self._leaves, strict=False)
        ]
        return {"steps": self.steps, "actions": actions}

    def load(self, saved: dict[str, Any]) -> None:
        self.steps, self._bytes = saved["steps"], [bytearray(a.tobytes()) for a in saved["actions"]]

    def overflow(self) -> str | None:
        if self._bytes:
            return None
        return f"more than replay_limit={self._limit} actions have passed since a seeded reset"

    def replay(self) -> Iterator[Leaves]:
        actions = self.save()["actions"]
        return ([leaf[step] for leaf in actions] for step in range(self.steps))


class ActionLogs:
    """A log for each environment. Steps are kept whole, and shared out only now and then."""

    def __init__(self, actions: Codec, limit: int, count: int) -> None:
        self._logs = [ActionLog(actions, limit) for _ in range(count)]
        self._recent: list[list[bytes]] = []
        self._begins = [0] * count  # where in `_recent` each one's episode begins

    def add(self, action: Leaves) -> None:
        self._recent.append([*map(np.ndarray.tobytes, action)])
        if len(self._recent) == _MOST_RECENT:
            self._share_out()

    def clear(self, index: int) -> None:
        self._logs[index].clear()
        self._begins[index] = len(self._recent)

    def __getitem__(self, index: int) -> ActionLog:
        self._share_out()
        return self._logs[index]

    def _share_out(self) -> None:
        shape = steps, _, _ = len(self._recent), len(self._logs), -1
        if steps:
            leaves = zip(*self._recent, strict=True)
            tables = [np.frombuffer(b"".join(leaf), np.uint8).reshape(shape) for leaf in leaves]
            for i, begin in enumerate(self._begins):
                self._logs[i].add(
                    [table[:, i] for table in tables], slice(begin, None), steps - begin
                )
            self._recent, self._begins = [], [0] * len(self._logs)


def unsteady_mask(key: str | None) -> ConfigError:
    return ConfigError(
        f"info[{key!r}] is there at some times and missing at others; give it from every reset "
        "and every step but an episode's last, or turn masks off with mask_key=None"
    )


SPACES_DIFFER = "the factory's environments differ in their spaces; they must agree"
DIVERGED = "replaying its actions from the same seed led somewhere else"


def same_leaves(a: Leaves, b: Leaves) -> bool:
    return all(np.array_equal(x, y) for x, y in zip(a, b, strict=True))
