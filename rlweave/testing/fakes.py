"""A policy and an environment whose every number can be worked out by hand."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from rlweave.framework.batch import Batch, as_batch, as_dict
from rlweave.framework.tree import first_leaf, map_leaves


class FakePolicy:
    """Always takes `action`, values every state at `value`, and records how it is called.

    Attributes:
        collect_calls: The keywords of each call to `collect`.
        batches: Each batch that `learn` was given.
        learn_calls: The keywords of each call to `learn`.
        resets: The `finished` flags of each call to `reset`.
    """

    def __init__(self, action: Any = 0, *, value: float = 0.0, gamma: float = 0.99) -> None:
        self.action, self.value, self.gamma = action, value, gamma
        self.updates = 0
        self.collect_calls: list[dict[str, Any]] = []
        self.batches: list[Batch] = []
        self.learn_calls: list[dict[str, Any]] = []
        self.resets: list[list[bool]] = []

    def collect(self, obs: Any, **keywords: Any) -> tuple[Any, Batch]:
        """The action in every row. The output's `call` counts from 0, to show misaligned data."""
        rows, call = len(first_leaf(as_dict(obs))), len(self.collect_calls)
        self.collect_calls.append(keywords)
        action = map_leaves(lambda x: torch.stack([torch.as_tensor(x)] * rows), self.action)
        return as_batch(action), as_batch({"call": torch.full((rows,), call)})

    def act(self, obs: Any, deterministic: bool = True) -> Any:
        return self.action

    def reset(self, finished: Any = None) -> None:
        if finished is not None:
            self.resets.append(np.asarray(finished).tolist())

    def values(self, transitions: Any) -> tuple[Tensor, Tensor]:
        value = torch.full_like(transitions["reward"], self.value)
        return value, value.clone()

    def learn(self, batch: Any, **keywords: Any) -> Batch:
        """The `loss` is the number of this update, and each row's `priority` its reward's size."""
        self.batches.append(batch)
        self.learn_calls.append(keywords)
        self.updates += 1
        output, reward = {"loss": torch.tensor(float(self.updates))}, as_dict(batch).get("reward")
        if reward is not None:
            output["priority"] = reward.reshape(len(reward), -1).sum(1).abs()
        return as_batch(output)

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]


class ScriptedEnv(gym.Env):
    """Plays the same episode again and again. The observation is [steps taken in it].

    Args:
        rewards: The reward of each step; there are as many steps as rewards.
        terminated: Whether the last step sets that flag. By default it does, unless truncated.
        truncated: Whether the last step sets that flag.
        action_space: By default `Discrete(2)`.

    Attributes:
        actions: Each action that it was given.
    """

    def __init__(
        self,
        rewards: Sequence[float] = (1.0, 1.0, 1.0),
        *,
        terminated: bool | None = None,
        truncated: bool = False,
        action_space: gym.Space | None = None,
    ) -> None:
        self.observation_space = gym.spaces.Box(0, np.inf, (1,))
        self.action_space = gym.spaces.Discrete(2) if action_space is None else action_space
        self.actions: list[Any] = []
        self._rewards, self._steps = list(rewards), 0
        self._ending = (not truncated if terminated is None else terminated), truncated

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.actions.append(action)
        reward = self._rewards[self._steps]
        self._steps += 1
        ending = self._ending if self._steps == len(self._rewards) else (False, False)
        return np.array([self._steps], np.float32), reward, *ending, {"step": self._steps}
