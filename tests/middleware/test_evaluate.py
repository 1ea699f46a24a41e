import gymnasium as gym
import pytest
import torch

from rlweave import OnlineRLContext, Task
from rlweave.envs import make_env
from rlweave.framework import ConfigError, RlweaveWarning
from rlweave.middleware import checkpointer, collector, evaluator, logger
from rlweave.policies import PPOPolicy
from rlweave.policies.core.loading import read_snapshot
from rlweave.testing import FakePolicy, ScriptedEnv, run_middleware
from tests.envs.samples import Counter
from tests.middleware.helpers import scripted
from tests.runs import logged


def test_environments_play_equal_shares_and_nothing_is_counted_as_training():
    policy = FakePolicy()
    ctx = run_middleware(evaluator(policy, scripted([1], [2, 2, 2]), episodes=5))
    assert ctx.eval_output.returns.tolist() == [1, 6, 1, 6, 1]
    assert ctx.eval_output.lengths.tolist() == [1, 3, 1, 3, 1]
    assert ctx.eval_value == ctx.best_eval_value == ctx.metrics.summary()["eval/return"].mean == 3
    assert (ctx.env_step, ctx.env_episode) == (0, 0)
    assert policy.collect_calls == [{"deterministic": True}] * 7


def test_a_worse_evaluation_leaves_the_best_alone():
    ctx = run_middleware(evaluator(FakePolicy(), scripted([1])), best_eval_value=2)
    assert (ctx.eval_value, ctx.best_eval_value, ctx.best_policy) == (1, 2, None)


@pytest.mark.parametrize(("stop_value", "iterations"), [(3, 1), (3.1, 4), (None, 4)])
def test_stop_value(stop_value, iterations):
    step = evaluator(FakePolicy(), scripted([3]), episodes=1, stop_value=stop_value)
    assert Task(OnlineRLContext()).use(step).run(max_iterations=4).iteration == iterations


def test_each_evaluation_has_the_same_seeds_and_draws_nothing_from_training():
    with make_env("CartPole-v1", 2) as env:
        policy = PPOPolicy(env.observation_space, env.action_space, hidden_sizes=(16,))
        before = policy.rng.bit_generator.state, torch.get_rng_state().tolist()
        step = evaluator(policy, env, episodes=6, deterministic=False)
        first, second = (run_middleware(step).eval_output.returns.tolist() for _ in range(2))
    assert first == second and len(set(first)) > 2
    assert (policy.rng.bit_generator.state, torch.get_rng_state().tolist()) == before


def test_a_long_episode_is_cut_off():
    step = evaluator(FakePolicy(), scripted([1] * 9), episodes=1, max_episode_steps=4)
    with pytest.warns(RlweaveWarning, match="cut off at 4 steps"):
        assert run_middleware(step).eval_value == 4


def test_the_training_environments_are_refused():
    policy, env = FakePolicy(), scripted([1, 1])
    with pytest.raises(ConfigError, match="give it its own make_env"):
        run_middleware(collector(policy, env, steps=1), then=evaluator(policy, env))


class EveryOther(gym.Wrapper):
    """Claims success in the first step of each episode, and at the end of every other one."""

    episodes = 0

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        self.episodes += terminated or truncated
        is_success = not (terminated or truncated) or self.episodes % 2
        return obs, reward, terminated, truncated, {"is_success": True} if is_success else {}


@pytest.mark.parametrize(("stop_success", "iterations"), [(0.6, 1), (0.7, 2)])
def test_success_is_read_at_the_end_of_each_episode(stop_success, iterations):
    env = make_env(lambda: EveryOther(ScriptedEnv([1, 1])))
    step = evaluator(FakePolicy(), env, episodes=3, stop_success=stop_success)
    ctx = Task(OnlineRLContext()).use(step).run(max_iterations=2)
    assert ctx.iteration == iterations
    assert ctx.metrics.summary()["eval/success"].mean == pytest.approx(
        [2 / 3, 1 / 2][iterations - 1]
    )


def test_no_success_is_reported_where_the_environment_gives_none():
    ctx = run_middleware(evaluator(FakePolicy(), scripted([1])))
    assert "eval/success" not in ctx.metrics.summary()
    assert "successes" not in ctx.eval_output


def test_a_stop_that_may_never_come_is_a_warning():
    with pytest.warns(RlweaveWarning, match="stop_success cannot be reached"):
        run_middleware(evaluator(FakePolicy(), scripted([1]), stop_success=0.5))


def test_further_evaluators_log_like_the_first_and_leave_its_best_policy_alone(tmp_path):
    policy = FakePolicy()
    Task(OnlineRLContext()).use(
        evaluator(policy, scripted([1]), episodes=1),
        evaluator(policy, scripted([9]), episodes=1, name="transfer"),
        logger(tmp_path, console=False),
        checkpointer(tmp_path),
    ).run(max_iterations=2)
    assert read_snapshot(tmp_path, best=True)["eval_value"] == 1
    assert [row["transfer/return_mean"] for row in logged(tmp_path)] == [9, 9]


def test_the_default_cut_off_gives_way_to_the_environments_own_time_limit():
    env = make_env(lambda: Counter(10**6), wrappers=["TimeLimit(30001)"])
    assert run_middleware(evaluator(FakePolicy(), env, episodes=1)).eval_output.lengths == 30_001
