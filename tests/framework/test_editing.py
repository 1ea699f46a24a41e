"""`insert`, `replace` and `remove`."""

import pytest

from rlweave import Context, OnlineRLContext, Task, every, phase, phases, repeat
from rlweave.envs import make_env
from rlweave.framework import ConfigError, Record, WiringError, middleware
from rlweave.middleware import collector
from rlweave.policies import PPOPolicy


@pytest.fixture
def calls():
    return []


@pytest.fixture
def step(calls):
    def make(name, **declared):
        return middleware(name=name, **declared)(lambda ctx: calls.append(name))

    return make


@pytest.mark.parametrize("profile", [False, True])
@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda task, x: task.insert(x, before="a"), "xabbc"),
        (lambda task, x: task.insert(x, x, after="b"), "abxxbxxc"),
        (lambda task, x: task.insert(x, after="repeat(times=2)"), "abbxc"),
        (lambda task, x: task.replace("b", x), "axxc"),
        (lambda task, x: task.remove("repeat"), "ac"),
        (lambda task, x: task.remove("a").insert(x, after="c"), "bbcx"),
    ],
)
def test_an_edit_goes_by_the_names_that_describe_prints(step, calls, edit, expected, profile):
    task = Task(Context(), profile=profile).use(step("a"), repeat(step("b"), times=2), step("c"))
    edit(task, step("x")).run(max_iterations=1)
    assert "".join(calls) == expected and ("x" in task.describe().split()) == ("x" in expected)


def test_a_combinator_keeps_its_state_and_a_dropped_object_is_still_closed(step, calls):
    class Closing(Record):
        def close(self):
            calls.append("closed")

    with Task(Context()).use(every(step("a", uses={"own": Closing()}), iterations=3)) as task:
        task.run(max_iterations=2)
        task.replace("a", step("x")).run(max_iterations=3)
        assert "own" not in task.state_dict()["objects"]
    assert calls == ["x", "closed"]


def test_several_of_one_name_are_told_apart_by_number(step, calls):
    task = Task(Context()).use(step("a"), step("b"), repeat(step("a"), times=2))
    with pytest.raises(WiringError, match="2 of 'a'; give 'a#1' for a, 'a#2' for a"):
        task.remove("a")
    task.replace("a#2", step("x")).run(max_iterations=1)
    assert "".join(calls) == "abxx"


def test_a_middleware_that_was_declared_twice_is_one(step, calls):
    task = Task(Context()).use(middleware(name="outer")(step("a")), middleware()(step("b")))
    task.insert(step("x"), after="a").insert(step("y"), after="b").run(max_iterations=1)
    assert "".join(calls) == "axby"


def test_an_edit_that_cannot_work_is_refused_and_changes_nothing(step):
    staged = phases(phase(step("a"), iterations=1), phase(step("b")))
    task = Task(Context()).use(staged, repeat(step("c"), times=2))
    for edit, words in (
        (lambda: task.remove("repet"), "did you mean 'repeat'"),
        (lambda: task.remove("c"), "leave repeat empty"),
        (lambda: task.remove("c#2"), "has 1 of 'c'"),
        (lambda: task.insert(step("x"), after="phase#1"), "fixed number of parts"),
        (lambda: task.insert(step("x")), "exactly one of"),
        (lambda: task.insert(collector, after="c"), "is a factory"),
        (lambda: Task(Context()).use(lambda _: task.remove(staged)).run(), "as describe"),
    ):
        with pytest.raises((WiringError, ConfigError), match=words):
            edit()
    assert task.steps[0] is staged
    with pytest.raises(WiringError, match="while it runs"):
        task.use(lambda ctx: task.remove("repeat")).run()


def test_the_wiring_is_checked_again(step):
    task = Task(OnlineRLContext()).use(step("a"))
    task.run(max_iterations=1)
    task.run(max_iterations=2)
    with pytest.raises(WiringError, match="x reads train_data"):
        task.insert(step("x", reads="train_data"), before="a").run(max_iterations=3)


def test_a_middleware_inside_a_fused_collector_runs_at_each_step(step, calls):
    env = make_env("CartPole-v1", 2, vector="tensor")
    policy = PPOPolicy(env.observation_space, env.action_space)
    task = Task(OnlineRLContext()).use(collector(policy, env, steps=4))
    task.insert(step("x", may_edit=False), after="inferencer").run(max_iterations=1)
    assert calls == ["x"] * 4
