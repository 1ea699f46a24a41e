"""An environment that the tests steer from outside its worker, through files."""

import functools
import itertools
import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

from rlweave.envs import make_env


class Steered(gym.Env):
    """Episodes of 5 steps, each of which pays its action. `info["pid"]` names the worker.

    Before a step it looks in `folder` for hold-PID, die-PID and fail-PID, where PID may be "all".
    It notes each step in steps-PID.
    """

    observation_space = gym.spaces.Box(0, 5, (1,))
    action_space = gym.spaces.Discrete(10)

    def __init__(self, folder):
        self._folder, self._steps = Path(folder), 0

    def _is_told(self, order):
        return any((self._folder / f"{order}-{who}").exists() for who in (os.getpid(), "all"))

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        while self._is_told("hold"):
            time.sleep(0.05)
        if self._is_told("die"):
            os._exit(1)
        if self._is_told("fail"):
            raise RuntimeError("the wheel came off")
        with (self._folder / f"steps-{os.getpid()}").open("a") as file:
            file.write(".")
        self._steps += 1
        obs = np.array([self._steps], np.float32)
        return obs, float(action), self._steps == 5, False, {"pid": os.getpid()}


def steered(folder):
    return functools.partial(make_env, functools.partial(Steered, folder))


def pids(trajectories):
    return [int(pid) for pid in trajectories["info"]["pid"][0]]


def wait_until(test, seconds=120):
    deadline = time.monotonic() + seconds
    while not test():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)


class Frail(gym.Wrapper):
    """In a job's first attempt, its process dies."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.steps = itertools.count()

    def step(self, action):
        if next(self.steps) == 70 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os._exit(9)
        return self.env.step(action)


gym.register("Frail-v0", lambda: Frail())
