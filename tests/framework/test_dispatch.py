import functools

import pytest

from rlweave import OnlineRLContext, Task, chain, every, once, phase, phases, repeat, when
from rlweave.framework import WiringError, middleware
from rlweave.middleware import data_pusher, reward_clipper
from tests.framework.helpers import Resource, around, fail, mark, run


@pytest.fixture(params=[False, True], ids=["plain", "profiled"])
def go(request):
    return functools.partial(run, profile=request.param)


def test_any_callable_is_a_middleware(go):
    log = []

    class Thing:
        def __call__(self, ctx):
            log.append("object")

        def method(self, ctx):
            log.append("method")

    def function(label, ctx):
        log.append(label)

    bound = middleware(name="bound")(Thing().method)
    go(mark(log, "lambda"), Thing(), Thing().method, bound, functools.partial(function, "partial"))
    assert log == ["lambda", "object", "method", "method", "partial"]


def test_second_halves_run_in_reverse(go):
    log = []
    go(around(log, "a"), around(log, "b"), mark(log, "c"), iterations=2)
    assert log == ["a(", "b(", "c", ")b", ")a"] * 2


def test_a_generator_may_return_before_its_yield(go):
    log = []

    def early(ctx):
        if ctx.iteration == 0:
            return
        yield
        log.append("after")

    go(early, mark(log, "next"), iterations=2)
    assert log == ["next", "next", "after"]


def test_an_exception_is_thrown_in_at_each_yield(go):
    log = []

    def watch(label):
        def watch(ctx):
            try:
                yield
            except KeyError as error:
                log.append((label, error.args[0]))
                raise

        return watch

    with pytest.raises(KeyError, match="boom"):
        go(watch("outer"), chain(watch("inner"), fail), mark(log, "never"))
    assert log == [("inner", "boom"), ("outer", "boom")]


def test_a_handled_exception_goes_no_further(go):
    log = []

    def handle(ctx):
        try:
            yield
        except KeyError:
            log.append("handled")

    assert go(around(log, "a"), handle, fail, mark(log, "never")).iteration == 1
    assert log == ["a(", "handled", ")a"]


def test_a_second_half_that_raises_reaches_the_generators_before_it(go):
    seen = []

    def outer(ctx):
        try:
            yield
        except KeyError:
            seen.append("KeyError")

    def inner(ctx):
        yield
        fail(ctx)

    go(outer, inner)
    assert seen == ["KeyError"]


def test_a_second_yield_is_an_error_and_the_generator_is_closed(go):
    log = []

    def greedy(ctx):
        try:
            yield
            yield
        finally:
            log.append("closed")

    with pytest.raises(WiringError, match="greedy yielded twice"):
        go(greedy)
    assert log == ["closed"]


def test_a_second_yield_keeps_the_exception_that_it_hid(go):
    def retry(ctx):
        try:
            yield
        except KeyError:
            yield

    with pytest.raises(WiringError, match="retry yielded twice") as caught:
        go(retry, fail)
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize(
    "wrap",
    [
        chain,
        once,
        lambda *steps: repeat(*steps, times=1),
        lambda *steps: every(*steps, iterations=1),
        lambda *steps: when(lambda ctx: True, *steps),
        lambda *steps: phases(phase(*steps)),
    ],
)
def test_a_combinator_finishes_its_own_second_halves(go, wrap):
    log = []
    go(wrap(around(log, "a"), mark(log, "in")), mark(log, "out"))
    assert log == ["a(", "in", ")a", "out"]


def test_a_declared_closure_stays_an_ordinary_callable():
    @middleware(writes="env_step")
    def step(ctx):
        """Steps."""
        ctx.env_step += 2
        return "result"

    ctx = OnlineRLContext()
    assert (step(ctx), ctx.env_step) == ("result", 2)
    assert (step.__name__, step.__doc__) == ("step", "Steps.")


def test_declaring_a_generator_again_keeps_its_reach_and_its_objects(go):
    log, first, second = [], Resource(), Resource()
    inner = middleware(uses={"first": first})(around(log, "a"))
    outer = middleware(name="renamed", uses={"second": second})(inner)
    go(outer, mark(log, "b"))
    assert log == ["a(", "b", ")a"]
    assert Task(OnlineRLContext()).use(outer).objects == {"second": second, "first": first}


def test_a_users_wrapper_around_a_combinator_runs(go):
    log = []
    inner = chain(mark(log, "inner"))

    @functools.wraps(inner)
    def wrapper(ctx):
        log.append("wrapper")
        inner(ctx)

    go(wrapper)
    assert log == ["wrapper", "inner"]


async def asynchronous(ctx):
    pass


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (3, "callable that takes the context, not a int"),
        (None, "not a NoneType"),
        (mark, r"if it is a factory, call it: mark\(…\)"),
        (data_pusher, r"is a factory; call it: data_pusher\(…\)"),
        (reward_clipper, "is a factory"),
        (asynchronous, "is async"),
    ],
)
def test_what_is_no_middleware_is_refused_at_once(step, message):
    with pytest.raises(WiringError, match=message):
        Task(OnlineRLContext()).use(step)
    with pytest.raises(WiringError, match=message):
        chain(step)
