"""Steps separate Gymnasium environments in this process.

Gymnasium's SyncVectorEnv seeds only the first episode. Here each episode has a seed of its own,
which is what lets a checkpoint restore it.
"""

from collections.abc import Callable, MutableSequence, Sequence
from contextlib import ExitStack
from copy import deepcopy
from itertools import starmap
from typing import Any

import gymnasium as gym
import numpy as np

from rlweave.envs.errors import FAILURES, close_env, failure
from rlweave.envs.global_random import GlobalRandom
from rlweave.envs.gym.backend import (
    DIVERGED,
    SPACES_DIFFER,
    ActionLogs,
    Leaves,
    Outcome,
    View,
    episode_seed,
    same_leaves,
    unsteady_mask,
)
from rlweave.envs.gym.normalizing import Statistics, without_observation_statistics
from rlweave.envs.gym.own_state import fingerprints, saves_all
from rlweave.envs.gym.parameter_log import ParameterLog
from rlweave.envs.gym.scores import Tally, tallied
from rlweave.envs.gym.seeding import Seeding
from rlweave.envs.gym.sizes import Growth
from rlweave.envs.info import info_value
from rlweave.envs.layers import layers, saves_itself, source_of, step_limit
from rlweave.envs.spaces import Codec
from rlweave.envs.values import as_flag, as_number
from rlweave.framework.errors import ConfigError, RlweaveError


class LocalEnvs:
    """The environments numbered `indices`, of `total`. `busy[0]` is the one last called."""

    def __init__(
        self,
        factory: Callable[[], gym.Env],
        indices: range,
        *,
        mask_key: str | None,
        replay_limit: int,
        as_is: bool,
        total: int,
        seed: int,
        busy: MutableSequence[int] | None = None,
    ) -> None:
        self.num_envs, self._indices = len(indices), indices
        self._busy = [0] if busy is None else busy
        self._envs: list[gym.Env] = []
        self._tallies: dict[int, Tally] = {}  # of those whose rewards are not their scores
        self._seedings: list[Seeding] = []
        try:
            self._build(factory, as_is, Growth(total), seed)
        except FAILURES as error:
            self.close()
            if isinstance(error, RlweaveError):
                raise
            raise self._failure("could not be built", error) from error
        statistics = Statistics(self._envs)
        self.save_statistics, self.load_statistics = statistics.save, statistics.load
        self.has_statistics, self.step_limit = statistics.exist, step_limit(self._envs[0])
        self._mask_key = mask_key if self.actions.choice_sizes.size else None
        self._shapes = [leaf.shape for leaf in self.observations.leaves]
        self._is_integer = [x.dtype.kind != "f" for x in self.observations.leaves]
        self._logs = ActionLogs(self.actions, replay_limit, len(indices))
        self._parameters = [ParameterLog(env) for env in self._envs]
        self._layout = [((len(indices), *x.shape), x.dtype) for x in self.observations.leaves]
        self._no = np.zeros(len(indices), bool)  # shared by every step that ends nothing
        self._seed, self._episodes, self._masked = 0, [0] * len(indices), False
        self._returns, self._random = [0.0] * len(indices), GlobalRandom(len(indices))
        self.sources = [source_of(env) for env in self._envs]

    def _build(
        self, factory: Callable[[], gym.Env], as_is: bool, growth: Growth, seed: int
    ) -> None:
        seen, random = set[int](), GlobalRandom(self.num_envs)  # a constructor may draw too
        for i, index in enumerate(self._indices):
            self._busy[0] = index
            random.seed(i, episode_seed(seed, index, -1))
            if not isinstance(env := random.call(i, factory), gym.Env):
                raise ConfigError(
                    f"the factory returned a {type(env).__name__}, not a gymnasium.Env"
                )
            if id(env.unwrapped) in seen:
                raise ConfigError(
                    "the factory returned one environment twice; build a new one a call"
                )
            seen.add(id(env.unwrapped))
            self._envs.append(env)  # so that it is closed if it is refused
            space = env.observation_space
            if not as_is:
                env, space = without_observation_statistics(env)
            if not i:  # copies, so that a user who samples from them leaves the environment alone
                self.observations = Codec(deepcopy(space))
                self.actions = Codec(deepcopy(env.action_space), is_action=True)
            elif (space, env.action_space) != (self.observations.space, self.actions.space):
                raise ConfigError(SPACES_DIFFER)
            self._envs[i], tally = tallied(env, as_is=as_is)
            if tally:
                self._tallies[i] = tally
            self._seedings.append(Seeding(env))
            growth.see(i + 1)

    def reset(self, seed: int, episode: int) -> View:
        self._seed, self._episodes = seed, [episode] * self.num_envs
        try:
            starts = [self._start(i, is_watched=False) for i in range(self.num_envs)]
            self._masked = self._mask_key in starts[0][1]
            view = self._empty_view()
            for i, (obs, info) in enumerate(starts):
                self._busy[0] = self._indices[i]
                self._write(view, i, obs, info)
        except FAILURES as error:
            raise self._failure("failed in reset", error) from error
        return view

    def step(self, action: Leaves, info_keys: Sequence[str]) -> Outcome:
        return self._random.watch(self._step, action, info_keys)

    def _step(self, action: Leaves, info_keys: Sequence[str]) -> Outcome:
        reached, rewards, endings = self._empty_view(), [], []
        infos: dict[str, list[Any]] = {key: [] for key in info_keys} if info_keys else {}
        busy, first, returns, mask_key = self._busy, self._indices[0], self._returns, self._mask_key
        # The usual observation, one array of floats and no mask, is spared a call.
        is_usual = self.observations.is_plain and not self._masked and not self._is_integer[0]
        usual_shape, rows = self._shapes[0] if is_usual else None, reached.obs[0]
        tallies, random = self._tallies, self._random
        self._logs.add(action)
        try:
            for i, value in enumerate(self.actions.to_values(action, are_legal=True)):
                busy[0] = first + i
                step = self._envs[i].step
                result = random.call(i, step, value) if random.is_on else step(value)
                obs, reward, terminated, truncated, info = result
                if terminated is not False or truncated is not False:
                    terminated = as_flag("terminated", terminated)
                    truncated = as_flag("truncated", truncated)
                # Copied at once: the environment may overwrite its arrays in reset.
                if type(obs) is np.ndarray and obs.shape == usual_shape and mask_key not in info:
                    rows[i] = obs
                else:
                    self._write(reached, i, obs, info, terminated or truncated)
                if type(reward) is not float:
                    reward = as_number("reward", reward)
                rewards.append(reward)
                returns[i] += tallies[i].score if i in tallies else reward
                for key in info_keys:
                    infos[key].append(info_value(info, key))
                if terminated or truncated:
                    self._episodes[i] += 1
                    endings.append((i, terminated, truncated, self._start(i)))
            no = self._no
            outcome = Outcome(reached, reached, np.array(rewards), no, no, None, None, infos)
            if endings:
                self._add_endings(outcome, endings)
            if tallies:
                outcome.score, outcome.lost_life = outcome.reward.copy(), no.copy()
                for i, tally in tallies.items():
                    outcome.score[i], outcome.lost_life[i] = tally.score, tally.lost_life
        except FAILURES as error:
            raise self._failure("failed", error) from error
        return outcome

    def _add_endings(self, outcome: Outcome, endings: list[Any]) -> None:
        mask = None if outcome.reached.mask is None else outcome.reached.mask.copy()
        outcome.current = View([leaf.copy() for leaf in outcome.reached.obs], mask)
        outcome.terminated, outcome.truncated = self._no.copy(), self._no.copy()
        for i, terminated, truncated, start in endings:
            outcome.terminated[i], outcome.truncated[i] = terminated, truncated
            self._busy[0] = self._indices[i]
            self._write(outcome.current, i, *start)
        outcome.ended = outcome.terminated | outcome.truncated

    def _start(self, i: int, is_watched: bool = True) -> tuple[Any, dict[str, Any]]:
        self._busy[0] = self._indices[i]
        self._logs.clear(i)
        self._parameters[i].clear()
        self._returns[i] = 0.0
        seed = episode_seed(self._seed, self._indices[i], self._episodes[i])
        self._seedings[i].begin(seed)
        self._random.seed(i, seed)
        reset, is_bare = self._envs[i].reset, is_watched and not self._random.is_on
        obs, info = reset(seed=seed) if is_bare else self._random.call(i, reset, seed=seed)
        return self.observations.nest(self.observations.read(obs)), info

    def _empty_view(self) -> View:
        obs = [*starmap(np.empty, self._layout)]
        if not self._masked:
            return View(obs, None)
        return View(obs, np.ones((self.num_envs, self.actions.choice_sizes.sum()), bool))

    def _write(self, view: View, i: int, obs: Any, info: Any, ended: bool = False) -> None:
        for k, part in enumerate(self.observations.pick(obs)):
            # NumPy might broadcast it, or drop its fraction.
            may_round = (
                type(part) is not int
                and self._is_integer[k]
                and (getattr(part, "dtype", None) != view.obs[k].dtype)
            )
            if may_round or getattr(part, "shape", ()) != self._shapes[k]:
                part = self.observations.read(obs)[k]
            view.obs[k][i] = part
        if view.mask is not None and self._mask_key in info:
            view.mask[i] = self.actions.flat_mask(info[self._mask_key])
        elif (view.mask is not None and not ended) or self._mask_key in info:
            raise unsteady_mask(self._mask_key)

    def call(self, name: str, arguments: Sequence[Any], is_lasting: bool) -> list[Any]:
        results = []
        try:
            for index, env in zip(self._indices, self._envs, strict=True):
                self._busy[0] = index
                if not env.has_wrapper_attr(name):
                    raise ConfigError("neither it nor its wrappers have that name")
                found = env.get_wrapper_attr(name)
                if callable(found):
                    found = found(*deepcopy(arguments))
                elif arguments or is_lasting:
                    raise ConfigError("that is no method; give the environment one that sets it")
                results.append(deepcopy(found))  # a copy, as a worker would give
        except FAILURES as error:
            raise self._failure(f"failed in {name}", error) from error
        return results

    def set_parameters(self, values: dict[str, Any]) -> None:
        try:
            for i, parameters in enumerate(self._parameters):
                self._busy[0] = self._indices[i]
                parameters.set(values, self._logs[i])
        except FAILURES as error:
            raise self._failure("refused a parameter", error) from error

    def _failure(self, what: str, error: BaseException) -> BaseException:
        return failure(f"environment {self._busy[0]} {what}", error)

    def save(self) -> list[Any]:
        return [self._save(i, env) for i, env in enumerate(self._envs)]

    def _save(self, i: int, env: gym.Env) -> dict[str, Any]:
        is_whole = saves_all(env)
        return {
            "seed": self._seed,
            "episode": self._episodes[i],
            "return": self._returns[i],
            "masked": self._masked,
            "global_streams": self._random.save(i),
            "attributes": fingerprints(env),
            "log": self._logs[i].save(),
            "layers": [deepcopy(x.state_dict()) for x in layers(env) if saves_itself(x)],
            "np_random": env.np_random.bit_generator.state if is_whole else None,
            "space_random": self._seedings[i].bits.state if is_whole else None,
            **self._parameters[i].save(),
        }

    def restore(self, saved: list[Any], obs: Leaves) -> str | None:
        try:
            reasons = [self._restore(i, saved[i], [x[i] for x in obs]) for i in range(len(saved))]
        except FAILURES as error:
            raise self._failure("failed as it was restored", error) from error
        return next(filter(None, reasons), None)

    def _restore(self, i: int, saved: dict[str, Any], expected: Leaves) -> str | None:
        env, log = self._envs[i], self._logs[i]
        self._random.load(i, saved.get("global_streams"))  # so that the replay has streams too
        self._seed, self._episodes[i], self._masked = (
            saved["seed"],
            saved["episode"],
            saved["masked"],
        )
        self._parameters[i].rewind(saved)
        obs, _ = self._start(i, is_watched=False)
        log.load(saved["log"])
        self._returns[i], reason = saved["return"], None
        if saved["np_random"] is not None:
            env.np_random.bit_generator.state = saved["np_random"]
            bits = self._seedings[i].bits
            bits.state = saved.get("space_random") or bits.state
            for layer in layers(env):
                if isinstance(layer, gym.wrappers.TimeLimit):
                    layer._elapsed_steps = log.steps  # type: ignore[assignment]
        elif not (reason := log.overflow()):
            total, ended = 0.0, False
            for action in self._parameters[i].replay(saved, log):
                value = self.actions.to_values(action)[0]
                obs, reward, terminated, truncated, _ = self._random.call(i, env.step, value)
                total += (
                    self._tallies[i].score if i in self._tallies else as_number("reward", reward)
                )
                if ended := terminated or truncated:
                    break
            same = same_leaves(self.observations.read(obs), expected)
            if ended or total != saved["return"] or not same:
                reason = DIVERGED
        self._parameters[i].catch_up(saved)
        for layer, state in zip(filter(saves_itself, layers(env)), saved["layers"], strict=True):
            layer.load_state_dict(deepcopy(state))
        self._random.load(i, saved.get("global_streams"))
        return reason and f"environment {self._indices[i]}: {reason}"

    def close(self) -> None:
        with ExitStack() as stack:
            while self._envs:
                stack.callback(close_env, self._envs.pop())
