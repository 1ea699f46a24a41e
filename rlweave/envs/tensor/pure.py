"""A base for tensor simulators whose step is a pure function of state, action and noise."""

import functools
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from rlweave.envs.tensor.info import where_rows
from rlweave.framework.devices import to_device, torch_generator, usable_device
from rlweave.framework.errors import EnvError
from rlweave.framework.options import Count, check
from rlweave.framework.tree import Tree, map_leaves

_BLOCK = 2**14  # numbers that are drawn at once, unless one step takes more


class PureSimulator:
    """Write `start`, `advance` and `observe`, and it resets, times out and resumes by itself.

    A state is a tensor or a dict of them, with a row for each environment. The three methods change
    nothing and draw nothing: `noise` is uniform in [0, 1), and [env, noise_size]. So a `collector`
    can compile them into one graph with the policy, for several steps at a time.
    """

    single_observation_space: Space
    single_action_space: Space
    noise_size: int  # random numbers that `start` takes for each environment
    step_noise_size = 0  # and those that `advance` takes

    def __init__(self, num_envs: int, device: str, max_episode_steps: int) -> None:
        self.num_envs, self.device = check("num_envs", num_envs, Count), usable_device(device)
        self.max_episode_length = check("max_episode_steps", max_episode_steps, Count)
        self._noise = _Noise(0)

    def start(self, noise: Tensor) -> Tree:
        """The first state of an episode."""
        raise NotImplementedError

    def advance(self, state: Tree, action: Tree, noise: Tensor) -> tuple[Tree, Tensor, Tensor]:
        """The next state, the reward [env], and whether the episode has terminated [env]."""
        raise NotImplementedError

    def observe(self, state: Tree) -> Tree:
        """The observation; by default, the state itself."""
        return state

    def pure_step(
        self, state: Tree, age: Tensor, action: Tree, noise: Tensor
    ) -> tuple[Tree, Tensor, tuple[Any, ...]]:
        """The next state and age of each episode, and what `step` returns."""
        result = self.advance(state, action, noise[:, self.noise_size :])
        if len(result) != 3:
            raise EnvError("advance must give only the next state, the reward and `terminated`")
        reached, reward, terminated = result
        if terminated.dtype is not torch.bool or {reward.shape, terminated.shape} != {age.shape}:
            raise EnvError(
                "advance must give a reward and a boolean for each environment, both of shape "
                f"{[*age.shape]}, not {[*reward.shape]} and {terminated.dtype} "
                f"{[*terminated.shape]}"
            )
        truncated = age >= self.max_episode_length - 1
        ended, fresh = terminated | truncated, self.start(noise[:, : self.noise_size])
        state = map_leaves(lambda first, later: where_rows(ended, first, later), fresh, reached)
        info = {"final_obs": self.observe(reached)}
        results = self.observe(state), reward, terminated, truncated, info
        return state, (age + 1).masked_fill(ended, 0), results

    def draw_noise(self, steps: int) -> Tensor:
        """[steps, env, size]. It is the same whether it is drawn at once or step by step."""
        shape = self.num_envs, self.noise_size + self.step_noise_size
        return self._noise.draw(steps, shape, self.device)

    def reset(self, *, seed: int | None = None) -> tuple[Tree, dict[str, Any]]:
        self._noise = self._noise if seed is None else _Noise(seed)
        self.states = self.start(self.draw_noise(1)[0, :, : self.noise_size])
        self.ages = torch.zeros(self.num_envs, dtype=torch.int64, device=self.device)
        return self.observe(self.states), {}

    def step(self, action: Tree) -> tuple[Any, ...]:
        noise = self.draw_noise(1)[0]
        self.states, self.ages, results = self.pure_step(self.states, self.ages, action, noise)
        return results

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.states, "steps": self.ages, **self._noise.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        move = functools.partial(to_device, device=self.device)
        self.states, self.ages = map_leaves(move, saved["state"]), move(saved["steps"])
        self._noise.load_state_dict(saved)


class _Noise:
    """Draws for many steps at once. Its state is that before the block, and the steps used."""

    _used: int
    _block: Tensor

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self.load_state_dict({"rng": self._rng.bit_generator.state, "used": 0})

    def draw(self, steps: int, shape: tuple[int, int], device: torch.device) -> Tensor:
        parts = []
        while steps:
            if self._used >= len(self._block):
                self._used -= len(self._block)
                self._before = self._rng.bit_generator.state
                generator = torch_generator(self._rng, device)
                size = max(_BLOCK // max(shape[0] * shape[1], 1), 1)
                self._block = torch.rand(size, *shape, generator=generator, device=device)
                continue
            parts.append(part := self._block[self._used : self._used + steps])
            self._used, steps = self._used + len(part), steps - len(part)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self._before, "used": self._used}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._before = self._rng.bit_generator.state = saved["rng"]
        self._used, self._block = saved["used"], torch.zeros(0)
