"""Stock parts put together in ways that no recipe uses."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from rlweave import OfflineRLContext, OnlineRLContext, Task, load_policy, middleware
from rlweave.data import PrioritizedReplayBuffer, ReplayBuffer, RolloutStorage
from rlweave.envs import make_env
from rlweave.framework import CheckpointError, ConfigError, RlweaveWarning, StateError, WiringError
from rlweave.middleware import (
    checkpointer,
    collector,
    data_fetcher,
    data_pusher,
    epochs,
    epsilon_greedy,
    evaluator,
    gae_estimator,
    inferencer,
    reward_normalizer,
    rolloutor,
    trainer,
)
from rlweave.policies import PolicyWrapper, SACPolicy
from rlweave.testing import FakePolicy, ScriptedEnv
from tests.policies.cases import differing, make_batch, make_policy
from tests.runs import differences


def run(*steps, iterations=1):
    return Task(OnlineRLContext()).use(*steps).run(max_iterations=iterations)


def on_policy(policy, env_id="Pendulum-v1", **collecting):
    return (
        collector(policy, make_env(env_id), steps=16, **collecting),
        gae_estimator(policy),
        epochs(trainer(policy), batch_size=16),
    )


class Unchanged(PolicyWrapper):
    pass


class Delegating:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


@pytest.mark.parametrize("wrap", [PolicyWrapper, Unchanged, Delegating])
def test_a_wrapped_policy_trains_resumes_and_is_never_loaded_bare(tmp_path, wrap):
    def wrapped():
        return wrap(make_policy("ppo", normalize_observations=True))

    bare, first, second = wrapped().inner, wrapped(), wrapped()
    run(*on_policy(bare), iterations=3)
    run(*on_policy(first), checkpointer(tmp_path), iterations=2)
    task = Task(OnlineRLContext()).use(*on_policy(second), checkpointer(tmp_path))
    task.resume(tmp_path).run(max_iterations=3)
    assert not differing(bare.state_dict(), second.inner.state_dict())
    if wrap is not Delegating:
        assert not differing(second.weights(), load_policy(tmp_path).weights())
    else:
        with pytest.raises(CheckpointError, match="into=policy"):
            load_policy(tmp_path)
    assert not differing(bare.weights(), load_policy(tmp_path, into=wrapped()).inner.weights())


def test_a_subclass_changes_the_action_once():
    class Offset(SACPolicy):
        def collect(self, obs, **keywords):
            action, output = super().collect(obs, **keywords)
            return action.add(0.5), output

    env = make_env("Pendulum-v1")
    plain, offset = (
        run(inferencer(kind(env.observation_space, env.action_space), env)).action
        for kind in (SACPolicy, Offset)
    )
    assert (offset - plain).item() == pytest.approx(0.5, abs=1e-5)


def test_editing_an_action_in_place_leaves_the_policys_own_sample():
    policy = make_policy("ppo", "CartPole-v1")
    ctx = run(*on_policy(policy, "CartPole-v1", before_step=lambda ctx: ctx.action.zero_()))
    assert not ctx.trajectories.action.any()
    assert ctx.trajectories.inference_output.choice.any()
    assert ctx.train_output.approx_kl < 1e-9


def test_the_stored_action_is_the_one_that_ran():
    def push_hard(ctx):
        ctx.action = ctx.action + 50

    ctx = run(
        collector(make_policy("td3"), make_env("Pendulum-v1"), steps=3, before_step=push_hard)
    )
    assert ctx.trajectories.action.flatten().tolist() == [2, 2, 2]


def test_the_trained_policy_is_saved_and_not_one_that_only_collects(tmp_path):
    expert, pupil, buffer = make_policy("dqn", seed=1), make_policy("dqn"), ReplayBuffer(99)
    collect = collector(expert, make_env("CartPole-v1"), steps=8)
    run(
        collect,
        data_pusher(buffer),
        data_fetcher(buffer, 8),
        trainer(pupil),
        checkpointer(tmp_path),
    )
    assert not differing(load_policy(tmp_path).weights(), pupil.weights())
    with pytest.raises(StateError, match="trained with the activation 'relu"):
        load_policy(tmp_path, into=make_policy("dqn", activation="tanh"))


def test_offline_normalising_follows_the_batches_and_looking_changes_nothing():
    policy, batch = make_policy("sac", normalize_observations=True), make_batch("sac")
    batch.obs = batch.obs + 1000
    policy.learn(batch)
    policy.collect(batch.obs[:1], deterministic=True)
    prepared = policy.prepare(batch.obs)
    np.testing.assert_allclose(prepared.std(0, correction=0), 1, atol=0.01)


def test_a_further_learner_passes_priorities_on():
    class Quiet:
        def learn(self, batch):
            return None

    buffer, policy = PrioritizedReplayBuffer(2, alpha=1), FakePolicy()
    buffer.push({"reward": np.float32([0, 5])})
    run(data_fetcher(buffer, 2), trainer(policy), trainer(Quiet(), name="aux", counts=False))
    assert buffer.sample(50).reward.eq(5).all()


def test_a_named_evaluator_has_its_own_metrics_and_never_sets_the_best():
    policy = FakePolicy()
    ctx = run(
        evaluator(policy, make_env(lambda: ScriptedEnv([1.0])), episodes=1),
        evaluator(policy, make_env(lambda: ScriptedEnv([9.0])), episodes=1, name="transfer"),
    )
    means = {name: summary.mean for name, summary in ctx.metrics.summary().items()}
    assert (means["eval/return"], means["transfer/return"], ctx.best_eval_value) == (1, 9, 1)


def test_generators_and_pending_steps_in_uses_are_resumed(tmp_path):
    def build(folder):
        policy, env, storage = FakePolicy(), make_env("CartPole-v1"), RolloutStorage(2)
        a, b, c, drawn = np.random.default_rng(0), torch.Generator(), random.Random(0), []

        @middleware(uses={"a": a, "b": b, "c": c})
        def draw(ctx):
            drawn.append((a.random(), torch.rand(1, generator=b).item(), c.random()))

        steps = inferencer(policy, env), rolloutor(policy, env, storage), draw
        return Task(OnlineRLContext()).use(*steps, checkpointer(tmp_path / folder)), storage, drawn

    build("parts")[0].run(max_iterations=3)
    (whole, stored, drawn), (resumed, restored, redrawn) = build("whole"), build("parts")
    whole.run(max_iterations=5)
    resumed.resume(tmp_path / "parts").run(max_iterations=5)
    assert redrawn == drawn[3:]
    assert not differences(stored.arrays()["obs"], restored.arrays()["obs"])


def test_a_buffer_that_never_fills_is_reported_once():
    task = Task(OfflineRLContext()).use(data_fetcher(ReplayBuffer(9), 4), trainer(FakePolicy()))
    with pytest.warns(RlweaveWarning, match="stays at 0; add data_pusher") as seen:
        task.run(max_iterations=300)
    assert len(seen) == 1


def test_parts_that_do_not_fit_are_named():
    sac, ppo, env = make_policy("sac"), make_policy("ppo"), make_env("Pendulum-v1")
    with pytest.raises(ConfigError, match="SACPolicy does not explore by 'epsilon'"):
        run(epsilon_greedy(env_steps=9), collector(sac, env, steps=1))
    with pytest.raises(ConfigError, match="GAE needs a policy with state values"):
        gae_estimator(sac)
    with pytest.raises(ConfigError, match="build the policy from this environment's spaces"):
        collector(sac, make_env("CartPole-v1"), steps=1)
    with pytest.raises(ConfigError, match="learns from advantage, returns"):
        ppo.learn(make_batch("sac"))
    with pytest.raises(ConfigError, match=r"obs is \[4, 1, 3\] in the batch"):
        sac.learn(run(collector(sac, env, steps=4)).trajectories)
    with pytest.raises(WiringError, match="move it before gae_estimator"):
        run(*on_policy(ppo)[:2], reward_normalizer(0.9))
    sac.extra = nn.Linear(3, 1)
    with pytest.raises(ConfigError, match=r"no optimiser of this SACPolicy trains extra\.weight"):
        sac.learn(make_batch("sac"))
