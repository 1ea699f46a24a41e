import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlweave.framework.signals import stopping_on_signals
from tests.framework.helpers import declared, mark, run


@pytest.fixture(autouse=True)
def default_handlers():
    handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    yield
    assert {number: signal.signal(number, old) for number, old in before.items()} == handlers


def guarded(log):
    return declared("guard", during=stopping_on_signals, on_finish=mark(log, "finish"))


def send(number):
    return lambda ctx: signal.raise_signal(number)


def test_sigint_finishes_the_iteration_and_the_run_before_it_acts():
    log = []
    with pytest.raises(KeyboardInterrupt):
        run(guarded(log), send(signal.SIGINT), mark(log, "rest"), iterations=5)
    assert log == ["rest", "finish"]


def test_sigterm_then_exits_with_its_usual_status():
    log = []
    with pytest.raises(SystemExit) as caught:
        run(guarded(log), send(signal.SIGTERM), mark(log, "rest"), iterations=5)
    assert (log, caught.value.code) == (["rest", "finish"], 143)


def test_a_second_signal_acts_at_once():
    log = []
    with pytest.raises(KeyboardInterrupt):
        run(guarded(log), send(signal.SIGINT), send(signal.SIGINT), mark(log, "rest"))
    assert log == []


def test_a_task_runs_outside_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(run, guarded([]), iterations=2).result().iteration == 2
