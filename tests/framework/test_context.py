from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlweave import Context, OfflineRLContext, OnlineRLContext, Task, transient
from rlweave.framework import ConfigError, Metrics, WiringError
from tests.framework.helpers import declared, run


@dataclass(slots=True)
class Slotted(OnlineRLContext):
    designs: list = field(default_factory=list)
    _secret: int = 0
    bonus: float | None = transient()
    notes: list = transient(list)


@dataclass
class Unslotted(OnlineRLContext):
    designs: int = 0


@pytest.mark.parametrize("kind", [Context, OnlineRLContext, OfflineRLContext, Slotted, Unslotted])
def test_a_misspelt_field_raises(kind):
    with pytest.raises(AttributeError, match="iteratoin"):
        kind().iteratoin = 1


def test_which_fields_are_kept_and_which_are_reset():
    kept = ("iteration", "env_step", "env_episode", "train_iter", "best_eval_value")
    cleared = ("obs", "action", "inference_output", "trajectories", "episodes")
    cleared += ("train_data", "train_output", "eval_value", "eval_output")
    emptied = ("collect_kwargs", "train_kwargs")
    ctx = OnlineRLContext(**dict.fromkeys(kept + cleared + emptied, 7))
    ctx.metrics.add("x", 1)
    ctx.reset()
    values = [getattr(ctx, name) for name in kept + cleared + emptied]
    assert values == [7] * 5 + [None] * 9 + [{}] * 2
    assert "x" in ctx.metrics


def test_a_subclass_adds_kept_and_transient_fields():
    def step(ctx):
        assert (ctx.bonus, ctx.notes) == (None, [])
        ctx.bonus, ctx._secret = 1.0, 5
        ctx.notes.append("note")
        ctx.designs.append(ctx.iteration)

    task, other = Task(Slotted()).use(step), Task(Slotted())
    task.run(max_iterations=2)
    other.load_state_dict(task.state_dict())
    assert (other.ctx.designs, other.ctx._secret, other.ctx.bonus) == ([0, 1], 5, None)


def test_a_subclass_field_takes_part_in_the_wiring_check():
    with pytest.raises(WiringError, match="declares writes='bonus'"):
        run(declared("reader", reads=("designs", "notes", "bonus")), ctx=Slotted())


def test_a_subclass_that_is_no_dataclass_is_told_so():
    class Forgot(OnlineRLContext):
        designs: int = 0

    with pytest.raises(WiringError, match="decorate it with @dataclass"):
        run(lambda ctx: None, ctx=Forgot())


@given(st.lists(st.floats(-1e6, 1e6), min_size=1))
def test_metrics_agree_with_numpy(values):
    metrics = Metrics()
    for value in values:
        metrics.add("x", value)
    expected = len(values), np.mean(values), np.std(values), min(values), max(values)
    assert metrics.drain()["x"] == pytest.approx(expected, abs=1e-6)
    assert metrics.drain() == {}


def test_metrics_take_any_kind_of_number():
    metrics = Metrics()
    tensor = torch.tensor([[5.0], [6.0]], requires_grad=True)
    for value in (True, 2, np.float32(3), np.array(4), tensor, [7, np.int64(8)], np.zeros(0)):
        metrics.add("x", value)
    assert metrics.summary()["x"][:2] == (8, 4.5)
    for value in ("3", None):
        with pytest.raises(ConfigError, match="the metric 'x' takes numbers"):
            metrics.add("x", value)


def test_metrics_stay_bounded_without_a_logger():
    def size(iterations):
        ctx = run(lambda ctx: ctx.metrics.add("x", ctx.iteration), iterations=iterations)
        return np.size(ctx.metrics.state_dict()["x"])

    assert size(2000) == size(1)


def test_arrays_become_tensors_when_they_are_read_and_share_their_memory():
    ctx, given = OnlineRLContext(), np.zeros(2, np.float32)
    ctx.action, ctx.obs = given, {"arm": {"angle": given}}
    assert ctx.arrays("action") is given
    assert ctx.arrays("trajectories") is None
    ctx.action[0] = 1
    ctx.obs.speed = ctx.obs.arm.angle + 1
    assert given.tolist() == [1, 0]
    assert ctx.arrays("obs")["speed"].tolist() == [2, 1]
