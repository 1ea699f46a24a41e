"""`EnvManager.set_parameters`."""

import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rlweave.envs import make_env
from rlweave.framework import ConfigError, EnvError, RlweaveWarning
from rlweave.framework.files import read_file, write_file
from tests.envs.designed import Lever
from tests.envs.windy import Windy
from tests.runs import differences

ONES = np.ones((2, 1), np.float32)
KINDS = {
    "separate": lambda: make_env(Windy, 2, wrappers=["TimeLimit(9)"]),
    "workers": lambda: make_env(Windy, 2, workers=1),
    "next step": lambda: make_env(SyncVectorEnv([Windy] * 2)),
    "same step": lambda: make_env(SyncVectorEnv([Windy] * 2, autoreset_mode="SameStep")),
    "async": lambda: make_env(AsyncVectorEnv([Windy] * 2)),
}


def play(env, steps):
    return [env.step(ONES).transition for _ in range(steps)]


@pytest.mark.filterwarnings("error::rlweave.framework.RlweaveWarning")  # an inexact resume
@pytest.mark.parametrize("kind", KINDS)
def test_changes_come_in_mid_episode_and_a_resume_repeats_them_there(kind, tmp_path):
    with KINDS[kind]() as env, KINDS[kind]() as other:
        with pytest.raises(
            EnvError, match="parameter 'wnid'; " + "did you mean 'wind'" * (kind != "async")
        ):
            env.set_parameters(start=50.0, wnid=2.0)
        (first,) = play(env, 1)
        assert first["next_obs"].max() < 2  # the other name was not set either
        env.set_parameters(wind=2.0)
        (second,) = play(env, 1)
        assert (second["reward"].tolist(), second["episode_step"].tolist()) == ([2, 2], [1, 1])
        early = env.state_dict()
        play(env, 5)  # into the next episode
        env.set_parameters(wind=np.float64(3), start=100.0)  # which this start must not reach
        play(env, 1)
        env.set_parameters(wind=4.0)
        write_file(tmp_path / "state.pt", "checkpoint", env.state_dict())
        other.load_state_dict(read_file(tmp_path / "state.pt", "checkpoint"))
        assert differences(other.state_dict(), env.state_dict()) == []
        assert differences(later := play(env, 6), play(other, 6)) == []
        assert later[0]["reward"].tolist() == [4, 4]
        assert later[-1]["next_obs"].min() > 100

        env.load_state_dict(early)  # what was set since is put back
        assert play(env, 6)[-1]["next_obs"].max() < 20


@pytest.mark.filterwarnings("error::rlweave.framework.RlweaveWarning")
def test_a_native_vector_has_parameters_of_its_own():
    push = np.ones(2, int)
    env, other = (make_env("CartPole-v1", 2, vector="native") for _ in range(2))
    env.step(push)
    env.set_parameters(force_mag=0.0)
    other.load_state_dict(env.state_dict())
    before = env.obs[:, 1]
    for each in (env, other):
        assert np.allclose(each.step(push).transition["next_obs"][:, 1], before, atol=0.01)


def test_parameters_outlast_an_inexact_resume():
    env, other = (make_env(Windy, 2, replay_limit=2) for _ in range(2))
    play(env, 3)
    env.set_parameters(wind=2.0)
    with pytest.warns(RlweaveWarning, match="not exact"):
        other.load_state_dict(env.state_dict())
    assert play(other, 1)[0]["reward"].tolist() == [2, 2]


def test_a_replaced_worker_has_them():
    with make_env(Windy, 2, workers=1, restart=True) as env:
        env.set_parameters(wind=3.0, is_fragile=True)
        with pytest.warns(RlweaveWarning, match="restarting its worker"):
            env.step(-ONES)
        assert play(env, 1)[0]["reward"].tolist() == [3, 3]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"step": 1}, "step is a method"),
        ({"__class__": 1}, "name a public attribute"),
        ({"wind": print}, "not saved with a run"),
    ],
)
def test_only_public_attributes_take_only_plain_data(values, message):
    with make_env(Windy) as env:
        with pytest.raises((ConfigError, EnvError), match=message):
            env.set_parameters(**values)
        with pytest.raises((ConfigError, EnvError), match=message):
            env.load_state_dict(env.state_dict() | {"parameters": values})


def test_configure_is_refused_when_it_lets_no_episode_finish():
    with make_env(Lever, 2, wrappers=["TimeLimit(3)"]) as env:
        for steps in [3] * 6 + [1] * 5:
            env.configure("scale", 2)
            play(env, steps)
        with pytest.raises(ConfigError, match=r"5 times with none finished.*set_parameters"):
            env.configure("scale", 2)
