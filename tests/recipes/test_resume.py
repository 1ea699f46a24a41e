"""Resuming hand-built tasks, and the edges of `rlweave resume`."""

import gc
import tracemalloc

import pytest
from torch import nn

from rlweave import OnlineRLContext, Task, load_policy
from rlweave.cli import main
from rlweave.data import ReplayBuffer
from rlweave.envs import make_env
from rlweave.framework import CheckpointError, StateError
from rlweave.middleware import checkpointer, collector, data_fetcher, data_pusher, logger, trainer
from rlweave.policies import DQNPolicy
from rlweave.recipes import RECIPES
from tests.runs import ONLINE, assert_same_run, differences, logged, tiny_config, train


def hand_built(folder, **options):
    env, buffer = make_env("CartPole-v1", 2), ReplayBuffer(100_000)
    policy = DQNPolicy(env.observation_space, env.action_space, hidden_sizes=(8,), **options)
    return Task(OnlineRLContext()).use(
        collector(policy, env, steps=7),
        data_pusher(buffer),
        data_fetcher(buffer, batch_size=8),
        trainer(policy),
        logger(folder, env_steps=50, console=False),
        checkpointer(folder, env_steps=100),
    )


def test_one_call_starts_or_resumes_a_hand_built_task(tmp_path):
    for folder, limits in (("whole", [400]), ("parts", [130, 270, 400])):
        for limit in limits:
            with hand_built(tmp_path / folder) as task:
                task.resume(tmp_path / folder, missing_ok=True).run(max_env_steps=limit)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert not differences(
        load_policy(tmp_path / "parts").weights(), task.objects["policy"].weights()
    )
    # Only the filled part of the buffer is saved, and the policy's own file is smaller still.
    checkpoint = max((tmp_path / "parts" / "checkpoints").iterdir()).stat().st_size
    assert (tmp_path / "parts/policies/latest.pt").stat().st_size < checkpoint < 100_000


def test_a_run_can_branch_into_another_folder(tmp_path):
    hand_built(tmp_path / "trunk").run(max_env_steps=130)
    before = logged(tmp_path / "trunk")
    hand_built(tmp_path / "branch").resume(tmp_path / "trunk").run(max_env_steps=300)
    assert logged(tmp_path / "trunk") == before
    assert logged(tmp_path / "branch")[0]["env_step"] > 130


def test_another_pipelines_checkpoint_is_refused(tmp_path):
    hand_built(tmp_path).run(max_env_steps=30)
    with pytest.raises(StateError, match=r"(?s)'policy' does not fit.*size mismatch"):
        hand_built(tmp_path, dueling=True).resume(tmp_path)


def test_a_policy_with_networks_of_its_own_loads_into_one(tmp_path):
    task = hand_built(tmp_path, encoder=nn.Linear(4, 4))
    task.run(max_env_steps=30)
    with pytest.raises(CheckpointError, match="into=policy"):
        load_policy(tmp_path)
    fresh = hand_built(tmp_path, encoder=nn.Linear(4, 4)).objects["policy"]
    assert load_policy(tmp_path, into=fresh) is fresh
    assert not differences(fresh.weights(), task.objects["policy"].weights())


def test_a_run_that_reached_its_stop_value_goes_on_only_when_asked(tmp_path, capsys):
    folder = train(tiny_config("dqn", stop_value=1), tmp_path / "run")
    assert main(["resume", str(folder)]) == 0
    assert "has reached its stop value" in capsys.readouterr().out
    assert logged(folder)[-1]["env_step"] == 260
    assert main(["resume", str(folder), "--max-env-steps", "780"]) == 0
    assert logged(folder)[-1]["env_step"] == 780


def test_resuming_what_is_no_run_says_so_and_makes_nothing(tmp_path, capsys):
    assert main(["resume", str(tmp_path / "absent")]) == 2
    assert "there is no config.toml" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("name", ONLINE)
def test_memory_is_flat_once_the_buffer_is_full(tmp_path, name):
    def held_after(steps):
        task.run(max_env_steps=steps)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with RECIPES[name].build(tiny_config(name, checkpoint_env_steps=2_000), tmp_path) as task:
        task.run(max_env_steps=300)
        tracemalloc.start()
        try:
            early, late = held_after(1_000), held_after(10_000)
        finally:
            tracemalloc.stop()
    assert late - early < 200_000  # keeping even one small array for each step would exceed this


def test_a_run_is_not_resumed_into_another_runs_folder(tmp_path):
    def counting(folder):
        return Task(OnlineRLContext()).use(checkpointer(tmp_path / folder))

    for folder in ("mine", "theirs"):
        counting(folder).run(max_iterations=3)
    with pytest.raises(CheckpointError, match="holds another run"):
        counting("theirs").resume(tmp_path / "mine").run(max_iterations=5)
