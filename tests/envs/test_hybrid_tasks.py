"""Hard Move and Moving, against steps worked out by hand."""

import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from rlweave.envs.tasks.hard_move import HardMove
from rlweave.envs.tasks.moving import Moving
from rlweave.framework import ConfigError


def placed(env, position, target, **state):
    env.reset(seed=0)
    vars(env.unwrapped).update(position=np.array(position), target=np.array(target), **state)
    return env


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["HardMove", "Moving"])
def test_it_passes_gymnasiums_checker_and_stays_in_its_space(name):
    env = gym.make(f"rlweave/{name}-v0", render_mode="rgb_array")
    check_env(env.unwrapped)
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(500):
        obs, _, terminated, truncated, info = env.step(env.action_space.sample())
        assert obs in env.observation_space
        assert type(info["is_success"]) is bool
        if terminated or truncated:
            env.reset()


@pytest.mark.parametrize("kind", [HardMove, Moving])
def test_the_picture_shows_the_agent_and_the_target_with_y_upwards(kind):
    image = placed(kind(render_mode="rgb_array"), [-0.5, 0.5], [0.5, -0.5]).render()
    agent, target = (np.argwhere(image[..., k] == x).mean(0) for k, x in ((2, 200), (1, 180)))
    assert (agent < 100).all()
    assert (target > 156).all()
    assert kind().render() is None


@pytest.mark.parametrize(
    ("actuators", "mask", "push"),
    [
        (4, 0b0000, [0, 0]),
        (4, 0b0001, [0.5**0.5, 0]),
        (4, 0b0110, [-(0.5**0.5), 0.5**0.5]),  # the strongest: two neighbours
        (4, 0b0101, [0, 0]),
        (8, 0b0100, [0, math.sin(math.pi / 8)]),  # four neighbours sum to 1 / sin(π/8)
    ],
)
def test_hard_move_pushes_by_the_active_actuators(actuators, mask, push):
    env = placed(HardMove(actuators), [0.0, 0.0], [1.0, 0.0])
    assert env.action_space[0].n == 2**actuators
    env.step((mask, [-0.5]))
    obs, reward, terminated, _, info = env.step((0, [1.0]))
    way = [1, 0] + 0.0175 * np.array(push)
    np.testing.assert_allclose(obs, [*-0.075 * np.array(push), *way], atol=1e-6)
    assert reward == pytest.approx(-way @ way)
    assert (terminated, info) == (False, {"is_success": False})


def test_hard_move_ends_on_the_target_or_is_cut_at_30_steps():
    outcome = placed(HardMove(), [0.0, 0.0], [0.19, 0.0]).step((0, [0.0]))[1:]
    assert outcome == (pytest.approx(20 - 0.0361), True, False, {"is_success": True})
    env = placed(gym.make("rlweave/HardMove-v0"), [0.0, 0.0], [0.21, 0.0])
    ends = [env.step((0, np.zeros(1)))[2:4] for _ in range(30)]
    assert ends == [(False, False)] * 29 + [(False, True)]


@pytest.mark.parametrize("actuators", [0, 17, 2.5, "four"])
def test_hard_move_refuses_other_counts(actuators):
    with pytest.raises(ConfigError, match="actuators must be"):
        HardMove(actuators)


def test_moving_accelerates_turns_and_brakes_each_by_its_own_parameter():
    env = placed(Moving(), [0.0, 0.0], [0.5, 0.0], heading=0.0)
    obs, reward, *_ = env.step((0, [0.8, 1.0]))
    np.testing.assert_allclose(obs, [0.002, 0, 0.4, 1, 0, 0.5, 0, 0.498, 0, 0.005], atol=1e-6)
    assert reward == pytest.approx(0.001)
    np.testing.assert_allclose(env.step((1, [1, -1]))[0][:5], [0.002, -0.002, 0.4, 0, -1], 0, 1e-6)
    np.testing.assert_allclose(env.step((2, [1, 1]))[0][:5], [0.002, -0.0035, 0.3, 0, -1], 0, 1e-6)


def test_moving_succeeds_only_at_rest_on_the_target():
    env = placed(Moving(), [0.0, 0.0], [0.05, 0.0], heading=0.0)
    outcomes = [env.step((choice, [1.0, 0.0])) for choice in (0, 2, 2, 2, 2, 2)]
    assert [outcome[2] for outcome in outcomes] == [False] * 5 + [True]
    assert outcomes[-1][1:] == (pytest.approx(0.999), True, False, {"is_success": True})
    assert outcomes[0][0][8] == 1


def test_moving_fails_outside_the_square_and_at_step_201():
    failure = (-1.0, True, False, {"is_success": False})
    assert placed(Moving(), [0.999, 0.0], [0, 0], heading=0.0).step((0, [1, 0]))[1:] == failure
    env = placed(Moving(), [0.5, 0.0], [0.0, 0.0])
    outcomes = [env.step((2, [0, 0]))[1:] for _ in range(201)]
    assert outcomes == [(-0.001, False, False, {"is_success": False})] * 200 + [failure]
