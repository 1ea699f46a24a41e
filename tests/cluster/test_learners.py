"""Several learners, as real processes that talk through gloo."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.nodes import ADDRESSES, INTERFACE, two_nodes
from rlweave import Context, Task
from rlweave.framework.checkpoints import list_checkpoints, list_parts, part_path
from rlweave.framework.files import read_file
from rlweave.framework.tree import flatten, leaf_at
from rlweave.middleware import several_learners
from rlweave.recipes import RECIPES
from tests.cli.conftest import cli  # noqa: F401
from tests.cluster.together import LEARNERS, SPLITS
from tests.cluster.toys import wait_until
from tests.faults import units
from tests.runs import RLWEAVE, differences, logged, tiny_config, train_arguments

# ruff: noqa: F811

SHARED = ["ppo", "pg", "dqn", "rainbow", "pqn", "sac", "td3", "tqc", "crossq"]
QUICK = ["dqn", "ppo:tensor"]
REFUSED = {"trex": "subtask", "trex-sac": "subtask", "coadapt": "design", "ppo:ray": "workers"}
SCENES = [
    *("parts_of_a_batch", "unequal_numbers_of_minibatches", "a_hand_built_pipeline"),
    *("one_dataset", "host_reads", *(f"recipe:{name}" for name in QUICK), "mistakes"),
    *(f"units:{name}" for name in SHARED),
]


@contextmanager
def started(command, folder=None):
    """With the variables that torchrun would give them."""
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    how = {"cwd": folder, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        both = []
        for rank in "01":
            env = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
            both.append(stack.enter_context(subprocess.Popen(command, env=env, **how)))
            stack.callback(both[-1].kill)
        yield both


def finished(command, folder=None, code=0):
    with started(command, folder) as both:
        outputs = [each.communicate(timeout=900) for each in both]
    assert [each.returncode for each in both] == [code, code], outputs
    return outputs


def played(scenes, folder):
    finished([sys.executable, "-m", "tests.cluster.together", *scenes], folder)

    def results(scene):
        both = [torch.load(folder / f"{scene}.{k}.result", weights_only=False) for k in (0, 1)]
        for error in (each for each in both if isinstance(each, Exception)):
            raise error
        return both

    results.folder = folder
    return results


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """By scene, each learner's result."""
    return played(SCENES, tmp_path_factory.mktemp("together"))


def parts(folder):
    last = list_checkpoints(folder)[-1]
    return [read_file(part_path(last, rank), "checkpoint") for rank in (0, 1)]


def networks(state):
    """Every learner's weights and optimisers, without its generators and its episodes' memory."""
    return {
        path: value
        for path, value in flatten(state["objects"]).items()
        if not re.search("progress|_acting", str(path[-1]))
        and "progress.outline" in leaf_at(state["objects"], path[:-1])
    }


def assert_same_runs(one, other):
    states = [parts(folder) for folder in (one, other)]
    for state in (state for both in states for state in both):
        del state["objects"]["logger"]["files"], state["objects"]["checkpointer"]["run_id"]
    assert differences(*states) == [] and logged(one) == logged(other)
    first, second = states[0]
    assert first["context"]["train_iter"] == second["context"]["train_iter"] > 0
    assert networks(first) and differences(networks(first), networks(second)) == []
    assert differences(first["objects"], second["objects"])


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", LEARNERS)
def test_two_learners_on_parts_of_a_batch_make_the_update_of_one(seen, name, split):
    ours, theirs = (each[name, split] for each in seen("parts_of_a_batch"))
    first, alone, together, output, shared_output = ours
    assert differences(together, theirs[2]) == []
    torch.testing.assert_close(together, alone, rtol=0, atol=2e-6)
    assert max((alone[key] - first[key]).abs().max() for key in first if "weight" in key) > 5e-4
    for key in {"loss", "grad_norm", "approx_kl", "stop_epochs", "learning_rate"} & output.keys():
        assert shared_output[key] == pytest.approx(output[key], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("rows", [8, 0])
def test_a_learner_that_runs_out_of_rows_adds_nothing_to_the_later_updates(seen, rows):
    for updates, alone, together in (each[rows] for each in seen("unequal_numbers_of_minibatches")):
        assert updates == 3
        torch.testing.assert_close(together, alone, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", SHARED)
def test_row_69_units_do_not_matter_to_several_learners(seen, name):
    assert [code for learner in seen(f"units:{name}") for code, _ in learner] == [0] * 4
    folders = (seen.folder / f"units-{name}-{k}" for k in (0, 1))
    units.assert_same_learning(*folders, units.OTHERS[0])


def test_one_more_line_shares_a_hand_built_pipeline(seen):
    first, second = seen("a_hand_built_pipeline")
    assert differences(first[:4], second[:4]) == []  # counters, the clock, weights and statistics
    (iterations, steps, updates), ticks, _, (mean, variance), own = first
    obs = np.concatenate([own["obs"], second[4]["obs"]])
    assert steps == len(obs) < 8 * 80 and ticks
    # The second learner stops the run, and its buffer is the last to be ready.
    assert (iterations, updates) == (8, 12)
    assert mean == pytest.approx(obs.mean(0), abs=1e-6)
    assert variance == pytest.approx(obs.var(0), rel=1e-4)
    for field in ("obs", "action", "episode_id"):
        assert not np.array_equal(own[field][:20], second[4][field][:20])
    rows = logged(seen.folder / "hand")
    assert {row["rank"] for row in rows} == {0.5} and rows[-1]["env_step"] == steps


def test_learners_draw_different_rows_from_one_dataset(seen):
    first, second = seen("one_dataset")
    assert first != second


def test_a_tensor_simulator_needs_no_host_read_for_each_step_or_update(seen):
    for short, long in seen("host_reads"):
        assert short == long


def test_what_would_drift_apart_is_refused_or_reported(seen):
    for own_optimizer, drift, lone_trainer in seen("mistakes"):
        assert "OwnAdam would learn in each process apart" in own_optimizer
        assert "weights differ after iteration 1" in drift
        assert "and another has not" in lone_trainer


def assert_resumes_or_refuses(seen, name):
    stem = name.replace(":", "")
    for results in seen(f"recipe:{name}"):
        if name in REFUSED:
            ((code, error),) = results
            assert code == 2 and REFUSED[name] in error
            assert not (seen.folder / f"{stem}-whole").exists()
            return
        assert [code for code, _ in results] == [0, 0, 0], results
    assert_same_runs(seen.folder / f"{stem}-whole", seen.folder / f"{stem}-parts")


@pytest.mark.parametrize("name", QUICK)
def test_a_recipe_keeps_its_weights_identical_and_resumes_exactly(seen, name):
    assert_resumes_or_refuses(seen, name)


VARIANTS = ("sac:tensor", "ppo:lstm", "ppo:compiled", "ppo:ray", "mappo:groups")
OTHERS = [name for name in (*RECIPES, *VARIANTS) if name not in QUICK]


@pytest.fixture(scope="module")
def all_seen(tmp_path_factory):
    return played([f"recipe:{name}" for name in OTHERS], tmp_path_factory.mktemp("recipes"))


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_every_other_recipe_does_so_or_refuses(all_seen, name):
    assert_resumes_or_refuses(all_seen, name)


def test_their_run_is_an_ordinary_one_but_needs_them_all_to_resume(seen, cli):
    run = shutil.copytree(seen.folder / "dqn-whole", Path("run"))
    assert len(list_parts(run)) == len(list_checkpoints(run)) == 2
    assert "mean return" in cli("eval", run, "--episodes", 1).out
    assert "torchrun, with 2 processes" in cli("resume", run, code=1).err
    cli(*train_arguments(tiny_config("ppo", max_env_steps=26), run), "--overwrite")
    assert not list_parts(run)


def test_without_torchrun_the_task_is_left_as_it_is():
    assert several_learners(task := Task(Context())) is task


@pytest.mark.slow
def test_if_one_is_killed_the_other_ends_and_they_resume_exactly(tmp_path):
    config, run = tiny_config("dqn", max_env_steps=3_000), tmp_path / "run"
    finished([*RLWEAVE, *train_arguments(config, tmp_path / "whole")])
    command = [*RLWEAVE, *train_arguments(config, run)]
    for victim, number in ((1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGTERM)):
        known = set(list_checkpoints(run))
        with started(command) as both:
            wait_until(lambda known=known: len(set(list_checkpoints(run)) - known) > 1, 300)
            both[victim].send_signal(number)
            moment, (_, error) = time.monotonic(), both[1 - victim].communicate(timeout=60)
            assert time.monotonic() - moment < 30 and "Traceback" not in error
            if number == signal.SIGKILL:
                assert both[1 - victim].returncode == 1 and "has lost another" in error
        assert all(0 < state["context"]["env_step"] < 3_000 for state in parts(run))
        command = [*RLWEAVE, "resume", str(run)]
    part_path(list_checkpoints(run)[-1], 1).write_bytes(b"damaged")
    (said, warned), (unsaid, _) = finished(command)
    assert "saved in" in said and not unsaid and "using the checkpoint before it" in warned
    assert_same_runs(run, tmp_path / "whole")


@pytest.mark.slow
def test_two_nodes_train_as_two_processes_of_one_do(tmp_path):
    config = tiny_config("ppo", max_env_steps=1_000)
    finished([*RLWEAVE, *train_arguments(config, tmp_path / "one")])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2"]
    torchrun += ["--master-addr", ADDRESSES[0], "--master-port", "29500"]
    train = ["-m", "rlweave", *train_arguments(config, tmp_path / "two")]
    env = os.environ | {"GLOO_SOCKET_IFNAME": INTERFACE, "OMP_NUM_THREADS": "1"}
    with two_nodes() as nodes, ExitStack() as stack:
        both = []
        for rank, node in enumerate(nodes):
            words = [*node, *torchrun, "--node-rank", str(rank), *train]
            both.append(stack.enter_context(subprocess.Popen(words, env=env)))
            stack.callback(both[-1].terminate)
        assert [each.wait(600) for each in both] == [0, 0]
    assert_same_runs(tmp_path / "one", tmp_path / "two")


@pytest.mark.slow
def test_row_63_torchrun_restarts_a_job_whose_learner_has_died(tmp_path):
    config = tiny_config(
        "ppo", "tests.cluster.toys:Frail-v0", max_env_steps=400, eval_env_steps=None
    )
    launch = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, "-m", *launch.split(), "--max-restarts", "1", "-m", "rlweave"]
    command += [*train_arguments(config, tmp_path / "run"), "--trust-code"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "exitcode: 9" in done.stderr, done.stderr
    steps = [row["env_step"] for row in logged(tmp_path / "run")]
    assert steps == sorted({*steps}) and steps[-1] >= 400
