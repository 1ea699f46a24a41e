"""A buffer that labels each step by how soon a failure followed it."""

from typing import Annotated, Any

import numpy as np

from rlweave.data.fields import typed
from rlweave.data.mix import WeightedMix
from rlweave.data.replay import ReplayBuffer
from rlweave.data.rows import joined, real_rows
from rlweave.framework.batch import Batch
from rlweave.framework.errors import ConfigError, StateError
from rlweave.framework.options import Count, Natural, Range, Size, check
from rlweave.framework.tree import Tree, map_leaves, unflatten

Label = Annotated[float, Range("above 0 and at most 1", 0, 1, open_low=True)]  # 0 means safe

_FOR_LABELS = ("terminated", "truncated", "episode_id", "episode_step", "failed")


def danger_labels(steps_left: np.ndarray, horizon: int, first_label: float) -> np.ndarray:
    """1 at the failure, falling in a line to `first_label` over `horizon` steps; 0 before them."""
    ramp = 1 - (1 - first_label) * steps_left / max(horizon - 1, 1)
    return np.where(steps_left < horizon, ramp, 0).astype(np.float32)


class DangerBuffer:
    """Keeps `obs`, `action` and the label `danger`, from data that `failure_detector` has marked.

    The last `horizon` steps of a failed episode are dead, and all other steps are safe. A step
    waits until it is known which it is, so none gets both labels. Samples are half of each.

    Args:
        capacity: Steps of each kind.
        first_label: The label of the earliest dead step. Labels rise to 1 at the failure.
        holdout_period: One episode in this many goes to `held_out`, and is never sampled.
        keep_next_obs: Keep `next_obs` too, for a shield with `look_ahead`.

    Attributes:
        training: The replay buffers `safe` and `dead`, by name.
        held_out: The same for the held-out episodes, with the newest `holdout_capacity` of each.
    """

    def __init__(
        self,
        capacity: int,
        *,
        horizon: int = 10,
        first_label: float = 0.7,
        holdout_period: int | None = 5,
        holdout_capacity: int = 10_000,
        keep_next_obs: bool = False,
        seed: int = 0,
    ) -> None:
        self._kept = ["obs", "action"]
        if check("keep_next_obs", keep_next_obs, bool):
            self._kept.append("next_obs")
        self.horizon = check("horizon", horizon, Size)
        self.first_label = check("first_label", first_label, Label)
        self.holdout_period = check("holdout_period", holdout_period, Size | None)
        if self.holdout_period == 1:
            raise ConfigError("a holdout_period of 1 leaves nothing to train on; give 2 or more")
        holdout_capacity = min(check("holdout_capacity", holdout_capacity, Count), capacity)
        # Buffers with one seed would draw the same places.
        seeds = np.random.SeedSequence(check("seed", seed, Natural)).generate_state(2).tolist()
        kinds = dict(zip(("safe", "dead"), seeds, strict=True))
        self.training = {kind: ReplayBuffer(capacity, seed=own) for kind, own in kinds.items()}
        self.held_out = {kind: ReplayBuffer(holdout_capacity) for kind in kinds}
        self._mix = WeightedMix(self.training, dict.fromkeys(kinds, 1))
        self._waiting: list[Tree] = []

    def __len__(self) -> int:
        return sum(map(len, self.training.values()))

    def is_ready(self, size: int) -> bool:
        """Whether it holds `size` steps to train on, with at least one of each kind."""
        return len(self) >= size and all(map(len, self.training.values()))

    def sample(self, batch_size: int) -> Batch:
        return self._mix.sample(batch_size)

    def push(self, data: Any) -> None:
        """Add trajectories [time, env] or a list of episodes, in the order of their collection."""
        if not (columns := real_rows(data)):
            return
        needed = (*self._kept, *_FOR_LABELS)
        new = unflatten((path, column) for path, column in columns.items() if path[0] in needed)
        if missing := [field for field in needed if field not in (new or ())]:
            raise ConfigError(
                f"a DangerBuffer needs {', '.join(missing)} in its data; put failure_detector "
                "between the collector and data_pusher"
            )
        rows = joined([*self._waiting, typed(new)])
        newest = _newest_of_its_episode(rows["episode_id"])
        steps_left = rows["episode_step"][newest] - rows["episode_step"]
        has_ended = (rows["terminated"] | rows["truncated"])[newest]
        is_known = has_ended | (steps_left >= self.horizon - 1)
        is_dead = rows["failed"][newest] & (steps_left < self.horizon)
        danger = danger_labels(steps_left, self.horizon, self.first_label) * is_dead
        labelled = {field: rows[field] for field in self._kept} | {"danger": danger}
        is_held = np.zeros_like(is_known)
        if period := self.holdout_period:
            is_held = rows["episode_id"] % period == period - 1
        for buffers, is_theirs in ((self.training, ~is_held), (self.held_out, is_held)):
            for kind, is_kind in (("safe", ~is_dead), ("dead", is_dead)):
                if (chosen := is_known & is_theirs & is_kind).any():
                    buffers[kind].push(_where(labelled, chosen))
        self._waiting = [] if is_known.all() else [_where(rows, ~is_known)]

    def _settings(self) -> list[Any]:
        return [self.horizon, self.first_label, self.holdout_period]

    def state_dict(self) -> dict[str, Any]:
        return {
            "settings": self._settings(),
            "training": {kind: buffer.state_dict() for kind, buffer in self.training.items()},
            "held_out": {kind: buffer.state_dict() for kind, buffer in self.held_out.items()},
            "waiting": list(self._waiting),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["settings"] != self._settings():
            raise StateError(
                f"horizon, first_label and holdout_period were {state['settings']}, "
                f"not {self._settings()}"
            )
        for kind in self.training:
            self.training[kind].load_state_dict(state["training"][kind])
            self.held_out[kind].load_state_dict(state["held_out"][kind])
        self._waiting = list(state["waiting"])


def _newest_of_its_episode(episode_ids: np.ndarray) -> np.ndarray:
    """For each row, the place of the last row that has its id."""
    _, from_the_end, episode = np.unique(episode_ids[::-1], return_index=True, return_inverse=True)
    return len(episode_ids) - 1 - from_the_end[episode[::-1]]


def _where(rows: Tree, chosen: np.ndarray) -> Tree:
    return map_leaves(lambda column: column[chosen], rows)
