"""Rows 17 to 21: minibatches, bad numbers, noise, cadences and recurrent state."""

import re
from collections import Counter

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rlweave import every, load_policy, when
from rlweave.envs import make_env
from rlweave.framework import ConfigError, NonFiniteError
from rlweave.framework.tree import map_leaves
from rlweave.middleware import checkpointer, evaluator, train_schedule
from tests.faults.pipelines import (
    ALL,
    ON_POLICY,
    SQUASHED,
    assert_finite,
    assert_same,
    build,
    make_policy,
    on,
    toys,
    usual_actions,
)
from tests.faults.toys import Toy, constant, counter, noise
from tests.policies.cases import RAW


@pytest.mark.parametrize("rows", [65, 1])
@on(*ON_POLICY, "pg_baseline", "ppo_lstm")
def test_row_17_a_short_minibatch_loses_and_repeats_nothing(algorithm, rows):
    """Try: 65 transitions, or one, in minibatches of 64.

    Right: each is used once an epoch, and standardising a single row leaves the weights finite.
    """
    env, _ = toys(algorithm, {}, length=rows)
    options = {"episodes": 1, "normalize_advantage": True} if algorithm.startswith("pg") else {}
    run = build(algorithm, env, steps=rows, batch_size=64, updates=3, **options).go(1)
    assert Counter(run.learned["obs"].ravel().tolist()) == dict.fromkeys(range(rows), 3)
    assert run.task.ctx.train_iter == (6 if rows == 65 else 3)
    assert_finite(run.policy)


@pytest.mark.parametrize("width", [1, 3])
@on(*ON_POLICY, "pg_baseline")
def test_row_17_each_action_meets_only_its_own_advantage(algorithm, width):
    """Try: continuous actions, in a padded minibatch. Right: the losses worked out row by row."""
    actions = Box(-1, 1, (width,))
    env, _ = toys(algorithm, actions=actions, observe=noise, reward=lambda _, a: a.sum())
    options = {"normalize_advantage": False} if algorithm == "ppo" else {}
    run = build(algorithm, env, batch_size=32, updates=1, learning_rate=0, **RAW, **options).go(1)

    data, (output,) = run.collected, run.outputs
    normal = torch.distributions.Normal(run.policy.actor(torch.from_numpy(data["obs"])), 1.0)
    log_prob = normal.log_prob(torch.from_numpy(data["inference_output"]["real"])).sum(1)
    factor = 1 if algorithm == "ppo" else log_prob.detach().numpy()  # PPO's ratio is still 1
    assert output["policy_loss"] == pytest.approx(-(factor * data["advantage"]).mean(), abs=1e-5)
    if algorithm != "pg":
        assert output["value_loss"] == pytest.approx((data["advantage"] ** 2).mean(), rel=1e-4)


@pytest.mark.parametrize("batch_size", [1, 8])
@on("dqn", "td3", "sac")
def test_row_17_each_q_value_meets_only_its_own_target(algorithm, batch_size):
    """Try: one-step episodes, in batches of 1 and 8. Right: each row's error is |Q − reward|."""
    env, _ = toys(algorithm, length=1, observe=noise, reward=lambda env, _: env.obs.item())
    run = build(algorithm, env, batch_size=batch_size, learning_rate=0, **RAW).go(1)
    batch = map_leaves(torch.from_numpy, run.batches[0])
    if algorithm == "dqn":
        q = run.policy.q_values(batch["obs"])[range(batch_size), batch["action"]][None]
    else:
        q = run.policy.q_values(batch["obs"], batch["action"])
    errors = (q - batch["reward"]).abs().mean(0)
    torch.testing.assert_close(torch.from_numpy(run.outputs[0]["priority"]), errors)
    assert_finite(run.policy)


def fail_after_a_checkpoint(run, folder):
    """Run well for an iteration and then into an error. Return its message."""
    run.task.use(checkpointer(folder, iterations=1))
    run.go(1)
    with pytest.raises(NonFiniteError) as caught:
        run.go(10)
    assert_finite(load_policy(folder))
    return str(caught.value)


@pytest.mark.parametrize("field", ["reward", "next_obs"])
@on(*ALL)
def test_row_18_a_bad_number_from_an_environment_is_traced(algorithm, field, tmp_path):
    """Try: a NaN reward or an infinite observation in the second environment's 11th step.

    Right: the error names the field, the environment and the step, and the checkpoint is whole.
    """
    faulty = {
        "reward": {"reward": lambda env, _: np.nan if env.total == 10 else 1.0},
        "next_obs": {"observe": lambda env: counter(env) + (np.inf if env.total == 11 else 0)},
    }
    run = build(algorithm, toys(algorithm, {}, faulty[field])[0])
    message = fail_after_a_checkpoint(run, tmp_path)
    assert message.startswith(f"{field} of environment 1 at step 1 of its episode (env_step 20)")

    resumed, undisturbed = (build(algorithm, toys(algorithm)[0]) for _ in range(2))
    resumed.task.use(checkpointer(tmp_path, iterations=1)).resume(tmp_path)
    assert_same(resumed.policy.state_dict(), undisturbed.go(1).policy.state_dict())


@on(*ALL)
def test_row_18_divergence_stops_the_run_and_spares_the_checkpoint(algorithm, tmp_path):
    """Try: a learning rate of 1e30. Right: an error that says what and when, and how to fix it."""
    huge = when(lambda ctx: ctx.iteration > 0, train_schedule(learning_rate=1e30))
    # Under such a rate a tanh network's logits saturate but stay finite; a deviation overflows.
    env, _ = toys(algorithm, actions=Box(-1, 1, (2,)) if algorithm == "pg" else None)
    run = build(algorithm, env, updates=4, after_collecting=[huge])
    message = fail_after_a_checkpoint(run, tmp_path)
    assert re.match(
        r"train/\w+ is -?(nan|inf) in update \d+ \(env_step \d+\).*learning rate", message
    )
    assert max(weight.abs().max() for weight in load_policy(tmp_path).parameters()) < 10


def assert_independent(draws, deviation=None):
    """For [row, dimension]: no two are alike, and the dimensions are not correlated."""
    assert len(np.unique(draws)) > 0.98 * draws.size
    assert np.abs(np.corrcoef(draws.T) - np.eye(draws.shape[1])).max() < 0.2
    assert deviation is None or draws.std(0) == pytest.approx(deviation, rel=0.15)


@on(*ON_POLICY, *SQUASHED)
def test_row_19_exploration_noise_differs_by_row_and_dimension(algorithm):
    """Try: act on 400 copies of one observation. Right: every number has its own noise."""
    env, _ = toys(algorithm, actions=Box(-1, 1, (3,)))
    options = {"initial_log_std": np.log(0.1)} if algorithm in ON_POLICY else {}
    action, _ = make_policy(algorithm, env, **options).collect(torch.ones(400, 1))
    assert_independent(action.numpy(), 0.1 if algorithm in (*ON_POLICY, "td3") else None)


@on("td3", "sac", "tqc")
def test_row_19_target_noise_differs_by_row_and_dimension(algorithm):
    """Try: learn from 400 rows with one `next_obs`. Right: the targets' actions all differ."""
    env, _ = toys(algorithm, actions=Box(-1, 1, (3,)), observe=constant)
    options = {"target_noise": 0.1} if algorithm == "td3" else {}
    run, actions = build(algorithm, env, steps=200, batch_size=400, updates=1, **options), []
    run.policy.target_critic.register_forward_pre_hook(lambda _, given: actions.append(given[1]))
    run.go(1)
    assert_independent(actions[0].numpy(), options.get("target_noise"))


@on(*ALL)
def test_row_20_cadences_fire_when_crossed(algorithm):
    """Try: seven environments, training every 10 steps and evaluating every 1,000.

    Right: each fires at the first multiple of seven that reaches its threshold.
    """
    trained, evaluated = [], []
    env, _ = toys(algorithm, *[{}] * 7, length=1)

    def cadence(train):
        # Training itself runs rarely, to keep the test quick.
        rarely = when(lambda ctx: len(trained) % 50 == 0, train)
        return every(lambda ctx: trained.append(ctx.env_step), rarely, env_steps=10)

    episodes = 7 if algorithm == "pg" else None
    run = build(algorithm, env, steps=1, episodes=episodes, around_training=cadence)
    evaluate = evaluator(run.policy, toys(algorithm)[0], episodes=2)
    run.task.use(every(evaluate, lambda ctx: evaluated.append(ctx.env_step), env_steps=1000))
    run.task.run(max_env_steps=2000)

    assert trained == [7 * -(-threshold // 7) for threshold in range(10, 2001, 10)]
    assert evaluated == [1001, 2002]
    assert run.task.ctx.train_iter == 8
    assert "every(env_steps=10)" in run.task.describe()
    with pytest.raises(ConfigError, match="exactly one of env_steps=, train_iters="):
        every(evaluate)


@on("dqn", "td3", "sac", "rainbow")
def test_row_20_a_target_period_counts_updates(algorithm):
    """Try: a period of 501, with seven environments and ten updates a round.

    Right: the target moves in update 501, though no round ends there, and at no other time.
    """
    period = {"actor_period" if algorithm == "td3" else "target_period": 501}
    run = build(algorithm, toys(algorithm, *[{}] * 7)[0], steps=2, updates=10, **period)
    target = run.policy.target_critic if algorithm in SQUASHED else run.policy.target
    sums, learn = [], run.policy.learn

    def watched(batch):
        sums.append(list(target.parameters())[-1].sum().item())
        return learn(batch)

    run.policy.learn = watched
    run.go(51)
    assert (np.flatnonzero(np.diff(sums)) + 1).tolist() == [501]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_row_21_recurrent_log_probabilities_can_be_recomputed(mode):
    """Try: replay rollouts in which episodes of 3 and 5 steps end, inside sequences of 4.

    Right: the same log-probabilities, and a state that is zero just where an episode begins.
    """
    actions = usual_actions("sac")
    factories = [lambda n=n: Toy(actions, length=n, observe=noise) for n in (3, 5)]
    env = make_env(SyncVectorEnv(factories, autoreset_mode=mode))
    actor = torch.nn.Linear(1 + 8, 2)  # the stock one starts too near zero to show a wrong state
    torch.nn.init.normal_(actor.weight, generator=torch.Generator().manual_seed(0))
    torch.nn.init.zeros_(actor.bias)
    run = build("ppo_lstm", env, steps=11, updates=1, learning_rate=0, actor=actor, **RAW).go(3)

    for arrays in run.batches:
        batch = map_leaves(torch.from_numpy, arrays)
        real, collected = batch["weight"] > 0, batch["inference_output"]
        replayed = run.policy.assess(batch)[0].log_prob(collected)
        torch.testing.assert_close(replayed[real], collected["log_prob"][real])
    data = run.collected
    assert len(run.learned["obs"]) == len(data["obs"]) > 40
    is_cleared = ~data["inference_output"]["state"].any(axis=1)
    assert is_cleared.tolist() == (data["episode_step"] == 0).tolist()
