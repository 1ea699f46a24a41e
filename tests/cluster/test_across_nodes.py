"""Clusters other than the shared one: two nodes, and the one that the command line starts."""

import json
import signal
import subprocess

import pytest

from rlweave import OnlineRLContext, Task
from rlweave.cli import main
from rlweave.cluster.connection import Cluster
from rlweave.data import ReplayBuffer
from rlweave.framework import RlweaveWarning
from rlweave.framework.batch import as_arrays
from rlweave.framework.errors import ClusterError
from rlweave.middleware import data_pusher
from rlweave.middleware.remote.collect import remote_collector
from rlweave.testing import FakePolicy
from tests.cluster.test_remote_collect import FAKE
from tests.cluster.toys import pids, steered, wait_until
from tests.runs import (
    RLWEAVE,
    assert_same_run,
    in_new_process,
    logged,
    tiny_config,
    train,
    train_arguments,
)


@pytest.fixture
def nodes(no_ray):
    from ray import cluster_utils

    quick = {"health_check_period_ms": 500, "enable_worker_prestart": False}
    quick |= {"prestart_worker_first_driver": False, "worker_niceness": 0}
    head = {"num_cpus": 2, "include_dashboard": False, "_system_config": quick}
    cluster = cluster_utils.Cluster(initialize_head=True, head_node_args=head)
    yield cluster
    cluster.shutdown()


@pytest.mark.slow
def test_a_run_goes_on_when_one_of_two_nodes_is_removed(nodes, tmp_path):
    buffer = ReplayBuffer(1000)
    with Cluster(nodes.address) as ray:
        # Until the second node goes, the head has room for only one worker.
        other_work = ray.util.placement_group([{"CPU": 1}])
        assert other_work.wait(120)
        second = nodes.add_node(num_cpus=1)
        with pytest.raises(ClusterError, match=r"do not fit .* nodes have (2 \+ 1|1 \+ 2);"):
            Cluster().reserve(4, 0.75).connect()  # 3 CPUs in all, but not in such parts

        sizes = {"workers": 2, "num_envs": 2, "steps": 7, "address": nodes.address}
        step = remote_collector(FakePolicy(), steered(tmp_path), **sizes, **FAKE)
        with Task(OnlineRLContext()).use(step, data_pusher(buffer)) as task:
            before = pids(task.run(max_env_steps=28).trajectories)
            nodes.remove_node(second, allow_graceful=False)
            wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) == 1)
            ray.util.remove_placement_group(other_work)
            with pytest.warns(RlweaveWarning, match=r"worker \d died; a new one starts"):
                ctx = task.run(max_env_steps=56)
    assert not ray.is_initialized() and nodes.remaining_processes_alive()  # left, not stopped

    data = as_arrays(buffer[:])
    assert len(set(before) & set(pids(ctx.trajectories))) == 1
    # One worker played 28 steps, and two played 14 each, in episodes of 5.
    assert (ctx.iteration, ctx.env_step, ctx.env_episode) == (4, 56, 5 + 2 + 2)
    assert len(set(zip(data["episode_id"], data["episode_step"], strict=True))) == 56
    assert ctx.metrics.summary()["workers/replaced"].mean == 1


@pytest.mark.slow
def test_the_command_starts_a_cluster_that_fits_and_stops_it(no_ray, tmp_path):
    import ray

    config = tiny_config("dqn", workers=1, worker_cpus=0.5, max_env_steps=260)
    last = logged(train(config, tmp_path / "run"))[-1]
    assert not ray.is_initialized()
    # 10 rounds of 26 steps, with 3 updates each from the round that passes 60 random steps.
    assert (last["env_step"], last["train_iter"]) == (260, 24)
    assert max(row.get("workers/lag_updates", 0) for row in logged(tmp_path / "run")) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "changes"),
    [("pg", {"collect_episodes": 3}), ("td3", {"asynchronous": False, "env_workers": 1})],
)
def test_an_interrupted_run_resumes_exactly(no_ray, tmp_path, recipe, changes):
    config = tiny_config(recipe, workers=2, max_env_steps=6_000, **changes)
    parts = tmp_path / "parts"
    with subprocess.Popen([*RLWEAVE, *train_arguments(config, parts)]) as process:
        wait_until((parts / "policies" / "latest.pt").exists, 300)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 128 + signal.SIGTERM
    assert logged(parts)[-1]["env_step"] < 6_000
    in_new_process("resume", parts)
    assert_same_run(train(config, tmp_path / "whole"), parts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "least"),
    [("ppo --env CartPole-v1", 490), ("sac --env Pendulum-v1 --remote-eval", -200)],
)
def test_a_preset_learns_with_two_workers(no_ray, tmp_path, capsys, command, least):
    assert main(["train", *command.split(), "--workers", "2", "--run-dir", str(tmp_path)]) == 0
    capsys.readouterr()
    assert main(["eval", str(tmp_path), "--episodes", "50", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_return"] >= least
