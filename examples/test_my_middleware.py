"""Unit tests of a middleware of your own. Run them with `pytest examples/test_my_middleware.py`."""

import pytest
import torch

from rlweave import OnlineRLContext, Task
from rlweave.envs import make_env
from rlweave.framework import WiringError, as_batch
from rlweave.middleware import collector, middleware
from rlweave.testing import FakePolicy, ScriptedEnv, run_middleware


def fall_penalty(size):
    """Take `size` from the reward of a step that terminates. A time limit is no fall."""

    @middleware(reads="trajectories", writes="trajectories.reward")
    def fall_penalty(ctx):
        if (data := ctx.trajectories) is not None:
            data.reward = data.reward - size * data.terminated

    return fall_penalty


def test_on_a_bare_context():
    data = as_batch({"reward": torch.ones(1, 2), "terminated": torch.tensor([[False, True]])})
    ctx = run_middleware(fall_penalty(10), trajectories=data)
    assert ctx.trajectories.reward.tolist() == [[1, -9]]


def test_behind_a_collector():
    for truncated, expected in ((False, [1, -8, 1]), (True, [1, 2, 1])):
        env = make_env(ScriptedEnv, env_kwargs={"rewards": [1, 2], "truncated": truncated})
        ctx = run_middleware(collector(FakePolicy(), env, steps=3), then=fall_penalty(10))
        assert ctx.trajectories.reward[:, 0].tolist() == expected


def test_it_needs_a_collector():
    with pytest.raises(WiringError, match="add collector"):
        Task(OnlineRLContext()).use(fall_penalty(10)).check()
