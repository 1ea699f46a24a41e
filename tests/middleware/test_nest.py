import pytest
import torch

from rlweave import OfflineRLContext, OnlineRLContext, Task, repeat
from rlweave.data import ReplayBuffer
from rlweave.envs import make_env
from rlweave.framework import ConfigError, EnvError, WiringError
from rlweave.middleware import collector, data_fetcher, subtask, trainer
from rlweave.testing import FakePolicy, ScriptedEnv, check_middleware


def offline(learner):
    buffer = ReplayBuffer(4)
    buffer.push({"reward": torch.ones(4)})
    return Task(OfflineRLContext()).use(repeat(data_fetcher(buffer, 2), trainer(learner), times=3))


def test_it_counts_apart_and_reports_here():
    inner = offline(FakePolicy())
    ctx = check_middleware(subtask(inner))
    assert (ctx.train_iter, ctx.train_data, inner.ctx.train_iter) == (0, None, 3)
    assert ctx.metrics.summary()["train/loss"].mean == 2
    assert not inner.ctx.metrics


def test_its_state_is_a_part_of_the_outer_run():
    learners = FakePolicy(), FakePolicy()
    first, second = (Task(OnlineRLContext()).use(subtask(offline(x), name="in")) for x in learners)
    first.run(max_iterations=2)
    second.load_state_dict(first.state_dict())
    second.run(max_iterations=3)
    assert learners[1].updates == second.objects["in"].ctx.train_iter == 9
    assert "subtask(OfflineRLContext: data_fetcher, trainer)" in second.describe()


def test_it_is_closed_with_the_outer_task():
    env = make_env(ScriptedEnv)
    inner = Task(OnlineRLContext()).use(collector(FakePolicy(), env, steps=1))
    with Task(OnlineRLContext()).use(subtask(inner)) as outer:
        outer.run(max_iterations=2)
    assert inner.ctx.env_step == 2
    with pytest.raises(EnvError, match="closed"):
        env.reset()


def test_its_wiring_is_checked_before_anything_runs():
    with pytest.raises(WiringError, match="add data_fetcher"):
        subtask(Task(OfflineRLContext()).use(trainer(FakePolicy())))
    with pytest.raises(ConfigError, match="takes a Task"):
        subtask(trainer(FakePolicy()))
