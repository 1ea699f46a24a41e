import rlweave
from rlweave import OnlineRLContext, Task
from rlweave.framework import Record
from rlweave.middleware import combinator, middleware, trainer
from rlweave.testing import FakePolicy, run_middleware
from tests.middleware.helpers import batch


def test_middleware_declares_from_either_import():
    for decorator in (middleware, rlweave.middleware):
        count = Record(calls=0)

        @decorator(uses={"count": count}, on_finish=lambda ctx: ctx.metrics.add("finished", 1))
        def counter(ctx, count=count):
            count.calls += 1

        assert "finished" in run_middleware(counter).metrics
        state = Task(OnlineRLContext()).use(counter).state_dict()
        assert state["objects"] == {"count": {"calls": 1}}


def test_combinator_gives_fields_to_its_children():
    policy = FakePolicy()

    @combinator(trainer(policy), reads="episodes", gives={"train_data": "episodes"})
    def each_episode(ctx, run):
        for episode in ctx.episodes:
            ctx.train_data = episode
            run(ctx)

    ctx = OnlineRLContext(episodes=[batch(reward=[1.0]), batch(reward=[2.0])])
    Task(ctx).use(each_episode).check()
    assert run_middleware(each_episode, ctx).train_iter == 2
    assert [seen.reward.item() for seen in policy.batches] == [1, 2]
