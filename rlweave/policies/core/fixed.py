"""Policies that do not learn: a frozen copy of one that does, and a function."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rlweave.envs.agents.groups import Group
from rlweave.framework.errors import ConfigError
from rlweave.framework.given import own_name
from rlweave.framework.tree import Tree
from rlweave.policies.core.loading import load_into
from rlweave.policies.core.marks import takes_arrays
from rlweave.policies.core.policy import Policy


class Frozen:
    """A copy of `policy` as it is now. Neither its weights nor its normaliser change as it plays.

    It explores as the policy does without a schedule, or with `deterministic` not at all.
    `load_weights` gives it another's `weights()`, and a run saves whichever it has.
    """

    def __init__(self, policy: Policy[Any], *, deterministic: bool = False) -> None:
        if not isinstance(policy, Policy):
            raise ConfigError(f"Frozen takes a subclass of Policy, not {type(policy).__name__}")
        self.policy, self._is_deterministic = copy.deepcopy(policy), deterministic
        self.observation_space, self.action_space = policy.observation_space, policy.action_space
        self.state_size = policy.state_size
        self.reads_last_step = policy.reads_last_step
        for normalizer in self.policy.prepare.all_normalizers():
            normalizer.is_frozen = True

    @takes_arrays
    def collect(self, obs: Any, *, action_mask: Any = None, deterministic: bool = False) -> Any:
        deterministic = deterministic or self._is_deterministic
        return self.policy.collect(obs, action_mask=action_mask, deterministic=deterministic)[0], {}

    def act(
        self, obs: Any, deterministic: bool = True, *, action_mask: Any = None, **last: Any
    ) -> Any:
        deterministic = deterministic or self._is_deterministic
        return self.policy.act(obs, deterministic, action_mask=action_mask, **last)

    def remember(self, action: Tree, reward: Any, valid: Any = None) -> None:
        self.policy.remember(action, reward, valid)

    def hold(self, rows: np.ndarray) -> None:
        self.policy.hold(rows)

    def reset(self, finished: Any = None) -> None:
        self.policy.reset(finished)

    def bind_env(self, env: object, *, is_new: bool) -> None:
        self.policy.bind_env(env, is_new=is_new)

    def evaluating(self, seed: int) -> AbstractContextManager[None]:
        return self.policy.evaluating(seed)

    def load_weights(self, weights: dict[str, Any]) -> None:
        self.policy.load_weights(weights)

    def state_dict(self) -> dict[str, Any]:
        return self.policy.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.policy.load_state_dict(state)

    def snapshot(self) -> dict[str, Any]:
        return self.policy.snapshot()

    def load_snapshot(self, snapshot: dict[str, Any], path: Path) -> None:
        load_into(self.policy, snapshot, path)


class Scripted:
    """A `Team`'s member that calls a function on each agent's own observation."""

    def __init__(self, function: Callable[..., Any], group: Group, *, seed: Any) -> None:
        self._function, self._group = function, group
        self._obs = group.observations
        signature = inspect.signature(function)
        self._wanted = {"agent", "action_mask", "rng"} & {*signature.parameters}
        try:
            signature.bind(None, **dict.fromkeys(self._wanted))
        except TypeError as error:
            raise ConfigError(
                f"{own_name(function)} cannot play ({error}); after the observation, it may take "
                "only agent, action_mask and rng, by those names"
            ) from None
        self._rng = (
            seed if isinstance(seed, np.random.Generator) else np.random.default_rng([seed, 8])
        )

    @takes_arrays
    def collect(self, obs: Tree, *, action_mask: Any = None, deterministic: bool = False) -> Any:
        leaves, actions, chosen = self._obs.from_tree(obs), self._group.actions, []
        for row in range(len(leaves[0])):
            own = self._obs.nest([leaf[row].copy() for leaf in leaves])
            mask = None if action_mask is None else action_mask[row]
            action = self.act(own, action_mask=mask, index=row % len(self._group.agents))
            chosen.append(actions.read(action))
        return actions.to_tree([np.stack(leaf) for leaf in zip(*chosen, strict=True)]), {}

    def act(
        self, obs: Any, deterministic: bool = True, *, action_mask: Any = None, index: int = 0
    ) -> Any:
        offered = {"agent": self._group.agents[index], "action_mask": action_mask, "rng": self._rng}
        keywords = {name: x for name, x in offered.items() if name in self._wanted}
        return self._function(self._group.own(obs), **keywords)

    @contextmanager
    def evaluating(self, seed: int) -> Iterator[None]:
        before, self._rng = self._rng, np.random.default_rng([seed, 9])
        try:
            yield
        finally:
            self._rng = before

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]
