from types import SimpleNamespace

import pytest

from rlweave import OnlineRLContext, Task, chain, every, once, phase, phases, repeat, when
from rlweave.framework import ConfigError, StateError, combinator, schedules
from tests.framework.helpers import advance, around, mark, run


def record(log, field):
    return lambda ctx: log.append(getattr(ctx, field))


def test_repeat_and_chain_nest():
    log = []
    run(repeat(around(log, "a"), chain(repeat(mark(log, "b"), times=2)), times=2))
    assert log == ["a(", "b", "b", ")a"] * 2


def test_times_may_be_zero_or_a_function_of_the_context():
    log = []
    by_iteration = repeat(record(log, "iteration"), times=lambda ctx: ctx.iteration)
    run(repeat(mark(log, "never"), times=0), by_iteration, iterations=4)
    assert log == [1, 2, 2, 3, 3, 3]


def test_a_fractional_count_is_refused():
    with pytest.raises(ConfigError, match=r"times\(ctx\) must be a whole number, not 0.5"):
        run(repeat(times=lambda ctx: 0.5))


def test_until_is_tried_after_each_pass():
    step = repeat(advance("env_step", 3), until=lambda ctx: ctx.env_step >= 7)
    assert run(step).env_step == 9
    assert run(step, iterations=2).env_step == 12


@pytest.mark.parametrize(
    ("unit", "field"),
    [("env_steps", "env_step"), ("train_iters", "train_iter"), ("episodes", "env_episode")],
)
def test_every_fires_on_crossing_a_threshold(unit, field):
    log = []
    run(advance(field, 7), every(record(log, field), **{unit: 20}), iterations=12)
    assert log == [21, 42, 63, 84]


def test_every_fires_once_for_many_thresholds_and_owes_nothing():
    log = []
    run(once(advance("env_step", 35)), every(record(log, "env_step"), env_steps=10), iterations=4)
    assert log == [35]


@pytest.mark.parametrize(("at_start", "expected"), [(False, [10]), (True, [0, 10])])
def test_every_fires_at_the_start_only_if_asked(at_start, expected):
    log = []
    step = every(record(log, "env_step"), env_steps=10, at_start=at_start)
    run(step, advance("env_step", 5), iterations=4)
    assert log == expected


def test_every_counts_the_running_iteration():
    log = []
    run(repeat(every(record(log, "iteration"), iterations=3), times=2), iterations=7)
    assert log == [2, 5]


def test_every_in_seconds(monkeypatch):
    clock, log = SimpleNamespace(now=1000.0), []
    monkeypatch.setattr(schedules, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def tick(ctx):
        clock.now += 1.0

    run(every(record(log, "iteration"), seconds=2.5), tick, iterations=9)
    assert log == [3, 5, 8]


def test_when_and_once():
    log = []
    odd = when(lambda ctx: ctx.iteration % 2, record(log, "iteration"))
    run(repeat(once(mark(log, "once")), times=2), odd, iterations=4)
    assert log == ["once", 1, 3]


def test_a_users_combinator():
    log = []

    @combinator(mark(log, "child"))
    def twice(ctx, run):
        run(ctx)
        run(ctx)

    run(twice)
    assert log == ["child", "child"]


def staged(log, **options):
    return Task(OnlineRLContext()).use(
        phases(
            phase(mark(log, "a"), advance("env_step", 10), iterations=2),
            phase(mark(log, "b"), advance("env_step", 2), env_steps=5),
            phase(mark(log, "c"), advance("env_episode", 1), episodes=2),
            **options,
        )
    )


def test_phases_take_one_pass_an_iteration_and_then_stop_the_run():
    log = []
    assert staged(log).run(max_iterations=50).iteration == 7
    assert "".join(log) == "aabbbcc"


def test_phases_cycle():
    log = []
    staged(log, cycle=True).run(max_iterations=17)
    assert "".join(log) == "aabbbcc" * 2 + "aab"


def test_a_last_phase_without_a_length_goes_on():
    log = []
    run(phases(phase(mark(log, "a"), iterations=1), phase(mark(log, "b"))), iterations=4)
    assert "".join(log) == "abbb"


@pytest.mark.parametrize("cut", range(15))
def test_phases_resume_from_any_place(cut):
    log = []
    first, second = staged(log, cycle=True), staged(log, cycle=True)
    first.run(max_iterations=cut)
    second.load_state_dict(first.state_dict())
    second.run(max_iterations=14)
    assert "".join(log) == "aabbbcc" * 2


def test_finished_phases_stay_finished():
    log = []
    first, second = staged([]), staged(log)
    first.run()
    second.load_state_dict(first.state_dict())
    second.run()
    assert log == []


def test_a_place_beyond_the_last_phase_is_refused():
    longer = staged([])
    longer.run(max_iterations=6)
    with pytest.raises(StateError, match="had reached phase 3, and this one has 1"):
        Task(OnlineRLContext()).use(phases(phase())).load_state_dict(longer.state_dict())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: repeat(), "exactly one of times=, until="),
        (lambda: repeat(times=1, until=bool), "exactly one"),
        (lambda: repeat(times=-1), "times must be at least 0"),
        (lambda: repeat(until=5), "until must be a test"),
        (lambda: every(), "every takes exactly one of env_steps="),
        (lambda: every(env_steps=1, episodes=1), "exactly one"),
        (lambda: every(env_steps=0), "env_steps must be at least 1"),
        (lambda: every(seconds=0), "seconds must be above 0"),
        (lambda: when(True), "must be a test"),
        (lambda: when(advance("env_step", 1)), "must be a test"),
        (lambda: phases(), "one or more phase"),
        (lambda: phases(chain()), "one or more phase"),
        (lambda: phases(phase(), phase()), "only the last phase"),
        (lambda: phase(iterations=1, episodes=1), "exactly one"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


def test_a_phase_may_last_until_a_test_holds():
    seen = []
    first = phase(lambda ctx: seen.append("a"), until=lambda ctx: len(seen) == 3)
    both = phases(first, phase(lambda ctx: seen.append("b"), iterations=2))
    Task(OnlineRLContext()).use(both).run()
    assert "".join(seen) == "aaabb"
    with pytest.raises(ConfigError, match="not both"):
        phase(print, iterations=1, until=bool)
