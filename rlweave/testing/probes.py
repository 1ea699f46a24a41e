"""Environments of one or two steps, each of which needs one ability and has a known answer."""

from typing import Any, ClassVar, Literal

import gymnasium as gym
import numpy as np

from rlweave.framework import ConfigError
from rlweave.framework.options import check

ActionKind = Literal["discrete", "box"]


class Probe(gym.Env):
    """Each episode draws one of `cues`, and shows it as [cue, 0] and then as [0, cue].

    Only the last step is rewarded. A probe is about values, and defines `value`, or about
    actions, and defines `best_action`.

    Args:
        actions: "discrete" for `Discrete(3)`, or "box" for one number from -1 to 1.
        sign: -1 mirrors the rewards and the best actions.
    """

    ability: ClassVar[str]  # completes "the policy can …"
    hint: ClassVar[str]  # where to look when it cannot
    cues: ClassVar[tuple[int, ...]] = (1, -1)
    length: ClassVar[int] = 1

    def __init__(self, actions: ActionKind = "discrete", sign: Literal[1, -1] = 1) -> None:
        self.actions = check("actions", actions, ActionKind)
        if sign not in (1, -1):
            raise ConfigError(f"sign must be 1 or -1, not {sign!r}")
        self.sign = sign
        self.observation_space = gym.spaces.Box(-1, 1, (2,))
        is_box = actions == "box"
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if is_box else gym.spaces.Discrete(3)
        self._cue, self._steps = self.cues[0], 0

    def observation(self, cue: int, step: int) -> np.ndarray:
        return np.array([cue * (step == 0), cue * (step == 1)], np.float32)

    def reward(self, cue: int, action: Any) -> float:
        """The last step's reward."""
        raise NotImplementedError

    def value(self, cue: int, gamma: float) -> float | None:
        """The true value of an episode's first observation, whatever the actions."""
        return None

    def best_action(self, cue: int) -> float | None:
        """The best action in an episode's last step."""
        return None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue, self._steps = self.cues[self.np_random.integers(len(self.cues))], 0
        return self.observation(self._cue, 0), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        is_last = self._steps == self.length
        reward = self.reward(self._cue, action) if is_last else 0.0
        return self.observation(self._cue, self._steps), reward, is_last, False, {}


class _ValueProbe(Probe):
    def reward(self, cue: int, action: Any) -> float:
        return float(self.sign * cue)

    def value(self, cue: int, gamma: float) -> float:
        return self.sign * cue * gamma ** (self.length - 1)


class ConstantReward(_ValueProbe):
    """One step with reward 1. The value is 1."""

    ability = "learn a constant value"
    hint = "check the value loss, the optimiser, and that termination stops bootstrapping"
    cues = (1,)

    def observation(self, cue: int, step: int) -> np.ndarray:
        # The last observation is the first again, so bootstrapping from it runs away.
        return super().observation(cue, 0)


class ObservedValue(_ValueProbe):
    """One step, whose reward is the cue. The value is 1 or -1."""

    ability = "learn a value that depends on the observation"
    hint = "check that the critic sees the observation, and that rows and shapes line up"


class Discount(_ValueProbe):
    """Two steps, with rewards 0 and the cue. The first value is γ or -γ."""

    ability = "discount a later reward"
    hint = "check that the target is reward + gamma * the value of next_obs"
    length = 2


class TimeLimit(_ValueProbe):
    """Like `Discount`, but three episodes in four are truncated before their reward.

    The first value is still γ or -γ. Taking truncation for the end gives a quarter of that.
    """

    ability = "bootstrap through a time limit"
    hint = "only `terminated` may drop the value of next_obs; `truncated` must not"
    length = 2

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, _, info = super().step(action)
        return obs, reward, terminated, not terminated and self.np_random.random() < 0.75, info


class _ActionProbe(Probe):
    def reward(self, cue: int, action: Any) -> float:
        miss = abs(np.asarray(action).item() - self.best_action(cue))
        return 1.0 - 2.0 * (miss if self.actions == "box" else miss > 0)

    def best_action(self, cue: int) -> float:
        return 0.5 * self.sign * cue if self.actions == "box" else 1 + self.sign * cue


class BestAction(_ActionProbe):
    """One step. Action 2 earns 1 and the others -1; in a Box the reward peaks at 0.5."""

    ability = "find the best action"
    hint = "check the sign of the actor's loss, and that it learns from the action that it took"
    cues = (1,)


class ObservedAction(_ActionProbe):
    """One step. By the cue, the best action is 2 or 0; in a Box, 0.5 or -0.5."""

    ability = "choose its action by the observation"
    hint = "check that the actor sees the observation, and that rows and shapes line up"


class Memory(_ActionProbe):
    """Like `ObservedAction`, but the action counts one step later, when the cue is gone."""

    ability = "remember an earlier observation"
    hint = "check that the recurrent state is carried between steps, and replayed in updates"
    length = 2

    def observation(self, cue: int, step: int) -> np.ndarray:
        return super().observation(0 if step else cue, step)


PROBES: tuple[type[Probe], ...] = (
    ConstantReward,
    ObservedValue,
    Discount,
    TimeLimit,
    BestAction,
    ObservedAction,
    Memory,
)
