import json

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

from rlweave import Task
from rlweave.data import ReplayBuffer
from rlweave.envs import make_env
from rlweave.envs.design import WithDesign
from rlweave.framework import CheckpointError, ConfigError, WiringError
from rlweave.middleware import checkpointer
from rlweave.middleware.methods.design import (
    DesignContext,
    design_lister,
    design_optimizer,
    design_recorder,
    design_sampler,
    design_setter,
)
from rlweave.policies import PPOPolicy, SACPolicy
from rlweave.testing import check_middleware
from tests.envs.designed import Lever

SPACE = Box(np.float32([0, 10]), np.float32([1, 20]))
SPACES = Box(-99.0, 99.0, (3,)), Box(-1.0, 1.0, (1,))


def proposal(step, **fields):
    return check_middleware(step, DesignContext(), **fields).proposal


def test_the_lister_follows_the_records_and_checks_its_designs_at_once():
    step = design_lister(SPACE, [(0, 10), (1, 15)])
    found = [proposal(step, designs=[{}] * count) for count in range(3)]
    assert found == [("fixed", [0, 10]), ("fixed", [1, 15]), ("fixed", [0, 10])]
    with pytest.raises(ConfigError, match=r"\(1, 21\) is not a design"):
        design_lister(SPACE, [(0, 10), (1, 21)])
    with pytest.raises(ConfigError, match="at least one"):
        design_lister(SPACE, [])


def test_the_sampler_covers_the_space():
    step, ctx, drawn = design_sampler(SPACE), DesignContext(), []
    for _ in range(2_000):
        step(ctx)
        drawn.append(ctx.proposal[1])
    quartiles = np.quantile((drawn - SPACE.low) / [1, 10], [0, 0.25, 0.5, 0.75, 1], axis=0)
    assert pytest.approx(np.array([[0, 0.25, 0.5, 0.75, 1]] * 2), abs=0.04) == quartiles.T
    assert proposal(design_sampler(SPACE)) == ("random", drawn[0])
    assert proposal(design_sampler(SPACE, seed=1))[1] != drawn[0]


class Bowl(nn.Module):
    """A critic of rows [s, ξ₀, ξ₁, a] that is highest at ξ = (s, -0.2), as observed."""

    def __init__(self):
        super().__init__()
        self.top = nn.Parameter(torch.tensor([5.0]))

    def forward(self, x):
        return self.top - (x[:, 1:2] - x[:, :1]) ** 2 - (x[:, 2:3] + 0.2) ** 2


@pytest.mark.filterwarnings("ignore:the second critic")
def test_the_optimizer_finds_the_top_of_the_critic_over_the_first_states():
    policy, states = SACPolicy(*SPACES, critic=Bowl(), hidden_sizes=(4,)), ReplayBuffer(9)
    states.push({"obs": np.float32([[0.2, 1, 1], [0.4, 1, 1]])})
    step = design_optimizer(SPACE, policy, states, states=200, particles=30, rounds=60)
    ctx = check_middleware(step, DesignContext())
    assert ctx.proposal == ("optimized", pytest.approx([0.65, 14], abs=0.03))
    assert ctx.metrics.summary()["design/predicted_value"].mean == pytest.approx(4.99, abs=0.002)
    with pytest.raises(ConfigError, match="needs SAC or TD3"):
        design_optimizer(SPACE, PPOPolicy(*SPACES, hidden_sizes=(4,)), states)
    with pytest.raises(ConfigError, match="did you mean 'particles'"):
        design_optimizer(SPACE, policy, states, particle=3)


def test_the_setter_changes_every_manager():
    envs = [make_env(Lever, count, wrappers=[WithDesign]) for count in (1, 2)]
    step = design_setter(*envs)
    ctx = check_middleware(step, DesignContext(), proposal=("mine", np.array([4.0])))
    assert (ctx.design, ctx.design_kind) == ([4.0], "mine")
    assert [env.obs[:, -1].tolist() for env in envs] == [[1], [1, 1]]
    assert check_middleware(step, ctx, proposal=None).design == [4.0]
    with pytest.raises(WiringError, match="add design_lister"):
        Task(DesignContext()).use(step).check()


def records(folder):
    return [*map(json.loads, (folder / "designs.jsonl").read_text().splitlines())]


def test_the_recorder_writes_the_design_with_its_return(tmp_path):
    fields = {"design": [0.5], "design_kind": "random", "env_step": 7}
    step = design_recorder(tmp_path)
    assert check_middleware(step, DesignContext(), **fields).designs == []  # not evaluated
    assert not list(tmp_path.iterdir())
    ctx = check_middleware(step, DesignContext(), eval_value=2.0, **fields)
    expected = {"number": 1, "kind": "random", "design": [0.5], "return": 2.0, "env_step": 7}
    assert records(tmp_path) == ctx.designs == [expected]
    assert ctx.metrics.summary()["design/random_return"].mean == 2


def recording(folder, score=1.0, **options):
    def evaluate(ctx):
        ctx.design, ctx.design_kind, ctx.eval_value = [0.5], "fixed", score * ctx.iteration

    return Task(DesignContext()).use(evaluate, design_recorder(folder, **options))


@pytest.mark.parametrize("saved_at", [0, 2])
def test_a_resume_drops_the_records_that_came_after_its_save(tmp_path, saved_at):
    task = recording(tmp_path)
    task.run(max_iterations=saved_at)
    state = task.state_dict()
    task.run(max_iterations=4)
    whole, again = records(tmp_path), recording(tmp_path)
    again.load_state_dict(state)
    again.run(max_iterations=saved_at)
    assert records(tmp_path) == whole[:saved_at]
    again.run(max_iterations=4)
    assert records(tmp_path) == whole


def test_another_runs_records_are_replaced_only_when_asked(tmp_path):
    recording(tmp_path).use(checkpointer(tmp_path)).run(max_iterations=3)
    before, other = records(tmp_path), recording(tmp_path / "other", score=-1.0)
    other.run(max_iterations=2)
    resumed = recording(tmp_path)
    resumed.load_state_dict(other.state_dict())
    half_asked = recording(tmp_path, overwrite=True).use(checkpointer(tmp_path))
    for task in (recording(tmp_path), resumed, half_asked):
        with pytest.raises(CheckpointError, match="holds another run"):
            task.run(max_iterations=5)
    assert records(tmp_path) == before
    recording(tmp_path, overwrite=True).run(max_iterations=1)
    assert len(records(tmp_path)) == 1
