"""Curricula in a pipeline of one's own."""

import pytest

from rlweave import OnlineRLContext, Task, linear
from rlweave.data import RolloutStorage
from rlweave.envs import make_env
from rlweave.framework import ConfigError, WiringError
from rlweave.middleware import (
    collector,
    curriculum,
    evaluator,
    inferencer,
    rolloutor,
    score_curriculum,
)
from tests.envs.windy import Windy
from tests.middleware.test_info import Still


def winds(task, iterations):
    ends = range(task.ctx.iteration + 1, task.ctx.iteration + iterations + 1)
    return [task.run(max_iterations=end).trajectories.reward[0, 0].item() for end in ends]


@pytest.mark.parametrize("follows", [False, True])
def test_a_schedule_reaches_running_episodes_and_only_the_evaluations_it_is_given(follows):
    env, eval_env = make_env(Windy), make_env(Windy)
    task = Task(OnlineRLContext()).use(
        curriculum(*[eval_env] * follows, wind=linear(2, 5, env_steps=6)),
        collector(Still(), env, steps=2),
        evaluator(Still(), eval_env, episodes=1),
    )
    assert winds(task, 4) == [2, 3, 4, 5]
    assert task.ctx.metrics.summary()["episode/return"][:2] == (1, 2 + 2 + 3 + 3 + 4)
    assert task.ctx.eval_value == (25 if follows else 5)


def test_a_curriculum_that_no_collector_follows_is_refused():
    task = Task(OnlineRLContext()).use(
        collector(Still(), make_env(Windy), steps=2), curriculum(wind=2.0)
    )
    with pytest.raises(WiringError, match="env_parameters"):
        task.run(max_iterations=1)


def test_a_pipeline_without_a_collector_names_its_manager():
    env, storage = make_env(Windy), RolloutStorage()
    steps = inferencer(Still(), env), rolloutor(Still(), env, storage)
    task = Task(OnlineRLContext()).use(curriculum(env, wind=lambda ctx: 2.0 * ctx.env_step), *steps)
    task.run(max_iterations=3)
    assert storage.arrays()["reward"].ravel().tolist() == [0, 2, 4]


def by_score(**options):
    collect = collector(Still(), make_env(Windy), steps=5, log_info=["result.steps"])
    levels = [{"wind": wind} for wind in (3.0, 2.0, 1.0, 0.0)]
    return Task(OnlineRLContext()).use(score_curriculum(collect, levels=levels, **options))


def test_levels_advance_while_the_score_is_reached_and_a_resume_keeps_the_count():
    task, other = by_score(score=10, episodes=2), by_score(score=10, episodes=2)
    assert winds(task, 3) == [3, 3, 2]
    other.load_state_dict(task.state_dict())
    assert winds(task, 6) == winds(other, 6) == [2, 1, 1, 1, 1, 1]


def test_the_score_may_come_from_info_and_the_last_level_stays():
    task = by_score(score=5, episodes=1, metric="final_info/result.steps")
    assert winds(task, 6) == [3, 2, 1, 0, 0, 0]


def test_a_metric_that_nothing_logs_is_refused():
    with pytest.raises(ConfigError, match="no 'episode/retrun'"):
        by_score(score=5, metric="episode/retrun").run(max_iterations=1000)
