"""`EnvManager.call` and `configure`."""

import numpy as np
import pytest

from rlweave.envs import make_env
from rlweave.framework import ConfigError, EnvError, RlweaveWarning
from tests.envs.designed import Lever

ONES = np.ones((2, 1), np.float32)


def rewards(env, action=ONES):
    return env.step(action).transition["reward"].tolist()


@pytest.mark.parametrize("workers", [0, 2])
def test_calls_reach_every_environment_through_its_wrappers(workers):
    with make_env(Lever, 2, wrappers=["TimeLimit(5)"], workers=workers) as env:
        assert env.call("length") == [1, 1]
        first = env.obs.copy()
        assert rewards(env) == [1, 1]
        env.call("history")[0].append("only a copy")
        assert env.call("history") == [[], []]
        assert env.steps_taken == 2  # reading disturbs nothing

        env.configure("set_design", [3.0])
        assert not np.isin(env.obs, first).any()  # new episodes, with new seeds
        step = env.step(ONES).transition
        assert (step["reward"].tolist(), step["episode_step"].tolist()) == ([3, 3], [0, 0])

        for call, message in [
            (lambda: env.call("lenght"), "environment 0 failed in lenght: neither it nor"),
            (lambda: env.configure("length", 2), "no method"),
            (lambda: env.configure("set_design", [101]), r"ValueError at designed.py.*too long"),
        ]:
            with pytest.raises(EnvError, match=message):
                call()
        if workers:
            with pytest.raises(ConfigError, match="cannot be sent to a worker"):
                env.call("scale", lambda: 2)
        assert rewards(env) == [3, 3]  # refused calls leave it usable
        assert env.state_dict()["configured"] == {"set_design": ([3.0],)}
    with pytest.raises(EnvError, match="closed"):
        env.call("length")


@pytest.mark.filterwarnings("error")  # such as an inexact resume
@pytest.mark.parametrize("workers", [0, 1])
def test_the_configuration_is_in_place_before_actions_are_replayed(workers):
    with make_env(Lever, 2) as env, make_env(Lever, 2, workers=workers) as other:
        env.configure("scale", 7)
        env.configure("set_design", design := [3.0])
        env.configure("scale", 0.5)  # only the last counts, and it now comes second
        design[0] = 99.0
        for _ in range(3):
            env.step(ONES)
        other.load_state_dict(env.state_dict())
        assert rewards(env) == rewards(other) == [1.5, 1.5]
        assert np.array_equal(env.obs, other.obs)


def test_a_manager_with_no_episode_keeps_its_configuration():
    with make_env(Lever, 2) as env, make_env(Lever, 2) as other:
        env.configure("set_design", [2.0])
        env.forget()  # as the evaluator leaves it
        other.load_state_dict(env.state_dict())
        assert rewards(other) == [2, 2]


def test_a_replaced_worker_is_configured_again():
    with make_env(Lever, 2, workers=1, restart=True) as env:
        env.configure("set_design", [3.0])
        with pytest.warns(RlweaveWarning, match="restarting its worker"):
            env.step(-ONES)
        assert rewards(env) == [3, 3]


def test_a_vector_environment_refuses():
    with make_env("CartPole-v1", 2, vector="native") as env:
        for method in (env.call, env.configure):
            with pytest.raises(ConfigError, match="vector='separate'"):
                method("gravity")


def test_a_checkpoint_cannot_call_an_environments_internals():
    with make_env("CartPole-v1") as env:
        state = env.state_dict() | {"configured": {"__setattr__": ("step", 1)}}
        with pytest.raises(ConfigError, match="__setattr__ cannot configure"):
            env.load_state_dict(state)
