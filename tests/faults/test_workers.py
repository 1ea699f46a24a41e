"""Row 29: a failure is reported with its index and traceback, and no process is left behind."""

import os
import signal
import subprocess
import sys
import time
import traceback
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.wrappers import TransformAction

from rlweave import OnlineRLContext, Task
from rlweave.data import ReplayBuffer
from rlweave.envs import make_env
from rlweave.envs.gym import workers
from rlweave.framework.errors import EnvError, RlweaveWarning
from rlweave.middleware import collector
from rlweave.testing import FakePolicy
from tests.envs.failing import Failing
from tests.envs.samples import play


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def running(folder):
    pids = [path.stem for path in folder.glob("*.pid")]
    assert pids
    listing = subprocess.run(["ps", "-o", "stat=", "-p", ",".join(pids)], capture_output=True)
    return [state for state in listing.stdout.split() if not state.startswith(b"Z")]


def report(caught):
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("how", "count", "message"),
    [
        ("raise", 0, "could not be built.*the simulator broke"),
        ("raise", 2, "could not be built.*the simulator broke"),
        ("exit", 2, "exited with code 3"),
        ("hang", 1, "gave no answer"),
    ],
)
def test_row_29_failure_when_built(tmp_path, monkeypatch, how, count, message):
    if how == "hang":
        monkeypatch.setattr(workers, "_LEAST_BUILD_SECONDS", 1.5)
    with pytest.raises(EnvError, match=f"environment 1 {message}") as caught:
        make_env(partial(Failing, tmp_path, how, fails_at_build=2), 4, workers=count, timeout=1)
    assert how == "exit" or "in misbehave" in report(caught)
    if count:
        assert not running(tmp_path)
    else:
        assert (tmp_path / "closed").read_text() == "x"


@pytest.mark.parametrize(
    ("how", "count", "message"),
    [
        ("raise", 0, r"failed \(ValueError at failing.py:\d+\): the simulator broke"),
        ("raise", 2, r"failed \(ValueError at failing.py:\d+\): the simulator broke"),
        ("sys.exit", 2, r"failed: SystemExit\(4\)"),
        ("exit", 2, "exited with code 3"),
        ("segfault", 2, r"exited with code -11 \(Segmentation fault"),
        ("hang", 2, "gave no answer in 1.5 s"),
    ],
)
def test_row_29_failure_in_a_step(tmp_path, how, count, message):
    factory = partial(Failing, tmp_path, how, simulator=True)
    with (
        pytest.raises(EnvError, match=f"environment 3 {message}") as caught,
        make_env(factory, 4, workers=count, timeout=1.5 if how == "hang" else 30) as env,
    ):
        env.step(np.array([0, 0, 0, 1]))
    assert how == "exit" or "in misbehave" in report(caught)
    wait_for(lambda: len(running(tmp_path)) == (0 if count else 1))  # 1 is this process


def test_row_29_no_stale_reply_is_read_after_a_failure(tmp_path):
    with make_env(partial(Failing, tmp_path), 2, workers=2) as env:
        with pytest.raises(EnvError, match="environment 0 failed"):
            env.step(np.array([1, 0]))
        with pytest.raises(EnvError, match="build a new manager"):
            env.step(np.array([0, 0]))


def test_row_29_the_parent_raises_and_closes_twice(tmp_path):
    env = make_env(partial(Failing, tmp_path, simulator=True), 3, workers=2)
    assert len(running(tmp_path)) == 5
    with pytest.raises(ZeroDivisionError), Task(OnlineRLContext()) as task:
        task.use(collector(FakePolicy(), env, steps=2), lambda ctx: 1 / 0)
        task.run(max_iterations=1)
    assert not running(tmp_path)
    env.close()
    assert (tmp_path / "closed").read_text() == "xxx"


PARENT = """
import signal, sys
from rlweave.envs import make_env
from tests.envs.failing import Failing

signal.signal(signal.SIGINT, signal.default_int_handler)
folder = sys.argv[1]
env = make_env(lambda: Failing(folder, "hang", simulator=True), 2, workers=2)
env.step([0, 1])
"""


@contextmanager
def hanging_parent(folder):
    command, root = [sys.executable, "-c", PARENT, folder], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stderr=subprocess.PIPE, process_group=0) as parent:
        try:
            wait_for((folder / "misbehaving").exists)
            assert len(running(folder)) == 4
            yield parent
        finally:
            parent.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl_c", "kill"])
def test_row_29_the_parent_is_stopped_while_a_worker_hangs(tmp_path, number):
    with hanging_parent(tmp_path) as parent:
        os.killpg(parent.pid, number)  # as a terminal does
        errors = parent.communicate(timeout=30)[1].decode()
    assert parent.returncode == -number
    assert errors.count("Traceback") == (number == signal.SIGINT)  # none from a worker
    wait_for(lambda: not running(tmp_path))


def test_row_29_workers_outlive_a_signal_to_the_whole_job(tmp_path):
    with make_env(partial(Failing, tmp_path), workers=1) as env:
        (path,) = tmp_path.glob("*.pid")
        os.kill(int(path.stem), signal.SIGTERM)
        assert env.step(np.zeros(1)).transition["next_obs"] == 1


def failing_at(*calls):
    """Middleware that makes the last environment fail at these steps."""
    seen = []

    def sabotage(ctx):
        ctx.action[-1] = len(seen) in calls
        seen.append(None)

    return sabotage


@pytest.mark.parametrize("how", ["raise", "segfault", "hang"])
def test_row_29_a_restart_truncates_the_episode(tmp_path, how):
    ctx, timeout = OnlineRLContext(), 1.5 if how == "hang" else 30
    factory = partial(Failing, tmp_path, how)
    with (
        make_env(factory, 2, workers=2, restart=True, timeout=timeout) as env,
        pytest.warns(RlweaveWarning, match=r"(?s)environment 1 .*restarting.*misbehave"),
    ):
        collector(FakePolicy(), env, steps=6, before_step=failing_at(2))(ctx)
    data = ctx.trajectories
    assert data["next_obs"][:, 0, 0].tolist() == [1, 2, 3, 1, 2, 3]
    assert data["valid"][:, 1].tolist() == [1, 1, 0, 1, 1, 1]
    assert data["truncated"][:, 1].tolist() == [0, 0, 1, 0, 0, 0]
    assert data["terminated"][:, 1].tolist() == [0, 0, 0, 0, 0, 1]
    assert (ctx.env_step, ctx.env_episode) == (11, 4)
    buffer = ReplayBuffer(20, n_step=3)
    buffer.push(data)
    assert buffer[[1, 3]]["reward"].tolist() == [[1, 2, 0], [2, 0, 0]]
    assert buffer[[1, 3]]["next_obs"].tolist() == [[2], [2]]
    assert not running(tmp_path)


def test_row_29_a_restart_while_collecting_whole_episodes(tmp_path):
    ctx = OnlineRLContext()
    with (
        make_env(partial(Failing, tmp_path), workers=1, restart=True) as env,
        pytest.warns(RlweaveWarning, match="restarting"),
    ):
        # The second failure cuts an episode that has no step yet.
        collector(FakePolicy(), env, episodes=2, before_step=failing_at(2, 3))(ctx)
    assert [x["reward"].tolist() for x in ctx.episodes] == [[1, 2], [1, 2, 3]]
    assert [x["truncated"].tolist() for x in ctx.episodes] == [[0, 1], [0, 0, 0]]
    assert (ctx.env_step, ctx.env_episode) == (5, 2)


def test_row_29_a_run_with_a_restart_resumes_exactly(tmp_path):
    def fragile(env):  # CartPole asserts that its action is 0 or 1
        return TransformAction(env, lambda action: 7 if broken.exists() else action, None)

    def build(**options):
        return make_env("CartPole-v1", 2, wrappers=[fragile], **options)

    broken = tmp_path / "broken"
    with build(workers=1, restart=True) as env, build() as other:
        play(env, 3)
        broken.touch()
        with pytest.warns(RlweaveWarning, match="restarting"):
            play(env, 1)
        broken.unlink()
        play(env, 3)
        other.load_state_dict(env.state_dict())
        np.testing.assert_equal(play(other, 40), play(env, 40))


def test_row_29_restarts_end_when_every_step_fails(tmp_path):
    with make_env(partial(Failing, tmp_path), workers=1, restart=True) as env:
        with pytest.warns(RlweaveWarning, match="restarting"):
            assert [env.step(np.ones(1)).count for _ in range(3)] == [0, 0, 0]
        with pytest.raises(EnvError, match="the simulator broke"):
            env.step(np.ones(1))
    assert not running(tmp_path)
