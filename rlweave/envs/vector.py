"""Steps a `gymnasium.vector.VectorEnv`, in any of its three autoreset modes."""

import warnings
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorObservationWrapper, VectorWrapper

from rlweave.envs.backend import (
    DIVERGED,
    ActionLog,
    Leaves,
    Outcome,
    View,
    episode_seed,
    same_leaves,
    unsteady_mask,
)
from rlweave.envs.spaces import Codec
from rlweave.framework.errors import ConfigError, EnvError, RlweaveWarning

_SUSPECT_ENDS = 3


class VectorEnvs:
    """Only the first reset of a VectorEnv can be seeded, so its action log runs from there."""

    def __init__(self, env: VectorEnv, *, mask_key: str | None, replay_limit: int) -> None:
        self._env: Any = env
        self.num_envs = env.num_envs
        self.observations = Codec(env.single_observation_space)
        self.actions = Codec(env.single_action_space, is_action=True)
        # The attribute comes first: some Gymnasium versions share one metadata dict between
        # vector environments in different modes.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        if self._mode == AutoresetMode.SAME_STEP:
            _require_transformed_final_obs(env)
        self._overwrites = _OverwriteWatch(self.observations)
        self._mask_key = mask_key if self.actions.choice_sizes.size else None
        self._masked = False
        self._log = ActionLog(self.actions, replay_limit, self.num_envs)
        self._start = (0, 0)
        self._phantom: np.ndarray | None = None  # rows whose next step only resets them

    def reset(self, seed: int, episode: int) -> View:
        self._start, self._phantom = (seed, episode), None
        self._log.clear()
        try:
            # Halved, because a VectorEnv adds each environment's index to it.
            obs, info = self._env.reset(seed=episode_seed(seed, 0, episode) // 2)
            self._masked = self._mask_key in info
            self._current = self._view(obs, info)
            return self._current
        except Exception as error:
            raise _failure(error) from error

    def step(self, action: Leaves, info_keys: Sequence[str]) -> Outcome:
        self._log.add(action, slice(None))
        try:
            return self._step(action, info_keys)
        except Exception as error:
            raise _failure(error) from error

    def _step(self, action: Leaves, info_keys: Sequence[str]) -> Outcome:
        obs, reward, terminated, truncated, info = self._env.step(
            self.actions.to_batched_value(action)
        )
        reward = np.array(reward, np.float64).reshape(self.num_envs)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        valid = None
        if self._phantom is not None:
            reward[self._phantom] = 0.0
            valid, self._phantom = ~self._phantom, None
            terminated, truncated = terminated & valid, truncated & valid
        reached = current = self._view(obs, info)
        infos = {key: _column(info, key, self.num_envs) for key in info_keys}
        ended: Any = terminated | truncated
        if not np.count_nonzero(ended):
            ended = None
        elif self._mode == AutoresetMode.NEXT_STEP:
            self._phantom = ended
        elif self._mode == AutoresetMode.DISABLED:
            current = self._view(*self._env.reset(options={"reset_mask": ended.copy()}))
            _copy_rows(reached, current, ~ended)
        elif "final_obs" not in info:
            raise ConfigError("in same-step mode it must give info['final_obs'] as an episode ends")
        else:
            final = info.get("final_info", {})
            reached = self._view(obs, final)
            _copy_rows(current, reached, ~ended)
            for i in np.flatnonzero(ended).tolist():
                for k, leaf in enumerate(self.observations.read(info["final_obs"][i])):
                    reached.obs[k][i] = leaf
                for key in info_keys:
                    infos[key][i] = _column(final, key, self.num_envs)[i]
                self._overwrites.see(i, self._current.obs, reached.obs, current.obs)
        self._current = current
        return Outcome(reached, current, reward, terminated, truncated, ended, valid, infos)

    def _view(self, obs: Any, info: dict[str, Any]) -> View:
        leaves = self.observations.read(obs, (self.num_envs,))
        if not self._masked or self._mask_key is None:
            if self._mask_key in info:
                raise unsteady_mask(self._mask_key)
            return View(leaves, None)
        mask = np.zeros((self.num_envs, self.actions.choice_sizes.sum()), bool)
        for i, given in enumerate(_column(info, self._mask_key, self.num_envs)):
            if given is not None:
                mask[i] = self.actions.flat_mask(given)
        return View(leaves, mask)

    def call(self, name: str, arguments: Sequence[Any], is_lasting: bool) -> list[Any]:
        raise ConfigError(
            f"{name} cannot be reached in a vector environment, which hides its single ones; "
            "give make_env an id or a factory, with vector='separate'"
        )

    def save(self) -> list[Any]:
        own = deepcopy(self._env.state_dict()) if hasattr(type(self._env), "state_dict") else None
        return [
            {"start": self._start, "log": self._log.save(), "own": own, "phantom": self._phantom}
        ]

    def restore(self, saved: list[Any], obs: Leaves) -> str | None:
        (state,) = saved
        self.reset(*state["start"])
        self._log.load(state["log"])
        if state["own"] is not None:
            self._env.load_state_dict(deepcopy(state["own"]))
            self._phantom, self._current = state["phantom"], View(obs, None)
            return None
        if reason := self._log.overflow():
            return f"the vector environment: {reason}"
        try:
            for action in self._log.replay():
                self._step(action, ())
        except Exception as error:
            raise _failure(error) from error
        return (
            None if same_leaves(self._current.obs, obs) else f"the vector environment: {DIVERGED}"
        )

    def close(self) -> None:
        self._env.close()


class _OverwriteWatch:
    """Warns when last observations always jump to the next episode's first.

    In same-step mode Gymnasium does not copy `final_obs` before it resets. If the environment
    reuses its array the true one is gone, and only this pattern shows it.
    """

    def __init__(self, observations: Codec) -> None:
        self._names = [leaf.name for leaf in observations.leaves]
        self._jumps = dict.fromkeys(range(len(self._names)), 0)  # of the leaves still in doubt

    def see(self, row: int, before: Leaves, last: Leaves, first: Leaves) -> None:
        for k in list(self._jumps):
            if not np.array_equal(last[k][row], first[k][row]):
                del self._jumps[k]
                continue
            self._jumps[k] += not np.array_equal(before[k][row], last[k][row])
            if self._jumps[k] == _SUSPECT_ENDS:
                self._jumps.clear()
                warnings.warn(
                    f"each episode's last {self._names[k]} equals the next one's first. If reset "
                    "overwrites the array that step returned, same-step mode loses the last "
                    "observation; return copies, or use another autoreset mode",
                    RlweaveWarning,
                    stacklevel=2,
                )
                return


def _require_transformed_final_obs(env: VectorEnv) -> None:
    """Gymnasium refuses this too, but only if the metadata names the mode correctly."""
    while isinstance(env, VectorWrapper):
        if type(env).step is VectorObservationWrapper.step:
            raise ConfigError(
                f"{type(env).__name__} would not transform an episode's last observation in "
                "same-step mode; wrap each environment instead, or use another autoreset mode"
            )
        env = env.env


def _column(info: dict[str, Any], key: str, rows: int) -> list[Any]:
    """Each environment's own `info[key]`. Gymnasium marks those that gave one under `_key`."""
    if key not in info:
        return [None] * rows
    given = info.get(f"_{key}", np.ones(rows, bool))
    return [_row(info[key], i) if given[i] else None for i in range(rows)]


def _row(values: Any, i: int) -> Any:
    if isinstance(values, dict):
        return {key: _row(inner, i) for key, inner in values.items()}
    return values[i].copy() if isinstance(values[i], np.ndarray) else values[i]


def _copy_rows(source: View, target: View, rows: np.ndarray) -> None:
    for old, new in zip((*source.obs, source.mask), (*target.obs, target.mask), strict=True):
        if old is not None and new is not None:
            new[rows] = old[rows]


def _failure(error: Exception) -> EnvError:
    return EnvError(f"the vector environment failed: {type(error).__name__}: {error}")
