"""Absurd numbers of environments, their start-up, and failures that must not look like success."""

import cProfile
import pstats
import signal
import sys
import time

import pytest

from rlweave.envs import make_env
from rlweave.framework.errors import ConfigError, EnvError
from tests.capped import assert_refused
from tests.envs.samples import Counter, play, vector_of

SETUP = """
import numpy as np
from rlweave.envs import make_env
from rlweave.middleware import evaluator, remote_evaluator
from rlweave.testing import FakePolicy
from tests.envs.samples import Counter
class Heavy(Counter):
    def __init__(self):
        super().__init__()
        self.level = np.ones(1 << 20)
"""


def test_row_45_absurd_numbers_of_environments_workers_and_episodes_are_refused():
    envs, episodes = "limit.*num_envs", "limit.*episodes"
    assert_refused(
        {
            "make_env(Heavy, 10_000)": envs,
            "np.ones(1 << 27); make_env(Heavy, 2_000)": "at least",  # after a peak of 1 GiB
            "make_env('CartPole-v1', 10**9)": envs,
            "make_env('CartPole-v1', 10**30, vector='native')": envs,
            "make_env('CartPole-v1', 10**9, vector='envpool')": envs,
            "make_env('ALE/Pong-v5', 10**4, vector='native')": envs,
            "make_env(Counter, 10**4, workers=10**4)": "limit.*workers",
            "evaluator(FakePolicy(), make_env(Counter), episodes=10**12)": episodes,
            "remote_evaluator(FakePolicy(), make_env, iterations=1, episodes=10**12)": episodes,
            "cli('train ppo --env CartPole-v1 --num-envs 1e9')": envs,
            "cli('train ppo --env CartPole-v1 --eval-episodes 1e12')": episodes,
        },
        SETUP,
    )


@pytest.mark.parametrize(
    "build",
    [lambda n: make_env(Counter, n), lambda n: make_env(vector_of([Counter] * n, "SameStep"))],
)
def test_row_46_the_calls_that_start_and_step_environments_grow_in_proportion(build):
    def calls(count):
        with cProfile.Profile() as profile, build(count) as env:
            play(env, 3, ["t"])
        return pstats.Stats(profile).total_calls

    assert calls(320) <= 8 * calls(40)


def failing_in(method, action):
    def fail(*_, **__):
        action()

    return type("Failing", (Counter,), {method: fail})


@pytest.mark.parametrize("method", ["__init__", "reset", "step"])
@pytest.mark.parametrize("code", [None, 0, "done"])
def test_row_47_an_environment_that_exits_is_an_error(method, code):
    kind = failing_in(method, lambda: sys.exit(code))
    with pytest.raises(EnvError, match=r"environment 0 .*SystemExit"):
        play(make_env(kind), 1)
    if method != "__init__":
        with pytest.raises(EnvError, match="SystemExit"):
            play(make_env(vector_of([kind], "NextStep")), 1)


def test_row_47_an_exit_in_close_or_on_import_does_not_end_the_program(tmp_path, monkeypatch):
    envs = [Counter(), failing_in("close", sys.exit)()]
    make_env(iter(envs).__next__, 2).close()
    assert envs[0].closed == 1
    (tmp_path / "quits.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match="cannot import 'quits'"):
        make_env("quits:Task-v0")
    with pytest.raises(ConfigError, match="cannot import the wrapper"):
        make_env(Counter, wrappers=["quits:Wrapper"])


def test_row_47_a_signals_exit_stays_one():
    with pytest.raises(SystemExit, match="143"):
        play(make_env(failing_in("step", lambda: sys.exit(128 + signal.SIGTERM))), 1)


@pytest.mark.parametrize("method", ["reset", "step"])
@pytest.mark.parametrize("is_vector", [False, True])
def test_row_47_a_timeout_holds_without_workers(method, is_vector):
    kind, handler = failing_in(method, lambda: time.sleep(60)), signal.getsignal(signal.SIGALRM)
    env = make_env(vector_of([kind], "NextStep") if is_vector else kind, timeout=0.2)
    with pytest.raises(EnvError, match=r"no answer in 0\.2 s"):
        play(env, 1)
    assert signal.getsignal(signal.SIGALRM) is handler
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)
