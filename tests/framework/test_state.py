import pytest

from rlweave import OfflineRLContext, OnlineRLContext, Task, every, once
from rlweave.framework import Record, StateError, WiringError, middleware
from tests.framework.helpers import Resource, advance, declared, mark


def using(**uses):
    return Task(OnlineRLContext()).use(declared("user", uses=uses))


def test_the_state_holds_kept_fields_and_each_stateful_object_once():
    shared, other = Resource(), Resource()
    other.count = 4
    task = using(buffer=shared, stateless=object(), absent=None)
    task.use(once(declared("second", uses={"buffer": other, "alias": shared})))
    state = task.state_dict()
    assert state["objects"] == {
        "buffer": {"count": 0},
        "once": {"done": False},
        "buffer#2": {"count": 4},
    }
    kept = {"iteration", "env_step", "env_episode", "train_iter", "best_eval_value", "metrics"}
    assert state["context"].keys() == kept


def test_a_loaded_task_goes_on_in_place():
    def build(log):
        seen = Record(steps=[])

        @middleware(uses={"seen": seen})
        def watch(ctx):
            seen.steps.append(ctx.env_step)
            ctx.metrics.add("step", ctx.env_step)

        steps = once(mark(log, "once")), advance("env_step", 3), every(watch, env_steps=5)
        return Task(OnlineRLContext()).use(*steps), seen

    log = []
    (first, _), (second, seen) = build([]), build(log)
    first.run(max_iterations=2)
    state = first.state_dict()
    first.run(max_iterations=9)  # must not reach the state that was taken
    ctx = second.ctx
    for _ in range(2):  # nor may the run that loads it
        second.load_state_dict(state)
        assert second.run(max_iterations=5) is ctx
        assert (log, seen.steps, ctx.metrics.summary()["step"].mean) == ([], [6, 12, 15], 11)


def test_a_period_may_change_between_runs():
    log = []
    first = Task(OnlineRLContext()).use(advance("env_step", 10), every(env_steps=10))
    first.run(max_env_steps=50)
    watch = every(lambda ctx: log.append(ctx.env_step), env_steps=40)
    second = Task(OnlineRLContext()).use(advance("env_step", 10), watch)
    second.load_state_dict(first.state_dict())
    second.run(max_env_steps=120)
    assert log == [80, 120]


@pytest.mark.parametrize(
    ("saved", "present", "message"),
    [
        (using(a=Resource()), using(b=Resource()), "saved state has a; only this one has b"),
        (using(), Task(OfflineRLContext()), "only the saved state has env_episode, env_step"),
        (using(a=Record(x=1)), using(a=Record(y=1)), "'a' does not fit.*has x.*has y"),
        (using(a=Record(x=1)), using(a=Resource()), "'a' does not fit: 'count'"),
        (
            using().use(every(episodes=1)),
            using().use(every(env_steps=1)),
            "counted episodes and now counts env_steps",
        ),
    ],
)
def test_a_mismatch_is_named(saved, present, message):
    with pytest.raises(StateError, match=message):
        present.load_state_dict(saved.state_dict())


def test_different_names_are_refused_before_anything_loads():
    source, target = Resource(), Resource()
    source.count = 9
    with pytest.raises(StateError):
        using(a=target).load_state_dict(using(a=source, b=Resource()).state_dict())
    assert target.count == 0


def test_other_data_is_refused():
    with pytest.raises(StateError, match="not a task's state"):
        using().load_state_dict({"weight": 1})


def test_state_is_taken_only_between_iterations():
    states = []
    task = using().use(lambda ctx: ctx.defer(lambda task: states.append(task.state_dict())))
    task.run(max_iterations=1)
    assert states[0]["context"]["iteration"] == 1
    with pytest.raises(StateError, match=r"only between iterations.*ctx\.defer"):
        task.use(lambda ctx: task.state_dict()).run(max_iterations=2)


def test_bad_uses_are_refused_when_declared():
    class WriteOnly:
        def state_dict(self):
            return {}

    with pytest.raises(WiringError, match="give it load_state_dict"):
        middleware(uses={"thing": WriteOnly()})
    with pytest.raises(WiringError, match="names and objects"):
        middleware(uses=[Resource()])
