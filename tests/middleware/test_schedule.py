import pytest

from rlweave import OnlineRLContext, Task, linear
from rlweave.framework import ConfigError
from rlweave.middleware import collect_schedule, epsilon_greedy, train_schedule
from rlweave.testing import run_middleware


@pytest.mark.parametrize(("env_step", "epsilon"), [(0, 1.0), (25, 0.8), (100, 0.2), (999, 0.2)])
def test_epsilon_greedy(env_step, epsilon):
    ctx = run_middleware(epsilon_greedy(1.0, 0.2, env_steps=100), env_step=env_step)
    assert ctx.collect_kwargs == {"epsilon": pytest.approx(epsilon)}
    assert ctx.metrics.summary()["schedule/epsilon"].mean == pytest.approx(epsilon)


def test_collect_schedule_adds_to_what_is_there():
    step = collect_schedule(noise=0.5, heat=lambda ctx: ctx.env_episode)
    ctx = run_middleware(step, env_episode=3, collect_kwargs={"epsilon": 1})
    assert (ctx.collect_kwargs, ctx.train_kwargs) == ({"epsilon": 1, "noise": 0.5, "heat": 3}, {})


def test_train_schedule():
    ctx = run_middleware(train_schedule(learning_rate=linear(4, 0, train_iters=8)), train_iter=2)
    assert (ctx.train_kwargs, ctx.collect_kwargs) == ({"learning_rate": 3}, {})


def test_epsilon_is_a_probability():
    with pytest.raises(ConfigError, match="start must be between 0 and 1"):
        epsilon_greedy(100, env_steps=10)


def test_epsilon_falls_over_a_share_of_the_run_by_default():
    def step(ctx):
        seen.append(ctx.collect_kwargs["epsilon"])
        ctx.env_step += 15

    seen = []
    Task(OnlineRLContext()).use(epsilon_greedy(1.0, 0.0), step).run(max_env_steps=100)
    assert seen == pytest.approx([1, 0.5, 0, 0, 0, 0, 0])
