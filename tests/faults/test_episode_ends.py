"""Rows 1 to 7: what happens where one episode ends and the next begins."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import FrameStackObservation, NormalizeObservation

from rlweave.envs import make_env
from rlweave.framework import linear
from rlweave.middleware import logger, reward_clipper, reward_normalizer, train_schedule
from tests.faults.pipelines import (
    ALL,
    GREEDY,
    OFF_POLICY,
    assert_same,
    build,
    on,
    toys,
    usual_actions,
)
from tests.faults.toys import Toy, constant, one_array
from tests.policies.cases import RAW

NO_BONUS_AND_QUICK_TARGETS = {
    "pg_baseline": {"entropy_weight": 0.0, "max_grad_norm": None},
    "ppo": {"steps": 10, "max_grad_norm": None},
    "dqn": {"steps": 2, "target_period": 1},
    "td3": {"steps": 2, "tau": 1.0, "actor_period": 1},
    "sac": {"steps": 2, "tau": 1.0, "temperature": 0.0, "learn_temperature": False},
    "rainbow": {"steps": 2, "target_period": 1, "initial_noise": 0.01, "max_grad_norm": None},
    "pqn": {"steps": 10, "max_grad_norm": None},
    "tqc": {"steps": 2, "tau": 1.0, "temperature": 0.0, "learn_temperature": False},
}


def learned_value(algorithm, updates, **episode):
    env, _ = toys(algorithm, observe=constant, **episode)
    run = build(
        algorithm,
        env,
        gamma=0.9,
        activation="tanh",
        batch_size=20,
        updates=4,
        after_collecting=[train_schedule(learning_rate=linear(0.05, 0.0, train_iters=updates))],
        **NO_BONUS_AND_QUICK_TARGETS[algorithm],
    )
    run.task.run(max_train_iters=updates)
    obs, policy = torch.ones(1, 1), run.policy
    if algorithm not in OFF_POLICY:
        return policy.values({"obs": obs, "next_obs": obs, "reward": torch.ones(1)})[0].item()
    if algorithm in GREEDY:
        return policy.q_values(obs).max().item()
    return policy.q_values(obs, policy.collect(obs, deterministic=True)[0]).mean().item()


@on(*NO_BONUS_AND_QUICK_TARGETS)
def test_row_01_a_time_limit_is_not_the_end_of_the_task(algorithm):
    """Try: one observation, reward 1, γ 0.9, cut off after 5 steps. Right: 1 / (1 − γ) = 10."""
    value = learned_value(algorithm, 200, length=5, ending=(False, True))
    assert value == pytest.approx(10, abs=0.3)


@on(*NO_BONUS_AND_QUICK_TARGETS)
def test_row_01_termination_wins_over_truncation(algorithm):
    """Try: one-step episodes that set both flags. Right: the value is the one reward."""
    value = learned_value(algorithm, 80, length=1, ending=(True, True))
    assert value == pytest.approx(1, abs=0.1)


@on(*ALL, "pg_baseline", "ppo_lstm")
def test_row_02_rewards_do_not_leak_into_the_episode_before(algorithm):
    """Try: two truncated episodes in a row, with other rewards in the second.

    Right: the first one's advantages, or its n-step rewards, stay as they were.
    """

    def estimates(later):
        def reward(env, action):
            return 1.0 if env.total < 3 else later

        env, _ = toys(algorithm, {}, ending=(False, True), reward=reward)
        episodes = 2 if algorithm.startswith("pg") else None
        run = build(algorithm, env, steps=6, episodes=episodes, n_step=3, **RAW).go(1)
        return run.collected["advantage"] if run.buffer is None else run.buffer[:].reward.sum(1)

    before, after = estimates(1.0), estimates(100.0)
    assert len(before) == 6
    assert before[:3].tolist() == after[:3].tolist()
    assert (after[3:] - before[3:]).min() > 98


@pytest.mark.parametrize("mode", AutoresetMode)
@on(*ALL, "ppo_lstm")
def test_row_03_every_autoreset_mode_gives_the_same_transitions(algorithm, mode):
    """Try: count 0, 1, 2, 3 in each of Gymnasium's autoreset modes.

    Right: only 0→1, 1→2 and 2→3 reach the losses, the buffer, the counters and the normaliser.
    """
    vector = SyncVectorEnv([partial(Toy, usual_actions(algorithm))] * 2, autoreset_mode=mode)
    run = build(algorithm, make_env(vector), steps=7, normalize_observations=True).go(3)

    stored = [] if run.buffer is None else [run.buffer[:]]
    for data in (run.collected, run.learned, *stored):
        columns = (data[name].ravel().tolist() for name in ("obs", "next_obs", "terminated"))
        assert set(zip(*columns, strict=True)) == {(0, 1, False), (1, 2, False), (2, 3, True)}
        assert (data["reward"] == 1).all()
    really_seen = [obs.item() for toy in vector.envs for obs, *_ in toy.log]
    assert len(run.collected["obs"]) == run.task.ctx.env_step == len(really_seen)
    assert run.buffer is None or len(run.buffer) == len(really_seen)
    assert run.task.ctx.env_episode == really_seen.count(2)
    ((_, normalizer),) = run.policy.prepare.normalizers()
    assert normalizer.moments.count == len(really_seen)
    assert normalizer.moments.mean.item() == pytest.approx(np.mean(really_seen))


@on(*ALL)
def test_row_04_logs_show_the_environments_own_rewards(algorithm, tmp_path):
    """Try: five episodes of three rewards of 1, scaled for learning. Right: the log says 3."""
    env, _ = toys(algorithm, {})
    scaling = reward_clipper(0.1) if algorithm == "pg" else reward_normalizer(0.9)
    options = {"pg": {"episodes": 5}, "td3": {"reward_scale": 5}, "sac": {"reward_scale": 5}}
    run = build(algorithm, env, steps=15, after_collecting=[scaling], **options.get(algorithm, {}))
    with run.task.use(logger(tmp_path, console=False, spread=["episode/return", "episode/length"])):
        run.go(1)

    (row,) = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert (run.learned["reward"] != 1).all()
    assert (row["env_episode"], row["env_step"]) == (5, 15)
    for name in ("return", "length"):
        assert row[f"episode/{name}_min"] == row[f"episode/{name}_max"] == 3


@pytest.mark.parametrize("where", ["in process", "in a worker", "in a VectorEnv"])
@on(*ALL)
def test_row_05_an_environment_may_reuse_its_array(algorithm, where):
    """Try: `step` and `reset` return one array, overwritten. Right: as if it were copied."""
    copying = partial(Toy, usual_actions(algorithm))
    reusing = partial(copying, observe=one_array)
    if where == "in a VectorEnv":
        mode = AutoresetMode.DISABLED
        env = make_env(SyncVectorEnv([reusing] * 2, copy=False, autoreset_mode=mode))
    else:
        env = make_env(reusing, 2, workers=int(where == "in a worker"))
    with env:
        run = build(algorithm, env).go(2)

    assert_same(run.learned, build(algorithm, make_env(copying, 2)).go(2).learned)
    assert (run.collected["obs"][:, 0] == run.collected["episode_step"]).all()
    assert (run.collected["next_obs"] == run.collected["obs"] + 1).all()


@pytest.mark.parametrize("order", [1, -1], ids=["normalise first", "stack first"])
@on(*ALL)
def test_row_06_the_last_observation_goes_through_every_wrapper(algorithm, order):
    """Try: normalise and stack frames, in either order.

    Right: `next_obs` is what the wrapped environment returned, at an episode's end too.
    """
    wrappers = [NormalizeObservation, partial(FrameStackObservation, stack_size=2)][::order]
    toy = partial(Toy, usual_actions(algorithm), ending=(False, True))
    by_hand, expected = wrappers[1](wrappers[0](toy())), []
    for _ in range(4):
        by_hand.reset()
        expected += [by_hand.step(None)[0] for _ in range(3)]

    data = build(algorithm, make_env(toy, wrappers=wrappers, as_is=True), steps=12).go(1).collected
    assert data["truncated"].sum() == 4
    np.testing.assert_allclose(data["next_obs"], expected, rtol=1e-6)


@on(*ALL, "pg_baseline")
def test_row_06_the_policys_own_normaliser_covers_the_last_observation(algorithm):
    """Try: stacked frames near 1,000. Right: no network is ever given a raw one."""
    toy = partial(
        Toy,
        usual_actions(algorithm),
        ending=(False, True),
        observe=lambda env: np.array([1000 + env.steps], np.float32),
    )
    sizes, encoder = [], torch.nn.Flatten()
    encoder.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].abs().max().item()))
    env = make_env(toy, 2, wrappers=["FrameStackObservation(2)"])
    run = build(algorithm, env, encoder=encoder, normalize_observations=True).go(3)
    assert run.learned["next_obs"].max() == 1003
    assert 1 < max(sizes) < 5


@on(*ALL)
def test_row_07_an_episode_that_spans_collections_keeps_its_beginning(algorithm):
    """Try: collect whole episodes again and again, from environments of 2 and 7 steps.

    Right: every episode runs from its first observation to its last.
    """
    env, _ = toys(algorithm, {"length": 2}, {"length": 7})
    run = build(algorithm, env, episodes=3).go(3)
    episodes = [episode["obs"].ravel().tolist() for episode in run.pieces]
    short, long = [0, 1], [0, 1, 2, 3, 4, 5, 6]
    assert episodes == [short, short, short, long, short, short, short, short, long]
