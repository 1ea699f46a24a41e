"""One counting task, in each simulator's conventions, as their sources have them."""

from dataclasses import dataclass, field
from types import SimpleNamespace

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


class Grouped(Counter):
    groups = ("policy", "critic")

    def __init__(self, num_envs=2, **options):
        super().__init__(num_envs, **options)
        self.single_observation_space = gym.spaces.Dict(
            [*zip(self.groups, (box(1), box(2)), strict=True)]
        )
        self.single_action_space, self.extras = box(1), {}
        self.buffers = dict(
            zip(self.groups, (torch.zeros(num_envs, n) for n in (1, 2)), strict=True)
        )

    def observe(self):
        for buffer in self.buffers.values():
            buffer[:] = self.steps[:, None]
        return self.buffers  # the same tensors each time


class _IsaacLab(Grouped, gym.Env):
    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012
    keeps_last = True

    def reset(self, seed=None, options=None):
        return super().reset(seed=seed)

    def step(self, action):
        action.clamp_(-1, 1)
        reward, terminated, time_outs = self.advance(action)
        if (ended := terminated | time_outs).any():
            if self.keeps_last:  # and it is never cleared
                self.extras["final_obs"] = {k: x.clone() for k, x in self.observe().items()}
            self.extras["log"] = {"Episode_Reward/alive": self.steps[ended].mean(), "Count": 2}
            self.steps[ended] = 0
        return self.observe(), reward, terminated, time_outs, self.extras


def isaac_lab(num_envs=2, keeps_last=True, **options):
    """As `gymnasium.make` gives it: inside a wrapper that passes on no attribute."""
    env = _IsaacLab(num_envs, **options)
    env.keeps_last = keeps_last
    return gym.wrappers.OrderEnforcing(env)


@dataclass
class OwnBox:
    shape: tuple
    dtype: str = "float32"
    low: float = -np.inf
    high: float = np.inf


@dataclass
class OwnDict:
    shape: tuple = ()
    spaces: dict = field(default_factory=dict)


class Mjlab(Grouped):
    groups = ("actor", "critic")

    def __init__(self, num_envs=2, auto_reset=True, **options):
        super().__init__(num_envs, **options)
        self.cfg = SimpleNamespace(auto_reset=auto_reset)
        self.single_observation_space = OwnDict(
            spaces={"actor": OwnBox((1,)), "critic": OwnBox((2,))}
        )
        self.single_action_space = OwnBox((1,))
        self.outputs = torch.zeros(num_envs), *torch.zeros(2, num_envs, dtype=torch.bool)

    def reset(self, *, seed=None, env_ids=None):
        env_ids = slice(None) if env_ids is None else env_ids
        self.extras["log"] = {"Episode_Reward/alive": self.steps[env_ids].mean(), "Count": 2}
        self.steps[env_ids] = 0
        return self.observe(), self.extras

    def step(self, action):
        assert (self.steps < self.lengths).all(), "a finished environment was not reset"
        self.extras["log"] = {}
        for kept, new in zip(self.outputs, self.advance(action), strict=True):
            kept.copy_(new)
        if self.cfg.auto_reset and (ended := self.outputs[1] | self.outputs[2]).any():
            self.reset(env_ids=ended)
        return self.observe(), *self.outputs, self.extras


class ManiSkill(Counter):
    auto_reset = True

    def step(self, action):
        obs, reward, terminated, truncated, given = super().step(action)
        if not (ended := terminated | truncated).any():
            return obs, reward, terminated, truncated, {"success": terminated}
        info = {"success": torch.zeros_like(ended), "final_info": {"success": terminated}}
        info |= {"final_observation": given["final_obs"], "_final_observation": ended}
        return obs, reward, terminated, truncated, info | {"_final_info": ended}


class TensorDict:
    """Like the real one, no `dict`."""

    def __init__(self, parts):
        self._parts, self.keys, self.items, self.values = (
            parts,
            parts.keys,
            parts.items,
            parts.values,
        )

    def __getitem__(self, key):
        return self._parts[key]


class _Privileged(Grouped):
    groups = ("state", "privileged_state")


class VecEnv:
    """rsl_rl's interface: no spaces, no `reset`, and four values."""

    num_actions, max_episode_length = 1, 3

    def __init__(self, num_envs=2, **options):
        self._task, self.num_envs = _Privileged(num_envs, **options), num_envs

    def get_observations(self):
        return TensorDict(self._task.observe())

    def step(self, action):
        obs, reward, terminated, truncated, _ = self._task.step(action)
        extras = {"time_outs": truncated.float(), "log": {"/Count": np.float64(2)}}
        return TensorDict(obs), reward, (terminated | truncated).float(), extras


class Playground(VecEnv):
    def reset(self):
        return TensorDict(self._task.reset()[0])

    def get_observations(self):
        return self.reset()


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
