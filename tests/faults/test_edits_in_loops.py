"""Faults 49 and 50, inside loops: an edit holds at once, though stock loops look only once."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rlweave import OnlineRLContext, Task, repeat
from rlweave.data import ReplayBuffer
from rlweave.framework import middleware
from rlweave.middleware import collector, data_fetcher, data_pusher, epochs, gae_estimator, trainer
from rlweave.policies.watch import Watch
from tests.faults.modules import compiled_kinds, encoder_with, env_of, make, plain_actions
from tests.faults.test_plain_torch import CHANGES
from tests.policies.cases import NEEDS_ACCEL

EDITS = ["hook", "swapped layer", "new parameter", "attribute"]


def on_third_call(change, policy, encoder):
    calls = []

    def edit(ctx):
        calls.append(1)
        if len(calls) == 3:
            CHANGES[change](policy, encoder)

    return edit


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("place", ["before_step", "after_step"])
@pytest.mark.parametrize("declare", [lambda x: x, middleware(reads="obs")])
def test_an_edit_inside_collector_holds_for_the_next_action(change, place, declare):
    policy = make("sac", encoder := encoder_with(nn.LeakyReLU()))
    edit, seen = declare(on_third_call(change, policy, encoder)), []

    @middleware(reads=("obs", "action"), may_edit=False)
    def compare(ctx):
        seen.append(plain_actions(policy, ctx.obs))
        assert_close(ctx.action, seen[-1])

    steps = {"before_step": [compare], "after_step": []}
    steps[place].append(edit)
    ctx = OnlineRLContext(collect_kwargs={"deterministic": True})
    collector(policy, env_of("sac"), steps=6, **steps)(ctx)
    assert len(seen) == 6


def trained(name, change, *, one_by_one=False, **options):
    """Six updates in one loop, with an edit after the third. `one_by_one` forces a look at each."""
    policy = make(name, encoder := encoder_with(nn.LeakyReLU()), **options)
    steps = [trainer(policy), *([on_third_call(change, policy, encoder)] if change else [])]
    steps += [lambda ctx: policy._structure.expire()] * one_by_one
    if name == "ppo":
        learning = [gae_estimator(policy), epochs(*steps, times=3, batch_size=16)]
    else:
        buffer = ReplayBuffer(99)
        learning = [data_pusher(buffer), repeat(data_fetcher(buffer, 16), *steps, times=6)]
    task = Task(OnlineRLContext()).use(collector(policy, env_of(name), steps=16), *learning)
    assert task.run(max_iterations=1).train_iter == 6
    return task, policy, encoder


def parameters(task, policy, encoder):
    return dict(policy.named_parameters())


@pytest.mark.parametrize("change", EDITS)
@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_an_edit_inside_epochs_or_repeat_holds_for_the_next_update(name, change):
    edited = parameters(*trained(name, change))
    assert_close(edited, parameters(*trained(name, change, one_by_one=True)), rtol=0, atol=0)
    assert not all(map(torch.equal, edited.values(), parameters(*trained(name, None)).values()))


@pytest.mark.parametrize(
    "name", [x for x in compiled_kinds("dqn") if x.values[0] in ("ppo", "dqn")]
)
def test_it_holds_in_a_compiled_update_too(name):
    found = trained(name, "attribute", compile=True)
    assert found[1].paths()["update"] == "compiled, and called directly"
    assert_close(parameters(*found), parameters(*trained(name, "attribute")), rtol=1e-3, atol=1e-4)


@NEEDS_ACCEL
def test_loops_of_stock_middleware_look_once_however_long_they_are(monkeypatch):
    policy, env, looks = make("dqn", None, compile=True), env_of("dqn"), []
    holds, buffer, counts = Watch.holds, ReplayBuffer(999), []
    monkeypatch.setattr(Watch, "holds", lambda self: looks.append(1) or holds(self))
    for length in (16, 8, 32):
        updates = repeat(data_fetcher(buffer, 16), trainer(policy), times=length)
        task = Task(OnlineRLContext()).use(collector(policy, env, steps=length))
        task.use(data_pusher(buffer), updates).run(max_iterations=2)
        looks.clear()
        task.run(max_iterations=3)
        counts.append(len(looks))
    assert policy.paths()["update"] == "compiled, and called directly"
    assert 0 < counts[1] == counts[2] < 8
