import gymnasium as gym
import numpy as np
import pytest
import torch

from rlweave import OnlineRLContext, repeat
from rlweave.data import RolloutStorage
from rlweave.envs import make_env
from rlweave.framework import ConfigError, EnvError, RlweaveWarning, as_batch
from rlweave.middleware import collector, inferencer, rolloutor
from rlweave.policies import PPOPolicy
from rlweave.testing import FakePolicy, ScriptedEnv, run_middleware
from tests.middleware.helpers import batch, by_env, scripted


def test_inferencer_asks_the_policy_and_does_not_step():
    policy, env = FakePolicy(1), scripted([1], [1])
    ctx = run_middleware(inferencer(policy, env), collect_kwargs={"epsilon": 0.3})
    assert (ctx.obs.tolist(), ctx.action.tolist()) == ([[0], [0]], [1, 1])
    assert ctx.inference_output.call.tolist() == [0, 0]
    assert (policy.collect_calls, env.steps_taken) == ([{"epsilon": 0.3}], 0)


def test_rolloutor_steps_stores_counts_and_resets():
    policy, storage = FakePolicy(), RolloutStorage()
    ctx = run_middleware(
        rolloutor(policy, scripted([5], [2, 2]), storage),
        obs=torch.zeros(2, 1),
        action=torch.tensor([1, 0]),
        inference_output=batch(log_prob=[-1.0, -2.0]),
        train_iter=4,
    )
    step = storage.last()
    assert (step.action.tolist(), step.reward.tolist()) == ([1, 0], [5, 2])
    assert (step.terminated.tolist(), step.next_obs.tolist()) == ([True, False], [[1], [1]])
    assert (step.inference_output.log_prob.tolist(), step.train_iter.tolist()) == ([-1, -2], [4, 4])
    assert (ctx.env_step, ctx.env_episode, policy.resets) == (2, 1, [[True, False]])
    means = {name: summary.mean for name, summary in ctx.metrics.summary().items()}
    assert means == {"episode/return": 5, "episode/length": 1}


def test_rolloutor_does_nothing_without_an_action():
    storage = RolloutStorage()
    ctx = run_middleware(rolloutor(FakePolicy(), scripted([1]), storage))
    assert (ctx.env_step, len(storage)) == (0, 0)


def test_collector_gives_aligned_trajectories():
    env = scripted([1, 2], [3, 4, 5], truncated=True)
    ctx = run_middleware(collector(FakePolicy(), env, steps=4, info_keys="step"))
    data = ctx.trajectories
    assert by_env(data.obs) == by_env(data.episode_step) == [[0, 1, 0, 1], [0, 1, 2, 0]]
    assert by_env(data.next_obs) == by_env(data.info.step) == [[1, 2, 1, 2], [1, 2, 3, 1]]
    assert by_env(data.reward) == [[1, 2, 1, 2], [3, 4, 5, 3]]
    assert by_env(data.truncated) == [[0, 1, 0, 1], [0, 0, 1, 0]]
    assert by_env(data.episode_id) == [[0, 0, 2, 2], [1, 1, 1, 3]]
    assert by_env(data.inference_output.call) == [[0, 1, 2, 3]] * 2
    assert data.valid.all() and not data.terminated.any()
    assert (ctx.env_step, ctx.env_episode, ctx.episodes) == (8, 3, None)


def test_collector_is_the_inferencer_and_the_rolloutor_repeated():
    policy, env, storage = FakePolicy(), scripted([1, 2], [3]), RolloutStorage()
    run_middleware(repeat(inferencer(policy, env), rolloutor(policy, env, storage), times=5))
    ctx = run_middleware(collector(FakePolicy(), scripted([1, 2], [3]), steps=5))
    assert ctx.trajectories.tolist() == as_batch(storage.arrays()).tolist()


def test_episodes_that_span_collections_keep_their_beginnings():
    step = collector(FakePolicy(), scripted([1, 2], [3, 4, 5]), episodes=1)
    ctx = OnlineRLContext()
    rewards = [[e.reward.tolist() for e in run_middleware(step, ctx).episodes] for _ in range(5)]
    assert rewards == [[[1, 2]], [[3, 4, 5]], [[1, 2]], [[1, 2]], [[3, 4, 5]]]
    assert (ctx.env_step, ctx.trajectories) == (12, None)


def test_random_steps_is_a_total_and_the_policy_still_runs():
    policy = FakePolicy(0)
    env = scripted([1], [1], action_space=gym.spaces.Discrete(10**6))
    ctx = run_middleware(collector(policy, env, steps=5, random_steps=6))
    assert by_env(ctx.trajectories.action != 0) == [[1, 1, 1, 0, 0]] * 2
    assert len(policy.collect_calls) == 5


def test_middleware_around_each_step():
    world, storage = ScriptedEnv([1, 2]), RolloutStorage()

    def override(ctx):
        ctx.action = 1 - ctx.action

    step = collector(
        FakePolicy(0),
        make_env(lambda: world),
        steps=2,
        before_step=override,
        after_step=[lambda ctx: storage.last().reward.mul_(10)],
        transitions=storage,
    )
    ctx = run_middleware(step)
    assert by_env(ctx.trajectories.action) == [world.actions] == [[1, 1]]
    assert by_env(ctx.trajectories.reward) == [[10, 20]]
    assert ctx.metrics.summary()["episode/return"].mean == 3


def test_two_collectors_share_the_environments():
    env = scripted([1, 2, 3, 4])
    for rewards in ([1, 2], [3, 4]):
        ctx = run_middleware(collector(FakePolicy(), env, steps=2))
        assert by_env(ctx.trajectories.reward) == [rewards]


def test_bad_arguments():
    with pytest.raises(ConfigError, match="exactly one of steps=, episodes="):
        collector(FakePolicy(), scripted([1]))
    with pytest.raises(ConfigError, match="make_env, not be a ScriptedEnv"):
        collector(FakePolicy(), ScriptedEnv(), steps=1)


def test_an_on_policy_learner_is_warned_off_random_steps():
    env = make_env("CartPole-v1")
    with pytest.warns(RlweaveWarning, match="leave out random_steps"):
        collector(PPOPolicy(env.observation_space, env.action_space), env, steps=1, random_steps=5)


def test_a_recurrent_policy_cannot_take_turns_on_two_managers():
    envs = [make_env("CartPole-v1", seed=seed) for seed in range(2)]
    policy = PPOPolicy(envs[0].observation_space, envs[0].action_space, lstm_size=2)
    first, second = (collector(policy, env, steps=2) for env in envs)
    for step in (first, first, second, second):
        run_middleware(step)
    with pytest.raises(ConfigError, match="lost its memory of these"):
        run_middleware(first)


@pytest.mark.parametrize("action", [2, -1, 0.5])
def test_an_edited_discrete_action_must_lie_in_its_space(action):
    def edit(ctx):
        ctx.action = torch.tensor([0, action])

    step = collector(FakePolicy(), make_env("CartPole-v1", 2), steps=1, before_step=edit)
    with pytest.raises(EnvError, match=rf"environment 1 .* is {action}, which is not in Discrete"):
        run_middleware(step)


def test_a_fraction_in_an_integer_observation_is_refused_not_dropped():
    class Fractional(gym.Env):
        observation_space = gym.spaces.Box(0, 9, (1,), np.uint8)
        action_space = gym.spaces.Discrete(2)

        def reset(self, **_):
            return np.zeros(1), {}

        def step(self, action):
            return np.array([0.7]), 0.0, False, False, {}

    with pytest.raises(EnvError, match=r"holds 0\.7"):
        run_middleware(collector(FakePolicy(), make_env(Fractional), steps=1))
