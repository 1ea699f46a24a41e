"""Steps a `gymnasium.vector.VectorEnv`, in any of its three autoreset modes."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rlweave.envs.atari.make import require_whole_scores
from rlweave.envs.errors import FAILURES, close_env, failure
from rlweave.envs.global_random import GlobalRandom
from rlweave.envs.gym.autoreset import OverwriteWatch, autoreset_mode, keep_final_obs, not_next_step
from rlweave.envs.gym.backend import (
    DIVERGED,
    ActionLog,
    Leaves,
    Outcome,
    View,
    episode_seed,
    same_leaves,
    unsteady_mask,
)
from rlweave.envs.gym.normalizing import Statistics, without_observation_statistics
from rlweave.envs.gym.own_state import fingerprints, own_vector_state
from rlweave.envs.gym.parameter_log import ParameterLog
from rlweave.envs.gym.scores import metered
from rlweave.envs.gym.seeding import Seeding
from rlweave.envs.info import FINAL_OBS_KEYS, info_column
from rlweave.envs.layers import is_from, source_of, step_limit
from rlweave.envs.pool import with_seeded_pool
from rlweave.envs.spaces import Codec
from rlweave.envs.values import as_flags, as_numbers
from rlweave.framework.errors import ConfigError

_FAILED = "the vector environment failed"


class VectorEnvs:
    """Only the first reset of a VectorEnv can be seeded, so its action log runs from there."""

    def __init__(
        self, env: VectorEnv, *, mask_key: str | None, replay_limit: int, as_is: bool
    ) -> None:
        if is_from(env.unwrapped, "mani_skill"):
            raise ConfigError("ManiSkill's vector environment gives tensors; add vector='tensor'")
        self._mode, space = autoreset_mode(env), env.single_observation_space
        if not as_is:
            require_whole_scores(env)
            _require_no_statistics_inside(env.unwrapped)
            env, space = without_observation_statistics(with_seeded_pool(env))
        if self._mode == AutoresetMode.SAME_STEP:
            keep_final_obs(env)
        self._is_bare = env is env.unwrapped
        self._env: Any
        self._env, self._meter = metered(env)
        self.num_envs = env.num_envs
        self.observations = Codec(deepcopy(space))
        self.actions = Codec(deepcopy(env.single_action_space), is_action=True)
        statistics = Statistics([env])
        self.save_statistics, self.load_statistics = statistics.save, statistics.load
        self.has_statistics, self.step_limit = statistics.exist, step_limit(env)
        singles = env.unwrapped.envs if isinstance(env.unwrapped, SyncVectorEnv) else []
        self._seedings = [Seeding(each) for each in (*singles, env)]
        self.sources = [source_of(each) for each in (*singles, env)]
        self._own, self._random = own_vector_state(self._env), GlobalRandom(1)
        self._overwrites = OverwriteWatch(self.observations)
        self._mask_key = mask_key if self.actions.choice_sizes.size else None
        self._masked = False
        self._log = ActionLog(self.actions, replay_limit, self.num_envs)
        self._parameters = ParameterLog(env)
        self._start = (0, 0)
        self._phantom: np.ndarray | None = None  # rows whose next step only resets them

    def reset(self, seed: int, episode: int) -> View:
        self._start, self._phantom = (seed, episode), None
        self._log.clear()
        self._parameters.clear()
        try:
            for k, seeding in enumerate(self._seedings):
                seeding.begin(episode_seed(seed, k, episode))
            # Halved, because a VectorEnv adds each environment's index to it.
            self._random.seed(0, seed := episode_seed(seed, 0, episode) // 2)
            obs, info = self._random.call(0, self._env.reset, seed=seed)
            if not isinstance(info, dict):
                raise ConfigError(
                    f"its info is a {type(info).__name__}, not a dict of arrays; leave out "
                    "DictInfoToList, or give make_env a factory of single environments"
                )
            if self._meter:
                self._meter.take()
            self._masked = self._mask_key in info
            self._current = self._view(obs, info)
            return self._current
        except FAILURES as error:
            raise failure(_FAILED, error) from error

    def step(self, action: Leaves, info_keys: Sequence[str]) -> Outcome:
        self._log.add(action, slice(None))
        try:
            return self._random.watch(self._seeded_step, action, info_keys)
        except FAILURES as error:
            raise failure(_FAILED, error) from error

    def _seeded_step(self, action: Leaves, info_keys: Sequence[str]) -> Outcome:
        if self._random.is_on:
            return self._random.call(0, self._step, action, info_keys)
        return self._step(action, info_keys)

    def _step(self, action: Leaves, info_keys: Sequence[str]) -> Outcome:
        obs, reward, terminated, truncated, info = self._env.step(
            self.actions.to_batched_value(action)
        )
        reward = as_numbers("reward", reward, self.num_envs)
        terminated = as_flags("terminated", terminated, self.num_envs)
        truncated = as_flags("truncated", truncated, self.num_envs)
        valid = score = lost_life = None
        if self._meter:
            tally = self._meter.take()
            score, lost_life = tally.score, tally.lost_life
        if self._phantom is not None:
            if self._is_bare and np.count_nonzero(reward[self._phantom]):
                raise not_next_step("the step after an episode's end gave a reward")
            reward[self._phantom] = 0.0
            if score is not None:
                score[self._phantom] = 0.0
            valid, self._phantom = ~self._phantom, None
            terminated, truncated = terminated & valid, truncated & valid
        reached = current = self._view(obs, info)
        infos = {key: info_column(info, key, self.num_envs) for key in info_keys}
        ended: Any = terminated | truncated
        if not np.count_nonzero(ended):
            ended = None
        elif self._mode == AutoresetMode.NEXT_STEP:
            if not info.keys().isdisjoint(FINAL_OBS_KEYS):
                raise not_next_step("its info holds an episode's last observation")
            self._phantom = ended
        elif self._mode == AutoresetMode.DISABLED:
            current = self._view(*self._env.reset(options={"reset_mask": ended.copy()}))
            _copy_rows(reached, current, ~ended)
        else:
            reached = self._final_view(obs, info, ended, infos)
            _copy_rows(current, reached, ~ended)
            for i in np.flatnonzero(ended).tolist():
                self._overwrites.see(i, self._current.obs, reached.obs, current.obs)
        self._current = current
        return Outcome(
            reached, current, reward, terminated, truncated, ended, valid, infos, score, lost_life
        )

    def _final_view(
        self, obs: Any, info: dict[str, Any], ended: np.ndarray, infos: dict[str, list[Any]]
    ) -> View:
        """Where the ended episodes got to, in same-step mode. Their last info goes in `infos`."""
        if (name := next((key for key in FINAL_OBS_KEYS if key in info), None)) is None:
            raise ConfigError("in same-step mode it must give info['final_obs'] as an episode ends")
        final = info.get("final_info", {})
        if not isinstance(final, dict):  # a dict for each environment, as before Gymnasium 1.0
            each = [row or {} for row in final]
            keys = {key for row in each for key in row}
            final = {key: [row.get(key) for row in each] for key in keys}
        reached, rows = self._view(obs, final), np.flatnonzero(ended).tolist()
        for i in rows:
            for k, leaf in enumerate(self.observations.read(_row(info[name], i))):
                reached.obs[k][i] = leaf
        for key, column in infos.items():
            # Without `final_info`, what the step gave can only be about the episode that ended.
            last = info_column(final, key, self.num_envs) if "final_info" in info else column
            for i in rows:
                column[i] = last[i]
        return reached

    def _view(self, obs: Any, info: dict[str, Any]) -> View:
        leaves = self.observations.read(obs, (self.num_envs,))
        if not self._masked or self._mask_key is None:
            if self._mask_key in info:
                raise unsteady_mask(self._mask_key)
            return View(leaves, None)
        mask = np.zeros((self.num_envs, self.actions.choice_sizes.sum()), bool)
        for i, given in enumerate(info_column(info, self._mask_key, self.num_envs)):
            if given is not None:
                mask[i] = self.actions.flat_mask(given)
        return View(leaves, mask)

    def call(self, name: str, arguments: Sequence[Any], is_lasting: bool) -> list[Any]:
        raise ConfigError(
            f"{name} cannot be reached in a vector environment, which hides its single ones; "
            "give make_env an id or a factory, with vector='separate'"
        )

    def set_parameters(self, values: dict[str, Any]) -> None:
        try:
            self._parameters.set(values, self._log)
        except FAILURES as error:
            raise failure("the vector environment refused a parameter", error) from error

    def save(self) -> list[Any]:
        state = {"start": self._start, "log": self._log.save(), "phantom": self._phantom}
        own = deepcopy(self._own.state_dict()) if self._own else None
        spaces = [seeding.bits.state for seeding in self._seedings] if self._own else []
        state |= {"global_streams": self._random.save(0), "attributes": fingerprints(self._env)}
        return [state | {"own": own, "space_random": spaces} | self._parameters.save()]

    def restore(self, saved: list[Any], obs: Leaves) -> str | None:
        (state,) = saved
        self._parameters.rewind(state)
        self._random.load(0, state.get("global_streams"))  # so that the replay has streams too
        self.reset(*state["start"])
        self._log.load(state["log"])
        reason = None if state["own"] is not None else self._replay(state, obs)
        self._parameters.catch_up(state)
        if state["own"] is not None:
            (self._own or self._env).load_state_dict(deepcopy(state["own"]))
            for seeding, bits in zip(self._seedings, state.get("space_random", ()), strict=False):
                seeding.bits.state = bits
            self._phantom, self._current = state["phantom"], View(obs, None)
        self._random.load(0, state.get("global_streams"))
        return reason and f"the vector environment: {reason}"

    def _replay(self, state: dict[str, Any], obs: Leaves) -> str | None:
        if reason := self._log.overflow():
            return reason
        try:
            for action in self._parameters.replay(state, self._log):
                self._seeded_step(action, ())
        except FAILURES as error:
            raise failure(_FAILED, error) from error
        return None if same_leaves(self._current.obs, obs) else DIVERGED

    def close(self) -> None:
        close_env(self._env)


def _require_no_statistics_inside(base: VectorEnv) -> None:
    if isinstance(base, SyncVectorEnv | AsyncVectorEnv) and any(
        base.call("has_wrapper_attr", "update_running_mean")
    ):
        raise ConfigError(
            f"NormalizeReward or NormalizeObservation inside a {type(base).__name__} cannot be "
            "saved or left out of scores; give make_env the factory itself, with num_envs and "
            "workers, or use gymnasium.wrappers.vector"
        )


def _row(values: Any, i: int) -> Any:
    if isinstance(values, dict):
        return {key: _row(inner, i) for key, inner in values.items()}
    return values[i].copy() if isinstance(values[i], np.ndarray) else values[i]


def _copy_rows(source: View, target: View, rows: np.ndarray) -> None:
    for old, new in zip((*source.obs, source.mask), (*target.obs, target.mask), strict=True):
        if old is not None and new is not None:
            new[rows] = old[rows]
