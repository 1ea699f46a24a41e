"""`remote_collector` on a real Ray. A worker takes seconds to start, so each test does much."""

import functools

import numpy as np
import pytest
import torch

from rlweave import OnlineRLContext, Task, middleware
from rlweave.cli import main
from rlweave.data import ReplayBuffer
from rlweave.envs import make_env
from rlweave.framework import EnvError, RlweaveWarning
from rlweave.framework.batch import as_arrays
from rlweave.framework.errors import ClusterError
from rlweave.framework.files import read_file, write_file
from rlweave.middleware import collector, data_pusher
from rlweave.middleware.remote.collect import remote_collector, worker_seed
from rlweave.policies import PPOPolicy
from rlweave.recipes import RECIPES, save_config
from rlweave.testing import FakePolicy, check_middleware, run_middleware
from tests.cluster.toys import pids, steered, wait_until
from tests.runs import assert_same_run, tiny_config

CARTPOLE = functools.partial(make_env, "CartPole-v1")
FAKE = {"make_policy": lambda *spaces, seed: FakePolicy(1), "info_keys": "pid"}


def ppo(seed, **options):
    with CARTPOLE() as env:
        return PPOPolicy(env.observation_space, env.action_space, seed=seed, **options)


def test_workers_give_what_local_collectors_would_in_their_order(local_ray):
    policy = ppo(7, normalize_observations=True)
    step = remote_collector(policy, CARTPOLE, workers=2, num_envs=3, steps=40, seed=7, cpus=0.5)
    with Task(OnlineRLContext()).use(step) as task:
        first = check_middleware(step, task.ctx, train_iter=4).arrays("trajectories")
        wait_until(lambda: local_ray.available_resources()["CPU"] == 3)
        returns = task.ctx.metrics.drain()["episode/return"]
        counters = task.ctx.env_step, task.ctx.env_episode
        sent = {key: x.clone() for key, x in policy.weights().items()}
        policy.progress.updates += 1  # after an update, the normaliser's statistics move on
        second = run_middleware(step, task.ctx).arrays("trajectories")

    parts = []
    for number, size in enumerate((2, 1)):
        twin = ppo(seed := worker_seed(7, number), normalize_observations=True)
        twin.load_weights(sent)
        twin.progress.refreshed_at = 0
        local = collector(twin, CARTPOLE(size, seed=seed), steps=40)
        parts.append(run_middleware(local, train_iter=4).arrays("trajectories"))
    for name in ("obs", "action", "next_obs", "terminated", "episode_id", "train_iter"):
        assert np.array_equal(first[name], np.concatenate([x[name] for x in parts], axis=1)), name
    lengths = first["episode_step"][first["terminated"]] + 1  # CartPole pays 1 a step
    assert counters == (120, len(lengths))
    assert returns == pytest.approx(
        (len(lengths), lengths.mean(), lengths.std(), lengths.min(), lengths.max())
    )

    ((_, normalizer),) = policy.prepare.normalizers()
    seen = np.concatenate([first["obs"], second["obs"]]).reshape(-1, 4)
    assert normalizer.moments.count == 240
    assert normalizer.moments.mean == pytest.approx(seen.mean(axis=0), abs=1e-6)
    assert normalizer.moments.variance == pytest.approx(seen.var(axis=0), rel=1e-4)
    assert normalizer.mean.numpy() == pytest.approx(seen[:120].mean(axis=0), abs=1e-6)
    # The learner sees what the workers acted on, so PPO's first ratios are 1.
    _, output = policy.collect(second["obs"].reshape(-1, 4), deterministic=True)
    likeliest = np.exp(output["log_prob"])
    taken = np.exp(second["inference_output"]["log_prob"]).ravel()
    assert np.maximum(taken, 1 - taken) == pytest.approx(likeliest, abs=1e-6)

    with pytest.raises(ClusterError, match="closed"):
        step(OnlineRLContext())


def test_a_synchronous_run_resumes_exactly_on_new_workers(local_ray, tmp_path):
    config = tiny_config("ppo", workers=2, num_envs=3, policy={"lstm_size": 4})
    with RECIPES["ppo"].build(config, tmp_path / "whole") as task:
        start = task.state_dict()
        task.run(max_env_steps=200)
        task.run(max_env_steps=400)
        # The same workers, built afresh, repeat the beginning in another folder.
        task.load_state_dict(start)
        with RECIPES["ppo"].build(config, tmp_path / "parts") as other:
            Task(task.ctx).use(*task.steps[:-2], *other.steps[-2:]).run(max_env_steps=200)
    save_config(config, tmp_path / "parts" / "config.toml")
    assert main(["resume", str(tmp_path / "parts"), "--max-env-steps", "400"]) == 0
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_a_workers_own_middleware_schedules_episodes_and_errors(local_ray, tmp_path):
    def make_collector(policy, env, **options):
        @middleware(reads=("action", "collect_kwargs"), writes=("action", "metrics"))
        def scale(ctx):
            ctx.action = ctx.action * ctx.collect_kwargs["factor"] + policy.updates
            ctx.metrics.add("scaled", ctx.collect_kwargs["factor"])
            if ctx.env_step >= 10:
                ctx.stop()

        return collector(policy, env, before_step=scale, **options)

    policy = FakePolicy()
    sizes = {"workers": 1, "num_envs": 1, "episodes": 2}
    step = remote_collector(
        policy, steered(tmp_path), make_collector=make_collector, **sizes, **FAKE
    )
    with Task(OnlineRLContext()).use(step):
        ctx = check_middleware(step, collect_kwargs={"factor": 3})
        assert [episode.reward.tolist() for episode in ctx.episodes] == [[3] * 5] * 2
        assert ctx.metrics.summary()["scaled"][:2] == (10, 3)
        assert (ctx.env_step, ctx.env_episode, ctx.is_stopping) == (10, 2, False)

        policy.updates = 4  # its state stands for weights
        ctx = run_middleware(step, ctx, collect_kwargs={"factor": 2})
        assert ctx.episodes[0].reward.tolist() == [6] * 5
        assert ctx.is_stopping

        (tmp_path / "fail-all").touch()
        with pytest.raises(EnvError, match=r"(?s)worker 0: .*the wheel came off"):
            run_middleware(step, collect_kwargs={"factor": 1})


def test_asynchronous_workers_run_ahead_within_bounds(local_ray, tmp_path):
    buffer, sources, lags = ReplayBuffer(100_000), [], []

    def learn(ctx):
        sources.append(pids(ctx.trajectories)[0])
        measured = ctx.metrics.drain()
        lags.append(measured["workers/lag"].mean)
        age = ctx.train_iter - ctx.trajectories.train_iter
        assert (age == measured["workers/lag_updates"].mean).all() and (age == 2 * lags[-1]).all()
        ctx.train_iter += 2

    def advance(task):
        return task.run(max_iterations=task.ctx.iteration + 1)

    def played():
        return sum(path.stat().st_size for path in tmp_path.glob("steps-*"))

    sizes = {"workers": 2, "num_envs": 1, "steps": 3, "asynchronous": True, "max_lag": 6}
    step = remote_collector(FakePolicy(), steered(tmp_path), **sizes, **FAKE)
    with Task(OnlineRLContext()).use(step, data_pusher(buffer), learn) as task:
        wait_until(lambda: advance(task) and len(set(sources)) == 2)
        quick, slow = set(sources)

        # While the learner is busy, each worker collects one batch and no more.
        wait_until(lambda: played() == task.ctx.env_step + 6)
        write_file(tmp_path / "saved.pt", "checkpoint", task.state_dict())
        assert played() == task.ctx.env_step + 6

        # The learner passes over a slow worker until its batch would grow too old.
        (hold := tmp_path / f"hold-{slow}").touch()
        wait_until(lambda: advance(task) and sources[-1] == slow)
        for _ in range(5):
            advance(task)
        assert sources[-5:] == [quick] * 5
        hold.unlink()
        advance(task)
        assert (sources[-1], lags[-1]) == (slow, 6)

        # A resume loses neither the batches that were under way nor a step of any episode.
        task.load_state_dict(read_file(tmp_path / "saved.pt", "checkpoint"))
        for _ in range(8):
            advance(task)
        data = as_arrays(buffer[:])
        for episode in np.unique(data["episode_id"]):
            steps = data["episode_step"][data["episode_id"] == episode]
            assert steps.tolist() == list(range(len(steps)))

        (tmp_path / f"die-{slow}").touch()
        with pytest.warns(RlweaveWarning, match=r"worker \d died; a new one starts"):
            wait_until(lambda: advance(task) and len(set(sources)) == 3)

    data, ctx = as_arrays(buffer[:]), task.ctx
    assert max(lags) == 6
    assert (ctx.env_step, ctx.train_iter) == (3 * ctx.iteration, 2 * ctx.iteration)
    assert (len(buffer), data["terminated"].sum()) == (ctx.env_step, ctx.env_episode)
    assert len(set(zip(data["episode_id"], data["episode_step"], strict=True))) == len(buffer)


@pytest.mark.slow
def test_a_worker_that_keeps_dying_ends_the_run(local_ray, tmp_path):
    (tmp_path / "die-all").touch()
    step = remote_collector(FakePolicy(), steered(tmp_path), workers=1, num_envs=1, steps=1, **FAKE)
    with (
        Task(OnlineRLContext()).use(step) as task,
        pytest.warns(RlweaveWarning, match="worker 0 died"),
        pytest.raises(ClusterError, match="worker 0 died, 3 times in a row"),
    ):
        task.run(max_env_steps=10)


@pytest.mark.slow
def test_a_worker_that_hangs_is_replaced(local_ray, tmp_path):
    sizes = {"workers": 1, "num_envs": 1, "steps": 2, "timeout": 60}
    step = remote_collector(FakePolicy(), steered(tmp_path), **sizes, **FAKE)
    with Task(OnlineRLContext()).use(step) as task:
        (hung,) = pids(task.run(max_env_steps=2).trajectories)
        (tmp_path / f"hold-{hung}").touch()
        with pytest.warns(RlweaveWarning, match="worker 0 gave no answer in 60 s"):
            assert pids(task.run(max_env_steps=4).trajectories) != [hung]


@pytest.mark.slow
def test_the_learner_knows_that_its_workers_used_masks(local_ray):
    taxi = functools.partial(make_env, "Taxi-v4")
    policy = PPOPolicy(taxi().observation_space, taxi().action_space)
    step = remote_collector(policy, taxi, workers=1, num_envs=2, steps=20)
    with Task(OnlineRLContext()).use(step) as task:
        data = task.run(max_env_steps=1).trajectories
    assert torch.gather(data.action_mask, 2, data.action[..., None]).all()
    assert policy.masked
