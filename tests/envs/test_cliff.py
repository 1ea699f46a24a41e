import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import rlweave.envs  # noqa: F401
from rlweave.envs.failures import lander_crashed


def play(env, act, seed):
    obs, steps = env.reset(seed=seed)[0], []
    while not steps or not any(steps[-1][2:4]):
        steps.append(env.step(act(obs)))
        obs = steps[-1][0]
    return steps


def test_it_passes_gymnasiums_checker():
    check_env(gym.make("rlweave/Cliff-v0", render_mode="rgb_array").unwrapped)


def test_it_follows_its_equations():
    env, rng, noises = gym.make("rlweave/Cliff-v0"), np.random.default_rng(0), []
    for seed in range(40):
        obs = env.reset(seed=seed)[0]
        assert obs.tolist() == [0.5, 0]
        for _ in range(12):
            (height, speed), action = obs, rng.uniform(-1, 1, 1).astype(np.float32)
            obs, reward, *_ = env.step(action)
            noises.append(obs[1] / 10 - (0.08 * speed + 0.02 * action[0] - 0.002))
            assert (obs[0], reward) == pytest.approx((height + obs[1] / 10, 1 - obs[0]), abs=1e-6)
    assert (np.mean(noises), np.std(noises)) == pytest.approx((0, 0.002), abs=2.5e-4)


def test_falling_fails_and_the_ceiling_does_not():
    env = gym.make("rlweave/Cliff-v0")
    down, up = (play(env, lambda obs, a=a: np.float32([a]), 0) for a in (-1, 1))
    assert down[-1][1:] == (-5, True, False, {"failure": True})
    assert not any(step[4]["failure"] for step in (*down[:-1], *up))
    assert (len(up), up[-1][0][0], *up[-1][1:4]) == (100, 1, 0, False, True)
    assert all(step[0] in env.observation_space for step in (*down, *up))


def test_random_actions_fail_in_most_episodes():
    env, rng = gym.make("rlweave/Cliff-v0"), np.random.default_rng(0)
    ends = [play(env, lambda obs: rng.uniform(-1, 1, 1).astype("f"), k)[-1] for k in range(150)]
    assert 0.75 < np.mean([end[2] for end in ends]) < 0.95


def test_the_picture_shows_the_point_sink():
    env = gym.make("rlweave/Cliff-v0", render_mode="rgb_array")

    def row():
        return np.nonzero((env.render() == (30, 60, 160)).all(2))[0].mean()

    env.reset(seed=0)
    assert row() == 128
    last = play(env, lambda obs: np.float32([-1]), 0)[-1]
    assert row() == pytest.approx(228 - 200 * last[0][0], abs=1)


@pytest.mark.filterwarnings("ignore:builtin type .* has no __module__")
def test_the_landers_predicate_tells_crashes_from_landings():
    from gymnasium.envs.box2d.lunar_lander import heuristic

    env = gym.make("LunarLanderContinuous-v3")
    pilots = [lambda obs: heuristic(env, obs), lambda obs: np.zeros(2), lambda obs: np.ones(2)]
    ends = [play(env, pilot, seed)[-1] for pilot in pilots for seed in range(4)]
    verdicts = [lander_crashed({"next_obs": end[0], "terminated": end[2]}) for end in ends]
    assert {end[1] for end in ends} == {100, -100}
    assert verdicts == [end[1] == -100 for end in ends]
    assert not lander_crashed({"next_obs": np.ones(8), "terminated": False})  # out of time
