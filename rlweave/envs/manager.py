"""The environment manager: what the middleware know of a batch of environments."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from rlweave.framework.errors import EnvError
from rlweave.framework.tree import Tree

USUAL_MASK_KEY = "action_mask"


@dataclass(slots=True)
class Step:
    """What `EnvManager.step` gives. Steps share some arrays, so copy one before you edit it."""

    transition: dict[str, Tree]  # arrays with one row for each environment
    count: int  # real transitions among them
    ended: np.ndarray | None = None  # indices of the episodes that ended, if any did
    returns: np.ndarray | None = None  # and their undiscounted returns, in the task's own rewards
    lengths: np.ndarray | None = None
    info: dict[str, list[Any]] | None = None  # by key, then by environment; None where missing
    # With several agents, each is a row, while `count` and the episodes are of worlds.
    group_returns: dict[str, np.ndarray] | None = None  # by group, of the episodes that it played
    worlds: dict[str, Tree] | None = None  # inside `scoring`: the step, with a row for each world
    idle: np.ndarray | None = None  # in a turn-based game, flags for the rows that did not move


class EnvManager(ABC):
    """A batch of environments that reset themselves. Build one with `make_env`.

    The spaces are those of one environment. The first episodes start on first use.
    """

    num_envs: int
    seed: int
    observation_space: Any
    action_space: Any
    step_limit: int | None  # no episode is longer; None if that is not known
    device: Any = None  # where a simulator's tensors are; None for NumPy arrays
    groups: Mapping[str, Any] = MappingProxyType({})  # with several agents, each `Group` by name
    sources: Sequence[int] = ()  # the ids of the objects that it steps, which it cannot share
    is_pure = False  # whether it offers `pure_step`, so that several steps can be one graph
    last_step: Step | None = None  # that `rolloutor` took, for the middleware around it
    _closed = False

    @property
    def num_worlds(self) -> int:
        """Episodes that run at once. With several agents, `num_envs` has a row for each agent."""
        return self.num_envs

    @property
    @abstractmethod
    def steps_taken(self) -> int:
        """Real transitions since `reset`."""

    @property
    @abstractmethod
    def obs(self) -> Tree:
        """The current observations."""

    @property
    @abstractmethod
    def action_mask(self) -> Any:
        """Which discrete values are legal now, or `None` if the environment gives no mask."""

    @abstractmethod
    def reset(self, *, episode: int = 0) -> None:
        """Start episode number `episode` everywhere. Its seeds depend only on that and `seed`."""

    @abstractmethod
    def forget(self) -> None:
        """Drop the running episodes, so that there is nothing to save until the next use."""

    @abstractmethod
    def call(self, name: str, *arguments: Any) -> list[Any]:
        """Each environment's attribute, or its method's result. `configure` changes them."""

    @abstractmethod
    def configure(self, method: str, *arguments: Any) -> None:
        """Drop the running episodes, and call a method that changes each environment.

        Each method's last arguments, which must be plain data, are saved with the run. They are
        given again before a resume replays its actions, and to a worker that is replaced.
        """

    @abstractmethod
    def set_parameters(self, /, **values: Any) -> None:
        """Set attributes that each environment, or a wrapper of it, has. The episodes go on.

        The values must be plain data. A resume repeats each change at the step at which it came.
        """

    @abstractmethod
    def scoring(self) -> AbstractContextManager[None]:
        """Inside this block, transitions hold the task's own rewards, and lost lives end none."""

    @abstractmethod
    def random_action(self) -> Tree:
        """A legal, uniformly random action for each environment."""

    @abstractmethod
    def step(
        self, action: Tree, *, info_keys: Sequence[str] = (), raw_keys: Sequence[str] = ()
    ) -> Step:
        """Act everywhere. The transition holds the action as it ran: Boxes are clipped.

        Args:
            info_keys: Entries of `info` for the transition, as float32. "a.b" is a nested one.
            raw_keys: Entries for the step's own `info`, as the environments gave them.
        """

    def place(self, user: Any) -> None:
        """Tell a policy or a storage where the data will be, if they are no arrays."""
        if self.device is not None and hasattr(user, "keep_on"):
            user.keep_on(self.device)

    def filled(self, value: int) -> Any:
        """A column of a transition, with this value in every row."""
        return np.array([value]).repeat(self.num_envs)

    def restarted(self, step: Step) -> Any:
        """Flags for the rows that must keep no memory of this step, or `None` if none is so."""
        if step.ended is None and step.count == self.num_envs:
            return None
        fields = step.transition  # an autoreset step belongs to no episode
        return fields["terminated"] | fields["truncated"] | ~fields["valid"]

    def completed(
        self, transition: dict[str, Tree], gammas: Mapping[str, float]
    ) -> dict[str, Tree]:
        """What to store, given the last step's transition with its `obs` and the policy's output.

        With several agents, a row may wait for rewards that come after it. `gammas` are by group.
        """
        return transition

    def packed(self, steps: dict[str, Tree]) -> dict[str, Tree]:
        """Stored steps [time, row], with no gap between two steps of one episode."""
        return steps

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the environments, or warn once and start new episodes."""

    @abstractmethod
    def close(self) -> None:
        """Close the environments and end any workers. A second call does nothing."""

    def _require_open(self) -> None:
        if self._closed:
            raise EnvError(
                "the environments are closed, as they are after a task's `with` block; use them "
                "inside the block, or build new ones"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
