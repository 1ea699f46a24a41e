import subprocess
import sys
from contextlib import contextmanager

import pytest

from rlweave import OfflineRLContext, OnlineRLContext, Task, every, repeat
from rlweave.framework import ConfigError, WiringError
from tests.framework.helpers import Resource, advance, declared, fail, mark, run


def new(*steps):
    return Task(OnlineRLContext()).use(*steps)


def test_limits_are_totals_checked_between_iterations():
    task = new(advance("env_step", 7), advance("train_iter", 2))
    assert task.run(max_env_steps=10) is task.ctx
    assert (task.ctx.env_step, task.ctx.iteration) == (14, 2)
    assert task.run(max_env_steps=10).iteration == 2
    assert task.run(max_env_steps=1e3, max_train_iters=7).iteration == 4
    assert task.run(max_iterations=5).env_step == 35


def test_stop_ends_the_run_after_the_iteration_and_it_can_go_on():
    log = []
    task = new(every(lambda ctx: ctx.stop(), iterations=2), mark(log, "rest"))
    assert task.run().iteration == len(log) == 2
    assert task.run().iteration == len(log) == 4


def test_fields_reset_between_iterations_but_not_inside_repeat():
    seen = []

    def write(ctx):
        seen.append((ctx.train_data, dict(ctx.train_kwargs)))
        ctx.train_data = ctx.train_kwargs["x"] = 1

    assert run(repeat(write, times=2), iterations=2).train_data == 1
    assert seen == [(None, {}), (1, {"x": 1})] * 2


def test_hooks_and_deferred_actions_run_in_order_and_once():
    log = []

    @contextmanager
    def during(ctx):
        log.append("start")
        yield
        log.append("end")

    def ask(ctx):
        ctx.defer(lambda task: log.append(task.ctx.iteration))

    hooked = declared("hooked", during=during, on_finish=mark(log, "finish"))
    run(hooked, ask, repeat(hooked, mark(log, "step"), times=1), iterations=2)
    assert log == ["start", "step", 1, "step", 2, "finish", "end"]


def test_after_an_exception_things_close_but_nothing_finishes():
    log, resource = [], Resource()
    step = declared("step", uses={"resource": resource}, on_finish=mark(log, "finish"))
    task = new(step, lambda ctx: ctx.defer(log.append), fail)
    with pytest.raises(KeyError), task:
        task.run()
    assert (log, resource.closed, task.ctx.iteration) == ([], 1, 0)


def test_leaving_the_block_closes_each_object_once_even_if_one_raises():
    class Broken:
        def close(self):
            raise OSError("stuck")

    first, last = Resource(), Resource()
    uses = {"first": first, "broken": Broken(), "again": first, "last": last}
    with pytest.raises(OSError, match="stuck"), new(declared("step", uses=uses)) as task:
        task.run(max_iterations=1)
        assert first.closed == 0
    assert (first.closed, last.closed) == (1, 1)


def test_two_tasks_do_not_affect_each_other():
    one, two = new(advance("env_step", 1)), new(advance("env_step", 10))
    one.use(lambda ctx: ctx.metrics.add("x", 1))
    for total in (1, 2, 3):
        one.run(max_iterations=total)
        two.run(max_iterations=total)
    assert (one.ctx.env_step, two.ctx.env_step, len(two.ctx.metrics)) == (3, 30, 0)


def test_a_nested_task_closes_nothing_that_it_borrowed_and_stops_only_itself():
    resource = Resource()
    user = declared("user", uses={"resource": resource})

    def nested(ctx):
        with new(user, advance("env_step", 5), lambda inner: inner.stop()) as task:
            ctx.train_iter += task.run().env_step

    with new(user, nested) as outer:
        ctx = outer.run(max_iterations=3)
        assert (ctx.train_iter, ctx.env_step, resource.closed) == (15, 0, 0)
    assert resource.closed == 1


def test_bad_input():
    with pytest.raises(ConfigError, match="takes a context"):
        Task(OnlineRLContext)
    with pytest.raises(WiringError, match="no middleware"):
        new().run(max_env_steps=1)
    with pytest.raises(ConfigError, match="max_env_steps must be at least 0"):
        new(fail).run(max_env_steps=-1)
    with pytest.raises(ConfigError, match="max_env_steps needs a context with env_step"):
        Task(OfflineRLContext()).use(fail).run(max_env_steps=1)


def test_imports_load_no_torch_and_leave_the_root_logger_alone(tmp_path):
    script = """
import logging, sys
import rlweave
from rlweave import OnlineRLContext, Task, every, repeat
Task(OnlineRLContext()).use(lambda ctx: None).run(max_iterations=1)
assert "torch" not in sys.modules
from rlweave.middleware import logger
Task(OnlineRLContext()).use(logger(sys.argv[1], console=False)).run(max_iterations=1)
assert (logging.root.handlers, logging.root.level) == ([], logging.WARNING)
"""
    command = [sys.executable, "-c", script, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
