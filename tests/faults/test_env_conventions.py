"""What environments give in loose types or by conventions of their own."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from rlweave import OnlineRLContext
from rlweave.envs import make_env
from rlweave.framework.errors import ConfigError, EnvError
from rlweave.middleware import collector, evaluator, failure_detector
from rlweave.testing import FakePolicy
from tests.envs.samples import Counter, play, real, vector_of

pytestmark = pytest.mark.filterwarnings("error::rlweave.framework.errors.RlweaveWarning")


class Gives(Counter):
    """Its second step gives these values, in place of the usual ones."""

    def __init__(self, **values):
        super().__init__(length=2)
        self.values = values

    def step(self, action):
        names = "obs", "reward", "terminated", "truncated", "info"
        usual = dict(zip(names, super().step(action), strict=True))
        return tuple((usual | self.values if self.t == 2 else usual).values())


@pytest.mark.parametrize("kind", [int, float, np.float32, lambda x: np.array([x]), torch.tensor])
@pytest.mark.parametrize("ends", [False, True])
def test_row_40_flags_and_rewards_of_any_numeric_type_mean_what_they_say(kind, ends):
    values = {"terminated": kind(ends), "truncated": kind(False), "reward": kind(7)}
    with make_env(lambda: Gives(**values)) as env:
        steps = play(env, 3)
    assert real(steps, 0, "reward", "terminated", "truncated")[1] == (7, ends, False)
    assert steps[2]["episode_step"][0] == (0 if ends else 2)


@pytest.mark.parametrize("value", ["False", "", None, 0.5, np.nan, [False, False], {"a": False}])
@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_row_40_a_flag_without_a_plain_meaning_is_refused(flag, value):
    with make_env(lambda: Gives(**{flag: value})) as env, pytest.raises(EnvError, match=flag):
        play(env, 2)


@pytest.mark.parametrize("value", ["1", None, np.complex64(1j), np.ones(2)])
def test_row_40_a_reward_that_is_no_number_is_refused(value):
    with make_env(lambda: Gives(reward=value)) as env, pytest.raises(EnvError, match="reward is"):
        play(env, 2)


@pytest.mark.parametrize("mask", [[0, -np.inf, 0], [1, np.nan, 0], ["1", "0", "0"], [1, None, 0]])
def test_row_40_a_mask_without_a_plain_meaning_is_refused(mask):
    class Masked(Counter):
        def info(self):
            return {"action_mask": mask}

    with make_env(Masked) as env, pytest.raises(EnvError, match="action mask"):
        env.reset()


class Switches(Counter):
    def __init__(self, fast=True, *, loud: bool | None = None, gain=1.0, name="", **options):
        super().__init__(**options)
        self.given = fast, loud, gain, name, self.truncate


class Switched(gym.Wrapper):
    def __init__(self, env, first=True, second=True):
        super().__init__(env)
        self.given = first, second


@pytest.mark.parametrize("word", ["FALSE", "no", "Off", "0"])
def test_row_40_text_for_a_switch_has_its_plain_meaning(word):
    keywords = {"fast": word, "loud": word, "gain": "2", "name": word, "truncate": "yes"}
    assert make_env(Switches, env_kwargs=keywords).call("given") == [(False, False, 2, word, True)]
    wrapper = f"{__name__}:Switched({word!r}, second={word!r})"
    assert make_env(Counter, wrappers=[wrapper]).call("given") == [(False, False)]
    (moves,) = make_env("FrozenLake-v1", env_kwargs={"is_slippery": word}).call("P")
    assert len(moves[0][0]) == 1


def test_row_40_other_text_for_a_switch_is_refused():
    with pytest.raises(ConfigError, match="is_slippery must be true or false"):
        make_env("FrozenLake-v1", env_kwargs={"is_slippery": "flase"})
    with pytest.raises(ConfigError, match="restart must be true or false"):
        make_env(Counter, workers=1, restart="no")
    with pytest.raises(ConfigError, match="deterministic must be true or false"):
        evaluator(FakePolicy(), make_env(Counter), deterministic="no")


def rate_of_success(env):
    ctx = OnlineRLContext()
    evaluator(FakePolicy(), env, episodes=2)(ctx)
    return ctx.metrics.summary()["eval/success"].mean


@pytest.mark.parametrize("key", ["is_success", "success"])
@pytest.mark.parametrize("value", [True, 0, np.float32(1), np.array([True]), np.array([0.0])])
def test_rows_40_and_41_success_is_read_under_either_name(key, value):
    assert rate_of_success(make_env(lambda: Gives(info={key: value}), 2)) == value
    same_step = vector_of([lambda: Gives(info={key: value})] * 2, "SameStep")
    assert rate_of_success(make_env(same_step)) == value


@pytest.mark.parametrize("value", [0.3, -1, "False", [True, False]])
def test_row_40_a_success_or_failure_that_is_no_flag_is_refused(value):
    with pytest.raises((ConfigError, EnvError), match="success"):
        rate_of_success(make_env(lambda: Gives(info={"success": value})))
    ctx, env = OnlineRLContext(), make_env(lambda: Gives(info={"fell": value}))
    with pytest.raises((ConfigError, EnvError), match="fell"):
        collector(FakePolicy(), env, steps=2, info_keys=["fell"])(ctx)
        failure_detector("fell")(ctx)


class Simulator(VectorEnv):
    """Episodes of three steps that earn 1 each. It resets in the same step."""

    num_envs = 2
    single_observation_space = gym.spaces.Box(0, 9, (1,))
    single_action_space = gym.spaces.Discrete(2)

    def __init__(self, mode=None, key="final_obs", flag=np.asarray):
        self.metadata = {"autoreset_mode": mode} if mode else {}
        self.key, self.flag = key, flag

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros((2, 1), np.float32), {}

    def step(self, actions):
        self.t = (self.t + 1) % 3
        info = {self.key: np.full((2, 1), 3), "final_info": [{"success": True}, None]}
        ended, obs = np.full(2, self.t == 0), np.full((2, 1), self.t, np.float32)
        return obs, [1, 1], self.flag(ended), np.zeros(2), {} if self.t else info


@pytest.mark.parametrize("key", ["final_obs", "final_observation"])
@pytest.mark.parametrize("flag", [list, np.float32, lambda x: x[:, None], torch.as_tensor])
def test_rows_40_and_41_a_same_step_vector_is_read_in_any_spelling(key, flag):
    with make_env(Simulator("SameStep", key, flag)) as env:
        steps = play(env, 6)
    expected = [(0, 1, False), (1, 2, False), (2, 3, True)]
    assert real(steps, 1, "obs", "next_obs", "terminated") == expected * 2
    assert rate_of_success(make_env(Simulator("SameStep", key, flag))) == 0.5


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (Simulator, "autoreset mode is None"),
        (lambda: Simulator("same"), "autoreset mode is 'same'"),
        (lambda: Simulator("NextStep"), "holds an episode's last observation"),
        (lambda: Simulator("NextStep", "last"), "gave a reward"),
        (lambda: Simulator("SameStep", flag=lambda x: x.astype(str)), "terminated is"),
        (lambda: gym.wrappers.vector.DictInfoToList(vector_of([Counter], "NextStep")), "a list"),
        (lambda: AsyncVectorEnv([Counter], shared_memory=False), "shared_memory"),
    ],
)
def test_row_41_a_convention_that_would_be_guessed_is_refused(build, message):
    vector = build()
    with pytest.raises((ConfigError, EnvError), match=message):
        play(make_env(vector), 6)
    vector.close()


def test_row_42_a_mission_in_words_is_told_the_wrapper_that_drops_it():
    class Mission(Counter):
        def __init__(self):
            super().__init__()
            parts = {"grid": self.observation_space, "mission": gym.spaces.Text(9)}
            self.observation_space = gym.spaces.Dict(parts)

        def observe(self):
            return {"grid": super().observe(), "mission": "go"}

    with pytest.raises(ConfigError, match="mission") as caught:
        make_env(Mission)
    wrapper = str(caught.value).split('"')[1]
    assert make_env(Mission, wrappers=[wrapper]).obs == {"grid": 0}
