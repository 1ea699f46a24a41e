import torch

from rlweave import OfflineRLContext
from rlweave.framework import as_batch, middleware
from rlweave.testing import FakePolicy, ScriptedEnv, run_middleware


def test_the_scripted_environment_repeats_its_episode():
    env = ScriptedEnv([2.0, 3.0], truncated=True)
    for _ in range(2):
        assert env.reset()[0].tolist() == [0]
        steps = [env.step(action) for action in (1, 0)]
        assert [(obs.item(), *rest) for obs, *rest in steps] == [
            (1, 2.0, False, False, {"step": 1}),
            (2, 3.0, False, True, {"step": 2}),
        ]
    assert env.actions == [1, 0, 1, 0]


def test_the_fake_policy_records_its_calls():
    policy = FakePolicy(action=1)
    policy.collect(torch.zeros(2, 1))
    action, output = policy.collect(torch.zeros(2, 1), epsilon=0.5)
    assert (action.tolist(), output.call.tolist()) == ([1, 1], [1, 1])
    assert policy.collect_calls == [{}, {"epsilon": 0.5}]
    learned = policy.learn(as_batch({"reward": torch.tensor([-2.0, 1.0])}), rate=0.1)
    assert (learned.loss.item(), learned.priority.tolist()) == (1, [2, 1])
    assert policy.learn_calls == [{"rate": 0.1}]


def test_run_middleware_runs_both_halves_and_the_finish_hook():
    events = []

    @middleware(reads="train_data", on_finish=lambda ctx: events.append("finish"))
    def step(ctx):
        events.append(ctx.train_iter)
        yield
        events.append("after")

    ctx = OfflineRLContext()
    assert run_middleware(step, ctx, then=lambda ctx: events.append("then"), train_iter=7) is ctx
    assert events == [7, "then", "after", "finish"]
