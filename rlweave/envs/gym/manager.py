"""The manager of Gymnasium environments: current observations, episode bookkeeping and saving."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np

from rlweave.envs.gym.backend import Backend, View
from rlweave.envs.gym.checks import Checks, Position
from rlweave.envs.manager import USUAL_MASK_KEY, EnvManager, Step
from rlweave.envs.parameters import changed, checked_parameters
from rlweave.envs.values import is_finite, stack_info
from rlweave.framework.errors import (
    ConfigError,
    RlweaveWarning,
    StateError,
)
from rlweave.framework.tree import Tree

_MOST_DROPS_IN_A_ROW = 5
_FLOAT32 = np.dtype(np.float32)


class ArrayManager(EnvManager):
    def __init__(self, backend: Backend, *, seed: int, mask_key: str | None) -> None:
        self.num_envs, self.seed = backend.num_envs, seed
        self.observation_space: Any = backend.observations.space
        self.action_space: Any = backend.actions.space
        self.step_limit = backend.step_limit  # no episode is longer; None if that is not known
        self._backend, self._closed, self.sources = backend, False, backend.sources
        self._observations, self._actions = backend.observations, backend.actions
        self._position = Position(np.zeros(self.num_envs, np.int64))
        self._mask_key, self._checks = mask_key, Checks(backend, mask_key, self._position)
        self._rng = np.random.default_rng([seed, 1])
        self._all_valid = np.ones(self.num_envs, bool)
        self._ones = np.ones(self.num_envs, np.int64)
        self._info_shapes: dict[str, tuple[int, ...]] = {}
        self._view: View | None = None
        self._episodes_begun = 0
        self._is_scoring = False
        self._configured: dict[str, tuple[Any, ...]] = {}
        self._parameters: dict[str, Any] = {}
        self._drops = 0  # calls of `configure` that dropped episodes, since one was finished

    @property
    def steps_taken(self) -> int:
        return self._position.steps_taken

    @property
    def obs(self) -> Tree:
        return self._observations.to_tree((self._view or self._begin()).obs)

    @property
    def action_mask(self) -> np.ndarray | None:
        return (self._view or self._begin()).mask

    @property
    def episode_numbers(self) -> np.ndarray:
        return self._episode_id % 2**40

    def reset(self, *, episode: int = 0) -> None:
        self._require_open()
        self._view, self._position.steps_taken = None, 0
        self._episode_id = self._new_ids(self.num_envs)
        self._position.episode_step = np.zeros(self.num_envs, np.int64)
        self._episode_return = np.zeros(self.num_envs)
        self._earlier_steps = np.zeros(self.num_envs, np.int64)  # of a game, in its earlier lives
        view = self._checks.view(self._backend.reset(self.seed, episode), "obs", None)
        if view.mask is None and self._mask_key not in (None, USUAL_MASK_KEY):
            raise ConfigError(
                f"mask_key is {self._mask_key!r}, but no mask for discrete actions has that key, "
                "in the observation or in the info from reset; check its spelling"
            )
        self._view = view

    def forget(self) -> None:
        self._view, self._position.steps_taken, self._episodes_begun = None, 0, 0

    def _begin(self) -> View:
        self.reset(episode=self._episodes_begun)
        assert self._view is not None
        return self._view

    def call(self, name: str, *arguments: Any) -> list[Any]:
        self._require_open()
        return self._backend.call(name, arguments, False)

    def configure(self, method: str, *arguments: Any) -> None:
        self._require_open()
        if method.startswith("__"):  # a checkpoint names these too, and must reach no internals
            raise ConfigError(f"{method} cannot configure an environment; give it a plain method")
        if self.steps_taken:
            self._drops = (self._drops + 1) * (
                self.steps_taken == self._position.episode_step.sum()
            )
            if self._drops >= _MOST_DROPS_IN_A_ROW:
                raise ConfigError(
                    f"configure has dropped the running episodes {self._drops} times with none "
                    "finished, so there is no return; to change environments while episodes go on, "
                    "use env.set_parameters(name=value) or the curriculum middleware"
                )
        self._view, self._position.steps_taken = None, 0
        self._backend.call(method, arguments, True)
        self._configured.pop(method, None)  # so that they are repeated in this order
        self._configured[method] = deepcopy(arguments)

    def set_parameters(self, /, **values: Any) -> None:
        self._use_parameters(self._parameters | checked_parameters(values))

    def _use_parameters(self, values: dict[str, Any]) -> None:
        if values.keys() != self._parameters.keys() or changed(self._parameters, values):
            self._require_open()
            self._backend.set_parameters(values)
            self._parameters = values

    @contextmanager
    def scoring(self) -> Iterator[None]:
        before, self._is_scoring = self._is_scoring, True
        try:
            yield
        finally:
            self._is_scoring = before

    def random_action(self) -> Tree:
        return self._actions.sample(self._rng, self.num_envs, self.action_mask)

    def step(
        self, action: Tree, *, info_keys: Sequence[str] = (), raw_keys: Sequence[str] = ()
    ) -> Step:
        if self._closed:
            self._require_open()
        before = self._view or self._begin()
        leaves = self._checks.action(action)
        self._view = None  # a failure leaves some stepped and some not, so the next use resets
        keys = tuple(dict.fromkeys((*info_keys, *raw_keys))) if raw_keys else info_keys
        outcome = self._backend.step(leaves, keys)
        score, lost_life = outcome.reward, None
        if outcome.score is not None:
            score = outcome.score
            if self._is_scoring:
                outcome.reward = score
            elif outcome.lost_life is not None and outcome.lost_life.any():
                lost_life = outcome.lost_life
                outcome.terminated = outcome.terminated | lost_life
        valid, reward = outcome.valid, outcome.reward.astype(_FLOAT32)
        count = self.num_envs if valid is None else int(np.count_nonzero(valid))
        if not is_finite(reward):
            raise self._checks.not_finite("reward", reward)
        ended = outcome.ended
        reached = current = self._checks.view(outcome.reached, "next_obs", ended)
        if outcome.current is not outcome.reached:
            current = self._checks.view(outcome.current, "obs", None)
        transition = {
            "action": self._actions.to_tree(leaves),
            "next_obs": self._observations.to_tree(reached.obs),
            "reward": reward,
            "terminated": outcome.terminated,
            "truncated": outcome.truncated,
            "valid": self._all_valid if valid is None else valid,
            "episode_id": self._episode_id,
            "episode_step": self._position.episode_step,
        }
        if before.mask is not None:
            transition["action_mask"], transition["next_action_mask"] = before.mask, reached.mask
        if info_keys:
            shapes = self._info_shapes
            transition["info"] = {k: stack_info(k, outcome.info[k], shapes) for k in info_keys}
        self._view = current
        self._position.steps_taken += count
        self._position.episode_step = self._position.episode_step + (
            self._ones if valid is None else valid
        )
        self._episode_return = self._episode_return + score  # quicker than +=
        if lost_life is not None:
            self._earlier_steps = self._earlier_steps + self._position.episode_step * lost_life
            ended = np.zeros_like(lost_life) if ended is None else ended
            self._begin_episodes(lost_life & ~ended)
            self._position.episode_step[lost_life] = 0
        if ended is None:
            return Step(transition, count, None, None, None, outcome.info)
        # A restarted worker may cut an episode that had no step yet; that one does not count.
        lengths = self._position.episode_step + self._earlier_steps
        played = np.logical_and(ended, lengths).nonzero()[0]
        returns = self._episode_return[played]
        step = Step(transition, count, played, returns, lengths[played], outcome.info)
        self._begin_episodes(ended)
        self._position.episode_step[ended] = self._earlier_steps[ended] = 0
        self._episode_return[ended] = 0
        return step

    def _begin_episodes(self, rows: np.ndarray) -> None:
        self._episode_id = self._episode_id.copy()
        self._episode_id[rows] = self._new_ids(int(np.count_nonzero(rows)))

    def _new_ids(self, count: int) -> np.ndarray:
        # The seed is part of the id, so that two managers can fill one buffer.
        first = (self.seed % 2**23 << 40) + self._episodes_begun
        self._episodes_begun += count
        return np.arange(first, first + count)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"num_envs": self.num_envs, "seed": self.seed, "running": None}
        state |= {"rng": self._rng.bit_generator.state, "episodes_begun": self._episodes_begun}
        if self._configured:
            state["configured"] = dict(self._configured)
        if self._parameters:
            state["parameters"] = self._parameters
        if self._backend.has_statistics and not self._closed:
            state["statistics"] = self._backend.save_statistics()
        if self._view is not None:
            self._require_open()
            state["running"] = {
                "obs": self._view.obs,
                "mask": self._view.mask,
                "episode_id": self._episode_id,
                "episode_step": self._position.episode_step,
                "episode_return": self._episode_return.copy(),
                "earlier_steps": self._earlier_steps.copy(),
                "steps_taken": self._position.steps_taken,
                "info_shapes": dict(self._info_shapes),
                "envs": self._backend.save(),
            }
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["num_envs"] != self.num_envs:
            raise StateError(f"it had {state['num_envs']} environments, not {self.num_envs}")
        self.forget()
        for method, arguments in state.get("configured", {}).items():
            self.configure(method, *arguments)
        self._use_parameters(checked_parameters(state.get("parameters", {})))
        self.seed, self._episodes_begun = state["seed"], state["episodes_begun"]
        self._rng.bit_generator.state = state["rng"]
        if state["running"] is not None:
            self._restore(state["running"])
        if "statistics" in state and not self._closed:  # last, because a replay moves them
            self._backend.load_statistics(state["statistics"])

    def _restore(self, running: dict[str, Any]) -> None:
        self._require_open()
        self._info_shapes = dict(running["info_shapes"])
        if reason := self._backend.restore(running["envs"], running["obs"]):
            warnings.warn(
                f"this resume is not exact, and starts new episodes. In {reason}. Make it depend "
                "only on its seed and actions, or give it state_dict and load_state_dict",
                RlweaveWarning,
                stacklevel=3,
            )
            self.reset(episode=self._episodes_begun)
            return
        if name := _differing_attribute(running["envs"], self._backend.save()):
            warnings.warn(
                f"this resume may not be exact: {name} has not come back as it was, since it "
                "outlasts an episode. If it affects the episodes, give the environment state_dict "
                "and load_state_dict",
                RlweaveWarning,
                stacklevel=3,
            )
        self._view = View([leaf.copy() for leaf in running["obs"]], running["mask"])
        self._episode_id, self._position.episode_step = (
            running["episode_id"],
            running["episode_step"],
        )
        self._episode_return = running["episode_return"].copy()
        self._earlier_steps = np.zeros(self.num_envs, np.int64) + running.get("earlier_steps", 0)
        self._position.steps_taken = running["steps_taken"]

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._backend.close()


def _differing_attribute(saved: list[Any], restored: list[Any]) -> str | None:
    for then, now in zip(saved, restored, strict=True):
        for name, checksum in then.get("attributes", {}).items():
            if now["attributes"].get(name, checksum) != checksum:
                return name
    return None
