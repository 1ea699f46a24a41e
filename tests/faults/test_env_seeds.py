"""One seed gives one run, resumed too."""

import random

import gymnasium as gym
import numpy as np
import pytest

from rlweave.envs import make_env
from rlweave.framework.errors import ConfigError
from tests.envs.samples import play, vector_of

pytestmark = pytest.mark.filterwarnings(
    "error::rlweave.framework.errors.RlweaveWarning",
    "ignore:builtin type .* has no __module__",
    "ignore:.*out of date",
)


class Sampler(gym.Env):
    """Draws from spaces: its class's, a nested one, and one that is neither of the usual two."""

    observation_space = gym.spaces.Box(0, 3, (1,))
    action_space = gym.spaces.Dict({"a": gym.spaces.Box(0, 1, (1,))})

    def __init__(self):
        self.goals = gym.spaces.Box(0, 1, (1,))

    def observe(self):
        return self.observation_space.sample() / 3 + self.action_space["a"].sample() + self.goal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.goals.sample()
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 0.0, self.np_random.random() < 0.2, False, {}


class SavingSampler(Sampler):
    def state_dict(self):
        return {"goal": self.goal}

    def load_state_dict(self, state):
        self.goal = state["goal"]


class Careless(Sampler):
    def observe(self):
        return np.float32([np.random.random() + random.random() + np.random.normal() / 100 + 0.5])


def assert_resumes(build, before, after):
    with build() as env, build() as other:
        play(env, before)
        other.load_state_dict(env.state_dict())
        np.testing.assert_equal(play(other, after), play(env, after))


@pytest.mark.parametrize(
    "build",
    [
        lambda **options: make_env(Sampler, 2, **options),
        lambda **options: make_env(Careless, 2, **options),
        lambda **options: make_env(SavingSampler, 2, replay_limit=1, **options),
        lambda **options: make_env(vector_of([Sampler] * 2, "NextStep"), **options),
    ],
)
def test_row_43_sampling_from_spaces_or_global_generators_follows_the_seed(build):
    def run(seed):
        with build(seed=seed) as env:
            return np.array([step["next_obs"] for step in play(env, 30)])

    np.testing.assert_equal(run(0), run(0))
    assert len(np.unique([run(0), run(1)])) == 2 * 30 * 2
    assert_resumes(build, 23, 20)


def test_row_43_neither_workers_nor_a_users_own_samples_change_it():
    with make_env(Sampler, 2) as env, make_env(Sampler, 2, workers=2) as other:
        for _ in range(10):
            env.action_space.sample()
            np.testing.assert_equal(play(env, 1), play(other, 1))


def test_row_43_the_programs_global_generators_go_on_as_if_nothing_stepped():
    with make_env(Careless, 2) as env:
        env.reset()
        before = random.getstate(), np.random.get_state()
        play(env, 20)
        np.testing.assert_equal((random.getstate(), np.random.get_state()), before)


def test_row_43_a_map_that_no_seed_decides_is_refused():
    with pytest.raises(ConfigError, match="generate_random_map"):
        make_env("FrozenLake-v1", env_kwargs={"map_name": None})


def shipped():
    def is_usable(spec):
        families = ("classic_control", "toy_text", "box2d", "mujoco")
        entry = str(spec.entry_point).removeprefix("gymnasium.envs.")
        return entry.startswith(families) and spec.id != "Pusher-v4"  # which needs MuJoCo 2

    quick = ("BipedalWalker-v3", "BipedalWalkerHardcore-v3")
    return [
        pytest.param(spec.id, marks=() if spec.id in quick else pytest.mark.slow)
        for spec in filter(is_usable, gym.registry.values())
    ]


@pytest.mark.parametrize("name", shipped())
def test_row_43_gymnasiums_environments_resume_in_a_later_episode(name):
    assert_resumes(lambda: make_env(name, env_kwargs={"max_episode_steps": 90}), 260, 60)


@pytest.mark.parametrize("wrappers", [[], ["NormalizeReward"]])
def test_row_43_the_native_cartpole_resumes_however_long_it_has_run(wrappers):
    options = {"vector": "native", "wrappers": wrappers, "replay_limit": 10}
    assert_resumes(lambda: make_env("CartPole-v1", 8, **options), 70, 40)
