"""The design protocol, and the two bundled environments."""

import math

import gymnasium as gym
import numpy as np
import pytest

from rlweave.envs import make_env
from rlweave.envs.design import WithDesign, design_wrapper, observed_design
from rlweave.envs.tasks.design_cheetah import DesignCheetah
from rlweave.framework import ConfigError
from tests.envs.designed import Lever

SEGMENTS = ("bthigh", "bshin", "bfoot", "fthigh", "fshin", "ffoot")


def test_the_design_reaches_the_environment_and_ends_each_observation():
    env = WithDesign(Lever())
    assert env.unwrapped.length == pytest.approx(2.4)  # the centre
    env.set_design([0.8])  # in float32 the bound itself is a little over 0.8
    env.set_design([3])
    start, _ = env.reset(seed=0)
    obs, *_ = env.step([0.5])
    assert obs.tolist() == pytest.approx([start[0] + 1.5, (3 - 2.4) / 1.6])
    assert obs in env.observation_space


def test_any_observation_is_flattened_and_the_design_is_appended_once():
    wrappers = ["DtypeObservation('float64')", "FrameStackObservation(3)", design_wrapper([4])]
    with make_env(Lever, wrappers=wrappers) as env:
        (obs,) = env.obs.tolist()
        assert obs == [obs[0]] * 3 + [1]
        assert env.call("length") == [4]


def test_observations_hold_each_range_as_minus_one_to_one():
    space = gym.spaces.Box(np.float32([100, -1, 7]), np.float32([900, 0, 7]))  # the last is held
    designs = np.array([space.low, space.high, [300, -0.5, 7]])
    assert observed_design(designs, space).tolist() == [[-1, -1, 0], [1, 1, 0], [-0.5, 0, 0]]


def test_an_environment_without_the_protocol_is_told_what_it_lacks():
    with pytest.raises(ConfigError, match="Pendulum-v1 has no design_space and no set_design"):
        WithDesign(gym.make("Pendulum-v1"))


@pytest.mark.parametrize(
    "space",
    [
        (0, 1),
        gym.spaces.Discrete(3),
        gym.spaces.Box(0.0, np.inf, (2,)),
        gym.spaces.Box(0.0, 1.0, (2, 2)),
        gym.spaces.Box(0, 5, (2,), np.int64),
    ],
)
def test_a_space_that_a_swarm_cannot_search_is_refused(space):
    env = Lever()
    env.design_space = space
    with pytest.raises(ConfigError, match="one axis and finite bounds"):
        WithDesign(env)


@pytest.mark.parametrize("design", [[5.0], [1.0, 1.0], [], [math.nan], "long", [[1.0], []], 2.0])
def test_a_wrong_design_is_refused(design):
    with pytest.raises(ConfigError, match=r"from \[0.8\] to \[4\]"):
        WithDesign(Lever(), design)


@pytest.mark.parametrize(
    ("keywords", "design", "gain"),
    [
        ({}, (0.3, 0.7), 1.0),
        ({}, (0.3, 0.2), 1 / math.e),
        ({"best_design": (1, 0)}, (0, 1), math.exp(-8)),
    ],
)
def test_the_point_moves_by_its_gain_for_twenty_steps(keywords, design, gain):
    env = WithDesign(gym.make("rlweave/DesignPoint-v0", **keywords), design)
    start = env.reset(seed=1)[0][0]
    steps = [env.step(np.ones(1, np.float32)) for _ in range(20)]
    assert abs(start) <= 0.2
    assert sum(step[1] for step in steps) == pytest.approx(20 * start + 21 * gain, abs=1e-5)
    assert [step[2] or step[3] for step in steps] == [False] * 19 + [True]


@pytest.mark.filterwarnings("ignore:.*settotalmass")
def test_all_ones_is_gymnasiums_cheetah_with_the_papers_reward(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo logs a notice about the stock model
    ours, stock = gym.make("rlweave/DesignCheetah-v0"), gym.make("HalfCheetah-v5")
    ours.unwrapped.set_design([2.0] * 6)
    ours.unwrapped.set_design([1.0] * 6)  # factors do not pile up
    assert np.array_equal(ours.reset(seed=3)[0], stock.reset(seed=3)[0])
    speeds = []
    for action in np.random.default_rng(0).uniform(-1, 1, (15, 6)).astype(np.float32):
        (obs, reward, *_), (expected, *_, info) = ours.step(action), stock.step(action)
        speeds.append(info["x_velocity"])
        assert obs == pytest.approx(expected, abs=1e-6)
        assert reward == pytest.approx(max(speeds[-1] / 10, 0), abs=1e-6)
    assert min(speeds) < 0 < max(speeds)


def cheetah(design):
    env = DesignCheetah()
    env.set_design(design)
    env.simulator.set_state(np.zeros(9), np.zeros(9))
    return env.simulator.model, env.simulator.data


@pytest.mark.parametrize(("k", "name"), list(enumerate(SEGMENTS)))
def test_each_factor_changes_the_length_mass_and_inertia_of_its_own_segment(k, name):
    (before, _), (after, _) = cheetah(np.ones(6)), cheetah(1 + np.eye(6)[k])
    radius, half = before.geom(name).size[:2]
    assert after.geom(name).size[:2] == pytest.approx([radius, 2 * half])
    masses = before.body_mass.copy()
    masses[before.body(name).id] *= (4 * half + 4 / 3 * radius) / (2 * half + 4 / 3 * radius)
    assert after.body_mass == pytest.approx(masses)
    assert after.body(name).inertia.max() > 3 * before.body(name).inertia.max()
    for j, other in enumerate(SEGMENTS):
        factor = 2 if j == k + 1 and j != 3 else 1  # only the next joint of the leg moves out
        assert after.body(other).pos == pytest.approx(factor * before.body(other).pos)


def test_every_design_starts_as_far_above_the_ground():
    def clearance(design):
        model, data = cheetah(design)
        upright = np.abs(data.geom_xmat[1:, 8])  # geom 0 is the floor
        radius, half = model.geom_size[1:, :2].T
        return (data.geom_xpos[1:, 2] - upright * half - radius).min()

    designs = [[0.8] * 6, [2.0] * 6, *np.random.default_rng(0).uniform(0.8, 2, (6, 6))]
    assert [*map(clearance, designs)] == pytest.approx([clearance(np.ones(6))] * 8)
    assert clearance(np.ones(6)) > 0
