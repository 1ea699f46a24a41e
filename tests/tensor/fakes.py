"""Small simulators in rlweave's own form. `packages` has those of other packages."""

import gymnasium as gym
import numpy as np
import torch


def box(*shape):
    return gym.spaces.Box(-np.inf, np.inf, shape)


class Counter:
    """Counts 0, 1, 2… in every environment, with a reward of 1.

    Environment `i` ends after `lengths[i]` steps: by termination if `i` is even, else by time.
    """

    def __init__(self, num_envs=2, device="cpu", lengths=(3,), discrete=False, ending=None):
        self.num_envs, self.device = num_envs, device
        self.single_observation_space = box(1)
        self.single_action_space = (
            gym.spaces.Discrete(2) if discrete else gym.spaces.Box(-1, 1, (1,))
        )
        self.lengths = torch.tensor(lengths, device=device).repeat(num_envs)[:num_envs]
        is_even = torch.arange(num_envs, device=device) % 2 == 0
        self.ending = ending or (is_even, ~is_even)
        self.steps = torch.zeros(num_envs, device=device)
        self.seeds, self.total = [], 0

    def observe(self):
        return self.steps[:, None].clone()

    def reward(self, action):
        return torch.ones_like(self.steps)

    def reset(self, *, seed=None):
        self.seeds.append(seed)
        self.steps.zero_()
        return self.observe(), {}

    def advance(self, action):
        self.steps += 1
        self.total += 1
        ended = self.steps >= self.lengths
        return self.reward(action), ended & self.ending[0], ended & self.ending[1]

    def step(self, action):
        reward, terminated, truncated = self.advance(action)
        last = self.observe()
        self.steps *= ~(terminated | truncated)
        return self.observe(), reward, terminated, truncated, {"final_obs": last}


class Forgetful(Counter):
    """It gives no last observation."""

    def step(self, action):
        return *super().step(action)[:4], {}


_alive = []


def only_one(num_envs):
    """As Isaac Lab, it cannot be built while another is open."""
    if _alive:
        raise RuntimeError("Simulation context already exists")
    _alive.append(made := Forgetful(num_envs, lengths=(5, 7)))
    made.close = _alive.clear
    return made


def fixed_size():
    return Counter(6)
