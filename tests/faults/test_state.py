"""Rows 62 and 63: state comes back the same or is refused at once, and jobs restart."""

import os
import random
import signal
import warnings
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from rlweave import OnlineRLContext, Task, load_policy, middleware
from rlweave.envs import make_env
from rlweave.framework import CheckpointError, Record, RlweaveWarning
from rlweave.framework.batch import as_arrays
from rlweave.middleware import checkpointer, collector, epochs, gae_estimator, trainer
from rlweave.policies import PPOPolicy
from rlweave.recipes import load_config, preset_config, save_config
from tests.cli.conftest import TINY_PPO, cli  # noqa: F401
from tests.runs import assert_same_run, differences

# ruff: noqa: F811


def pipeline(folder, record=None, step=lambda ctx: None, env="CartPole-v1", **how):
    env = make_env(env, **how)
    policy = PPOPolicy(env.observation_space, env.action_space, hidden_sizes=(4,))
    own = middleware(uses={"own": record})(lambda ctx: step(ctx))
    task = Task(OnlineRLContext()).use(collector(policy, env, steps=7), gae_estimator(policy))
    return task.use(epochs(trainer(policy), batch_size=8), own, checkpointer(folder))


@pytest.mark.parametrize(
    "value",
    [
        {(1, 2), "a"},
        frozenset([3]),
        deque([1.5, [2]], maxlen=3),
        Counter("abb"),
        OrderedDict(b=1, a={2}),
        defaultdict(list, {(0, 1): [deque()]}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_row_62_pythons_containers_come_back_the_same(value, tmp_path):
    pipeline(tmp_path, Record(value=value)).run(max_iterations=1)
    pipeline(tmp_path, record := Record(value=None)).resume(tmp_path)
    assert type(record.value) is type(value) and record.value == value
    for name in ("maxlen", "default_factory"):
        assert getattr(record.value, name, None) == getattr(value, name, None)


@pytest.mark.parametrize(
    "value", [object(), [Path()], namedtuple("Pair", "a b")(1, 2), defaultdict(lambda: 1)]
)
def test_row_62_what_cannot_is_refused_in_the_first_iteration(value, tmp_path):
    task = pipeline(tmp_path, Record(value=value))
    with pytest.raises(CheckpointError, match=r"own\['value'\]"):
        task.run(max_iterations=20)
    assert task.ctx.iteration == 1


@pytest.mark.parametrize("fault", ["state", "middleware"])
def test_row_62_a_trained_policy_is_saved_whatever_else_fails(fault, tmp_path):
    def spoil(ctx):
        if ctx.iteration == 3:
            record.value = object() if fault == "state" else 1 / 0

    task = pipeline(tmp_path, record := Record(value=0), spoil)
    with pytest.raises((CheckpointError, ZeroDivisionError)) as caught:
        task.run(max_iterations=5)
    assert str(file := tmp_path / "policies" / "rescued.pt") in caught.value.__notes__[0]
    assert not differences(load_policy(file).weights(), task.objects["policy"].weights())
    with pytest.raises(CheckpointError, match=r"left .*rescued\.pt"):
        load_policy(tmp_path)


def test_row_62_a_users_own_keys_and_values_come_back_from_the_config(tmp_path):
    keywords = {"a-b": (3, 3), "ids": {1: "x"}, "mode": "None", "none": None, "top": (0, -np.inf)}
    tables = {"groups": {"red-team": "r-*"}, "policy": {"read_as": {"obs.wrist-cam": "picture"}}}
    config = preset_config("ppo", "CartPole-v1").merged({"env_kwargs": keywords, **tables})
    save_config(config, file := tmp_path / "config.toml")
    assert load_config(file) == config
    file.write_text('recipe = "ppo"\nenv = "A-v0"\nnum-envs = 3\n[policy]\nclip-range = 0.5')
    assert (load_config(file).num_envs, load_config(file).policy.clip_range) == (3, 0.5)


class Drawing(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

    def __init__(self, draw=None, after=0):
        self.draw, self.after = draw, after

    def reset(self, seed=None, options=None):
        self.time = 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.time += 1
        is_last = self.time == 5 + self.after
        return np.zeros(1, "f"), float(self.draw(self)) if is_last else 0.0, is_last, False, {}


GLOBAL = [lambda env: random.random(), lambda env: np.random.rand(), lambda env: torch.rand(())]


@pytest.mark.parametrize(
    "kind", ["separate", "vector", pytest.param("workers", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("draw", GLOBAL)
def test_row_62_global_draws_in_a_step_are_seeded_and_resume_exactly(draw, kind, tmp_path):
    def rewards(*stops):
        for stop in stops:
            env = lambda: Drawing(draw)  # noqa: E731
            env = gym.vector.SyncVectorEnv([env] * 6) if kind == "vector" else env
            folder, workers = tmp_path / str(stops), int(kind == "workers")
            with pipeline(folder, env=env, num_envs=6, workers=workers) as task:
                ctx = task.resume(folder, missing_ok=True).run(max_iterations=stop)
        return as_arrays(ctx.trajectories)["reward"]

    with warnings.catch_warnings(action="error", category=RlweaveWarning):
        whole, cut = rewards(4), rewards(2, 4)
    assert np.array_equal(whole, cut) and len(np.unique(whole)) > 6


def test_row_62_draws_that_begin_late_are_noticed_and_then_seeded():
    env = make_env(lambda: Drawing(GLOBAL[0], after=295))
    with pytest.warns(RlweaveWarning, match="has begun to draw from a global"):
        for _ in range(600):
            env.step(np.zeros(1, int))
    before = random.getstate()
    assert sum(env.step(np.zeros(1, int)).transition["reward"][0] for _ in range(300)) > 0
    assert random.getstate() == before


def count(env):
    env.episodes += 1
    return env.episodes


@pytest.mark.parametrize(
    ("name", "first", "draw"),
    [
        ("episodes", int, count),
        ("seen", list, lambda env: env.seen.append(1) or len(env.seen)),
        ("rng", lambda: np.random.default_rng(0), lambda env: env.rng.random()),
    ],
)
def test_row_62_state_that_outlasts_an_episode_is_noticed(name, first, draw, tmp_path):
    def factory():
        setattr(env := Drawing(draw), name, first())
        return env

    pipeline(tmp_path, env=factory).run(max_iterations=1)
    with pytest.warns(RlweaveWarning, match=f"may not be exact: Drawing.{name} has not come back"):
        pipeline(tmp_path, env=factory).resume(tmp_path)


@pytest.mark.parametrize(
    ("number", "has_launcher"),
    [(signal.SIGTERM, False), (signal.SIGTERM, True), (signal.SIGINT, True)],
)
def test_row_63_a_signal_that_comes_twice_still_saves(number, has_launcher, tmp_path, monkeypatch):
    if has_launcher:
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    else:
        monkeypatch.setattr("time.monotonic", lambda: 0.0)
    task = pipeline(tmp_path, step=lambda ctx: [os.kill(os.getpid(), number) for _ in range(2)])
    with pytest.raises((SystemExit, KeyboardInterrupt)):
        task.run(max_iterations=5)
    assert pipeline(tmp_path).resume(tmp_path).ctx.iteration == 1


def failing_late(method):
    return lambda policy, *inputs: 1 / (policy.progress.updates < 4) and method(policy, *inputs)


@pytest.mark.parametrize("how", ["SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT", "--resume"])
@pytest.mark.parametrize("flags", [(), ("--run-dir", "runs/job", "--overwrite")])
def test_row_63_one_command_line_starts_a_job_and_restarts_it(cli, how, flags, monkeypatch):
    command = "train", *TINY_PPO, "--checkpoint-env-steps", 32
    cli(*command, "--run-dir", "whole")
    command = *command, *flags, *[how] * how.startswith("--")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(PPOPolicy, "observe", failing_late(PPOPolicy.observe))
        cli(*command)
    run_id = next(Path("runs").glob("*/run-id.txt")).read_text()
    monkeypatch.setenv(how.lstrip("-"), "1")
    cli(*command)
    (folder,) = Path("runs").iterdir()
    assert (folder / "run-id.txt").read_text() == run_id
    assert_same_run(Path("whole"), folder)
    another = "train", *TINY_PPO, "--seed", 1, "--resume", "--run-dir", folder
    assert "already holds" in cli(*another, code=2).err


def test_row_62_what_a_constructor_draws_is_drawn_again():
    def goals(seed):
        return make_env(lambda: Drawing(after=random.random()), 6, seed=seed).call("after")

    assert goals(0) == goals(0) and len({*goals(0), *goals(1)}) == 12
