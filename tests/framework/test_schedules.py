import pytest

from rlweave import Context, OnlineRLContext, Task, exponential, linear
from rlweave.framework import ConfigError


@pytest.mark.parametrize(
    ("unit", "field"),
    [
        ("env_steps", "env_step"),
        ("train_iters", "train_iter"),
        ("episodes", "env_episode"),
        ("iterations", "iteration"),
    ],
)
def test_schedules_follow_their_own_counter_and_then_hold(unit, field):
    contexts = [OnlineRLContext(**{field: count}) for count in (0, 25, 50, 100, 1000)]
    assert list(map(linear(9, 1, **{unit: 100}), contexts)) == [9, 7, 5, 1, 1]
    assert list(map(exponential(16, 1, **{unit: 100}), contexts)) == pytest.approx([16, 8, 4, 1, 1])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: linear(1, 0), "exactly one of env_steps="),
        (lambda: linear(1, 0, steps=5), "not in steps"),
        (lambda: linear(1, 0, env_steps=0), "at least 1"),
        (lambda: linear("1e-3", 0, env_steps=5), "start must be a finite number"),
        (lambda: exponential(1, 0, env_steps=5), "end must be above 0"),
    ],
)
def test_bad_schedules(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


@pytest.mark.parametrize(("step", "expected"), [(0, 4), (100, 4), (105, 2.5), (110, 1), (999, 1)])
def test_a_schedule_may_begin_late(step, expected):
    assert linear(4, 1, env_steps=10, after=100)(OnlineRLContext(env_step=step)) == expected


def test_a_schedule_of_no_given_length_ends_with_the_run():
    seen, falling = [], linear(8, 0, iterations=None)
    Task(Context()).use(lambda ctx: seen.append(falling(ctx))).run(max_iterations=4)
    assert seen == [8, 6, 4, 2]
    with pytest.raises(ConfigError, match="max_iterations, and this run has none"):
        falling(Context())
