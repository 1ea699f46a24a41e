from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, VectorWrapper

from rlweave.envs import make_env
from rlweave.framework.errors import ConfigError, EnvError, RlweaveWarning
from tests.envs.samples import Counter, play, real, vector_of

MODES = [mode.value for mode in AutoresetMode]
FIELDS = "obs", "next_obs", "reward", "terminated", "truncated", "episode_step"
pytestmark = pytest.mark.filterwarnings(
    "error::rlweave.framework.errors.RlweaveWarning",
    "ignore:.*precision lowered",  # from EnvPool's spaces
)


def assert_counts(env, scale=1):
    with env:
        steps = play(env, 16)
    three = [(t * scale, (t + 1) * scale, t + 1, t == 2, False, t) for t in range(3)]
    two = [(t * scale, (t + 1) * scale, t + 1, False, t == 1, t) for t in range(2)]
    assert real(steps, 0, *FIELDS)[:12] == three * 4
    assert real(steps, 1, *FIELDS)[:10] == two * 5
    assert env.steps_taken == sum(step["valid"].sum() for step in steps)
    return steps


def counters(mode, asynchronous=False, **options):
    factories = [partial(Counter, 3, **options), partial(Counter, 2, True, **options)]
    return vector_of(factories, mode, asynchronous)


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_gives_the_same_transitions(mode, asynchronous):
    steps = assert_counts(make_env(counters(mode, asynchronous)))
    phantoms = [time for time, step in enumerate(steps) if not step["valid"][0]]
    assert phantoms == ([3, 7, 11, 15] if mode == "NextStep" else [])


@pytest.mark.parametrize("mode", MODES)
def test_an_overwritten_array_does_no_harm(mode):
    assert_counts(make_env(counters(mode, overwrite=True)))


def test_an_array_that_is_overwritten_in_another_process_warns_once():
    with (
        make_env(counters("SameStep", True, overwrite=True)) as env,
        pytest.warns(RlweaveWarning, match="return copies") as caught,
    ):
        play(env, 20)
    assert len(caught) == 1


def test_a_constant_observation_is_not_taken_for_an_overwritten_one():
    class Constant(Counter):
        def observe(self):
            return np.ones(1, np.float32)

    with make_env(vector_of([Constant], "SameStep")) as env:
        assert real(play(env, 20), 0, "next_obs") == [(1,)] * 20


def doubled(env):
    return gym.wrappers.vector.TransformObservation(env, lambda obs: obs * 2)


@pytest.mark.parametrize("mode", ["NextStep", "Disabled"])
def test_a_vector_wrapper_transforms_the_last_observation(mode):
    assert_counts(make_env(counters(mode), wrappers=[doubled]), scale=2)


def test_a_vector_wrapper_that_would_miss_the_last_observation_is_refused():
    with pytest.raises(EnvError, match="autoreset_mode"):
        make_env(counters("SameStep"), wrappers=[doubled])
    mislabelled = counters("SameStep")
    mislabelled.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    with pytest.raises(ConfigError, match="TransformObservation would not transform"):
        make_env(doubled(mislabelled))


def test_same_step_mode_without_a_final_observation_is_refused():
    class NoInfo(VectorWrapper):
        def step(self, actions):
            return *self.env.step(actions)[:4], {}

    with make_env(NoInfo(counters("SameStep"))) as env, pytest.raises(EnvError, match="must give"):
        play(env, 2)


def assert_is_cartpole(steps):
    physics, ends = gym.make("CartPole-v1").unwrapped, 0
    for index in range(3):
        fields = "obs", "action", "next_obs", "reward", "terminated"
        for obs, action, next_obs, reward, terminated in real(steps, index, *fields):
            physics.state, physics.steps_beyond_terminated = np.array(obs), None
            expected = physics.step(action)
            np.testing.assert_allclose(next_obs, expected[0], atol=1e-4)
            assert (reward, terminated) == expected[1:3]
            ends += terminated
    assert ends >= 3


@pytest.mark.parametrize("vector", ["native", "envpool"])
def test_vector_cartpoles_obey_the_physics_and_their_seed(vector):
    def run(seed):
        with make_env("CartPole-v1", 3, vector=vector, seed=seed, wrappers="ClipReward(0, 1)") as e:
            return play(e, 60)

    assert_is_cartpole(run(0))
    np.testing.assert_equal(run(0), run(0))
    assert (run(0)[0]["obs"] != run(1)[0]["obs"]).all()


def test_a_users_own_pool_obeys_the_managers_seed():
    import envpool

    with make_env(envpool.make_gymnasium("CartPole-v1", num_envs=3, seed=5)) as env:
        assert_is_cartpole(steps := play(env, 60))
        env.reset()
        np.testing.assert_array_equal(env.obs, steps[0]["obs"])
        env.reset(episode=1)
        assert (env.obs != steps[0]["obs"]).all()
