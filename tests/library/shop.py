"""A user's own module, with an environment that is not registered."""

import gymnasium as gym
import numpy as np

TINY = {"max_env_steps": 96, "num_envs": 2, "collect_steps": 16, "batch_size": 16, "epochs": 2}
TINY |= {"eval_env_steps": 64, "eval_episodes": 2, "log_env_steps": 32}
TINY |= {"policy": {"hidden_sizes": (8,), "gamma": 0.9}}
FLAGS = ["--policy.hidden-sizes=8", "--policy.gamma=0.9"]
FLAGS += [f"--{name}={value}" for name, value in TINY.items() if name != "policy"]


class Shop(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 99, (1,)), gym.spaces.Discrete(3)

    def __init__(self, price=2.0):
        self.price = price

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = self.day = 0
        return np.float32([0]), {}

    def step(self, action):
        sold = min(self.stock + action, self.np_random.integers(3))
        self.stock, self.day = self.stock + action - sold, self.day + 1
        return np.float32([self.stock]), self.price * sold - action, False, self.day == 6, {}


def small_shop() -> Shop:
    return Shop(1.5)


def unannotated():
    return Shop()


def clipped(task):
    from rlweave.middleware import reward_clipper  # here, so that workers start without torch

    task.insert(reward_clipper(0.5), after="collector")
