"""Gives simulators of different conventions one form of `reset` and `step`."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor

from rlweave.envs.errors import FAILURES, failure
from rlweave.envs.global_random import GlobalRandom
from rlweave.envs.layers import is_from
from rlweave.envs.spaces import Codec
from rlweave.envs.tensor.checks import TensorChecks
from rlweave.envs.tensor.conventions import assigned_groups, meant_flags, seed_keys
from rlweave.envs.tensor.info import ENDED
from rlweave.envs.tensor.spaces import as_space, bounded, space_of, with_groups
from rlweave.framework.devices import torch_state, usable_device, with_torch_state
from rlweave.framework.errors import ConfigError, EnvError, RlweaveError
from rlweave.framework.options import Count, check

_LAST_KEYS = ("final_obs", "final_observation")


class Outcome(NamedTuple):
    """Copies, because simulators write into the tensors that they gave before."""

    obs: list[Tensor]  # where an episode has ended, the first of the next
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    info: Mapping[str, Any]  # not a copy
    last: list[Tensor] | None = None  # it counts only where an episode has ended
    has_last: Tensor | None = None  # if not all of those have one


class Simulator:
    """It runs on random states of its own, so that two cannot disturb each other."""

    def __init__(
        self,
        given: Any,
        name: str,
        action_bound: float | None,
        seed: int,
        default: torch.device | None,
    ) -> None:
        self._default = default or nullcontext()  # torch's default device, if it has set its own
        self.given, self.base = given, getattr(given, "unwrapped", given)
        self.name, self.random_state = name, torch_state(seed)
        self.random = GlobalRandom(1, with_torch=False)
        self._has_four_values = hasattr(given, "num_actions") and hasattr(given, "get_observations")
        self.can_reset, self.has_begun = hasattr(given, "reset"), False
        self.is_saved = hasattr(given, "state_dict") and hasattr(given, "load_state_dict")
        self._require_interface()
        self._resets_by_id = self._settle_resets()
        self.num_envs = check(f"num_envs of {name}", self.attribute("num_envs"), Count)
        declared = self.attribute("device")
        self.device = usable_device(declared or "cpu")
        first = self._begin(seed)[0] if self._has_four_values or declared is None else None
        if declared is None:
            self.device = _device_of(first) or self.device
        observations, actions = self._spaces(first)
        self.observations = Codec(with_groups(observations, assigned_groups(given, self.base)))
        actions = actions if action_bound is None else bounded(actions, action_bound)
        self.actions = Codec(actions, is_action=True)
        self.checks = TensorChecks(name, self.num_envs, self.device)
        limit = self.attribute("max_episode_length")
        self.step_limit = None if limit is None else int(torch.as_tensor(limit).max())

    def attribute(self, name: str) -> Any:
        """Gymnasium's wrappers pass none on."""
        return getattr(self.given, name, getattr(self.base, name, None))

    def _require_interface(self) -> None:
        names = ["num_envs", "step"]
        if not self._has_four_values:
            names += ["reset", "single_observation_space", "single_action_space"]
        if missing := [name for name in names if self.attribute(name) is None]:
            raise ConfigError(
                f"{self.name} is no batched simulator: it has no {', '.join(missing)}. For one "
                "Gymnasium environment, leave out vector='tensor'"
            )

    def _settle_resets(self) -> bool:
        """Whether we reset finished environments, as mjlab has it with `auto_reset=False`."""
        metadata = self.attribute("metadata")
        mode = metadata.get("autoreset_mode") if isinstance(metadata, Mapping) else None
        is_manual = getattr(self.attribute("cfg"), "auto_reset", True) is False
        is_bare = is_from(self.base, "mani_skill")
        if not getattr(self.given, "auto_reset", not is_bare):
            raise ConfigError(
                f"{self.name} does not reset its finished environments; wrap it in "
                "ManiSkillVectorEnv, or turn its auto_reset on"
            )
        if is_manual and self._has_four_values:
            raise ConfigError(f"{self.name} has auto_reset=False; pass it without rsl_rl's wrapper")
        if not is_manual and mode not in (None, AutoresetMode.SAME_STEP, "SameStep"):
            raise ConfigError(
                f"{self.name} has the autoreset mode {mode}, and a tensor simulator must reset in "
                "the same step; for a Gymnasium VectorEnv, leave out vector='tensor'"
            )
        return is_manual

    def _spaces(self, first: Any) -> tuple[spaces.Space, spaces.Space]:
        if self._has_four_values:
            return space_of(first), spaces.Box(-np.inf, np.inf, (self.given.num_actions,))
        declared = (self.attribute(f"single_{kind}_space") for kind in ("observation", "action"))
        return tuple(map(as_space, declared))  # type: ignore[return-value]

    def run(self, function: Callable[..., Any], *inputs: Any, is_seeded: bool = False) -> Any:
        if is_seeded or self.random.is_on:
            return self.random.call(0, self._run, function, *inputs)
        return self._run(function, *inputs)

    def _run(self, function: Callable[..., Any], *inputs: Any) -> Any:
        try:
            with torch.no_grad(), self._default:
                result, self.random_state = with_torch_state(
                    self.random_state, self.device, function, *inputs
                )
        except RlweaveError:
            raise
        except FAILURES as error:
            raise failure(f"{self.name} failed", error) from error
        return result

    def _begin(self, seed: int) -> tuple[Any, Mapping[str, Any]]:
        self.has_begun, self.random_state = True, torch_state(seed)
        self.random.seed(0, seed)
        seed_keys(self.given, seed)
        begin = self.given.reset if self.can_reset else self.given.get_observations
        keywords = {"seed": seed} if self.can_reset and takes(begin, "seed") else {}
        result = self.run(lambda: begin(**keywords), is_seeded=True)
        if type(result) is tuple and len(result) == 2 and isinstance(result[1], Mapping | None):
            return result[0], result[1] or {}
        return result, {}

    def set_ages(self, rng: np.random.Generator | None) -> Tensor | None:
        """Give the episodes random ages, or with `None` the age 0, if it shows them as rsl_rl asks.

        Returns the ages. Environments that all began together would also time out together.
        """
        ages = self.attribute("episode_length_buf")
        if not isinstance(ages, Tensor) or not self.step_limit:
            return None
        drawn = 0 if rng is None else rng.integers(self.step_limit, size=self.num_envs)
        return ages.copy_(torch.as_tensor(drawn, device="cpu")).clone()

    def reset(self, seed: int) -> tuple[list[Tensor], Mapping[str, Any]]:
        obs, info = self._begin(seed)
        return self.checks.leaves("obs", self.observations, obs), info

    def step(self, action: Any) -> Outcome:
        result, checks = self.random.watch(self.run, self.given.step, action), self.checks
        if not isinstance(result, tuple | list) or len(result) not in (4, 5):
            raise EnvError(
                f"step of {self.name} must return obs, reward, terminated, truncated and info, or "
                "rsl_rl's four values"
            )
        obs, reward, *flags, info = result
        if not isinstance(info, Mapping):
            raise checks.wrong("info", f"is a {type(info).__name__}; give a dict")
        if len(flags) == 2:
            terminated, truncated = map(checks.flags, ("terminated", "truncated"), flags)
        else:
            done = checks.flags("done", flags[0])
            truncated = done & checks.flags("time_outs", info.get("time_outs", ~done))
            terminated = done & ~truncated
            info = _with_episode_figures(info)
        terminated, truncated = meant_flags(self.base, terminated, truncated)
        reward = checks.cast("reward", checks.numbers("reward", reward), (), torch.float32)
        obs = checks.leaves("obs", self.observations, obs)
        outcome = Outcome(obs, reward, terminated, truncated, info)
        if self._resets_by_id:
            return self._reset_finished(outcome)
        if (key := next((key for key in _LAST_KEYS if info.get(key) is not None), None)) is None:
            return outcome
        last, given = checks.leaves(key, self.observations, info[key]), info.get(f"_{key}")
        has_last = None if given is None else checks.flags(f"_{key}", given)
        return outcome._replace(last=last, has_last=has_last)

    def _reset_finished(self, outcome: Outcome) -> Outcome:
        """This reads the flags, as such a simulator does in its own step."""
        if not len(ended := (outcome.terminated | outcome.truncated).nonzero()[:, 0]):
            return outcome
        before = {**outcome.info, "log": dict(outcome.info.get("log", {}))}
        obs, info = self.run(lambda: self.given.reset(env_ids=ended))
        info = {**before, "log": {**before["log"], **info.get("log", {})}}
        fresh = self.checks.leaves("obs", self.observations, obs)
        # Only those rows: observing again may draw other noise for the rest.
        obs = [x.index_copy(0, ended, y[ended]) for x, y in zip(outcome.obs, fresh, strict=True)]
        return outcome._replace(obs=obs, info=info, last=outcome.obs)


def _with_episode_figures(extras: Mapping[str, Any]) -> Mapping[str, Any]:
    """Only in rsl_rl's form does "episode" hold figures of the episodes that have just ended."""
    return {**extras, ENDED: extras["episode"]} if "episode" in extras else extras


def takes(function: Any, keyword: str, *, by_name: bool = False) -> bool:
    parameters = inspect.signature(function).parameters
    is_open = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return keyword in parameters or (is_open and not by_name)


def _device_of(obs: Any) -> torch.device | None:
    if isinstance(obs, Tensor):
        return obs.device
    parts = obs.values() if hasattr(obs, "keys") else obs if isinstance(obs, tuple) else ()
    return next(filter(None, map(_device_of, parts)), None)
