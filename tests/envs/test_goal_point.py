import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import rlweave.envs  # noqa: F401
from rlweave.framework import ConfigError
from tests.envs.test_cliff import play

ID = "rlweave/GoalPoint-v0"


def steer(obs):
    push = 10 * (obs["desired_goal"] - obs["achieved_goal"]) - 2 * obs["observation"][2:]
    return push.clip(-1, 1)


def test_it_passes_gymnasiums_checker():
    check_env(gym.make(ID, render_mode="rgb_array").unwrapped)


def test_full_thrust_follows_the_equations_until_the_walls_stop_it():
    env = gym.make(ID, radius=1e-6)
    start = env.reset(seed=1)[0]["achieved_goal"]
    steps = play(env, lambda obs: np.float32([1, -1]), 1)
    for step, (moved, speed) in zip(steps, [(0.02, 0.2), (0.056, 0.36)], strict=False):
        expected = [start[0] + moved, start[1] - moved, speed, -speed]
        assert step[0]["observation"] == pytest.approx(expected, abs=1e-6)
    assert all(step[0] in env.observation_space for step in steps)
    assert steps[-1][0]["observation"].tolist() == [1, -1, 0, 0]
    assert (len(steps), *steps[-1][1:]) == (50, -1, False, True, {"is_success": False})


def test_only_the_step_that_arrives_is_told_apart():
    env = gym.make(ID)
    for seed in range(20):
        steps = play(env, steer, seed)
        assert [step[1] for step in steps] == [-1] * (len(steps) - 1) + [0]
        assert steps[-1][2:] == (True, False, {"is_success": True})
        assert np.linalg.norm(steps[-1][0]["achieved_goal"] - steps[-1][0]["desired_goal"]) <= 0.02


def test_rewards_come_in_batches():
    achieved = np.float32([[0.012, 0.0159], [0.012, 0.0161], [0, -0.02 + 1e-6]])
    rewards = gym.make(ID).unwrapped.compute_reward(achieved, np.zeros((3, 2), np.float32), {})
    assert rewards.tolist() == [0, -1, 0]


def test_the_picture_shows_the_goal_where_it_is():
    env = gym.make(ID, render_mode="rgb_array")
    x, y = env.reset(seed=0)[0]["desired_goal"]
    row, column = np.argwhere((env.render() == (60, 170, 90)).all(axis=-1)).mean(axis=0)
    assert (column / 127.5 - 1, 1 - row / 127.5) == pytest.approx((x / 1.05, y / 1.05), abs=0.02)


def test_a_radius_of_nothing_is_refused():
    with pytest.raises(ConfigError, match="radius must be above 0"):
        gym.make(ID, radius=0)
