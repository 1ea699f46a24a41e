"""Steps a `gymnasium.vector.VectorEnv`, in any of its three autoreset modes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from rlweave.envs.backend import (
    DIVERGED,
    ActionLog,
    Leaves,
    Outcome,
    View,
    episode_seed,
    same_leaves,
)
from rlweave.envs.spaces import Codec
from rlweave.framework.errors import EnvError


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
            return self._view(obs, info)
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
            valid, self._phantom = ~self._phantom, None
            reward, terminated, truncated = reward * valid, terminated & valid, truncated & valid
        reached = current = self._view(obs, info)
        infos = {key: _column(info, key, self.num_envs) for key in info_keys}
        ended = terminated | truncated
        if not np.count_nonzero(ended):
            pass
        elif self._mode == AutoresetMode.NEXT_STEP:
            self._phantom = ended
        elif self._mode == AutoresetMode.DISABLED:
            current = self._view(*self._env.reset(options={"reset_mask": ended.copy()}))
            _copy_rows(reached, current, ~ended)
        else:
            final = info.get("final_info", {})
            reached = self._view(obs, final)
            _copy_rows(current, reached, ~ended)
            for i in np.flatnonzero(ended):
                for k, leaf in enumerate(self.observations.read(info["final_obs"][i])):
                    reached.obs[k][i] = leaf
                for key in info_keys:
                    infos[key][i] = _column(final, key, self.num_envs)[i]
        return Outcome(reached, current, reward, terminated, truncated, valid, infos)

    def _view(self, obs: Any, info: dict[str, Any]) -> View:
        leaves = self.observations.read(obs, (self.num_envs,))
        if not self._masked or self._mask_key is None:
            return View(leaves, None)
        mask = np.zeros((self.num_envs, self.actions.choice_sizes.sum()), bool)
        for i, given in enumerate(_column(info, self._mask_key, self.num_envs)):
            if given is not None:
                mask[i] = self.actions.flat_mask(given)
        return View(leaves, mask)

    def save(self) -> list[Any]:
        own = self._env.state_dict() if hasattr(type(self._env), "state_dict") else None
        return [
            {"start": self._start, "log": self._log.save(), "own": own, "phantom": self._phantom}
        ]

    def restore(self, saved: list[Any], obs: Leaves) -> str | None:
        (state,) = saved
        view = self.reset(*state["start"])
        self._log.load(state["log"])
        if state["own"] is not None:
            self._env.load_state_dict(state["own"])
            self._phantom = state["phantom"]
            return None
        if reason := self._log.overflow():
            return f"the vector environment: {reason}"
        for action in self._log.replay():
            view = self._step(action, ()).current
        return None if same_leaves(view.obs, obs) else f"the vector environment: {DIVERGED}"

    def close(self) -> None:
        self._env.close()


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
