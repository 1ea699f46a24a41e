"""Sweeps that run in local processes, where Ray cannot even be imported."""

import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock

from rlweave.framework.checkpoints import list_checkpoints, locked, read_last_checkpoint
from rlweave.recipes import load_config, save_config
from rlweave.runs.sweeps.resources import local_slots
from rlweave.runs.sweeps.run import advance
from tests.cli.conftest import TINY_PPO
from tests.runs import RLWEAVE, assert_same_run, tiny_config

ROOT = Path(__file__).parents[2]
WAGE = ("ppo", "--env", "tests.cluster.wages:Wage-v0", *TINY_PPO[3:], "--eval-episodes", "1")


@pytest.fixture(autouse=True)
def without_ray(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    for name in ("ray", "ray.tune", "optuna"):
        monkeypatch.setitem(sys.modules, name, None)


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def touched(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*") if path.is_file()}


def test_a_failed_run_ends_no_other_and_only_it_is_tried_again(cli):
    flags = "--search", "env-kwargs.kind=steady,broken", "--seeds", 1, "--seed", 1
    done = cli("sweep", *WAGE, *flags, "--run-dir", "s")
    first = results("s")
    assert [(x["status"], x["iqm"]) for x in first["settings"]] == [
        ("finished", 11),
        ("failed", None),
    ]
    assert "the till is empty" in done.err and "steady  11.0" in done.out
    assert load_config("s/best/config.toml").env_kwargs == {"kind": "steady"}

    before, failed = touched("s/setting-1"), Path("s/setting-2/seed-1")
    save_config(load_config("s/best/config.toml"), failed / "config.toml")
    assert "keeps its limits" in cli("resume", "s", "--max-env-steps", 999, code=2).err
    cli("resume", "s")
    assert [x["iqm"] for x in results("s")["settings"]] == [11, 11]
    assert touched("s/setting-1") == before and not (failed / "error.txt").exists()

    # What a received sweep names is held to the same rule as a run's config.
    plan = json.loads(Path("s/sweep.json").read_text())
    for change, message in (
        ({"search": ["wrappers=[],['os:system']"]}, "--trust-code"),
        ({"studies": ["../elsewhere"]}, "not the name of a folder"),
        ({"search": ["env-kwargs.kind=lucky,broken"]}, "had other values"),
        ({"seeds": 0}, "seeds must be"),
    ):
        Path("s/sweep.json").write_text(json.dumps(plan | change))
        assert message in cli("resume", "s", code=2).err


def test_a_search_says_that_it_needs_ray(cli):
    for flags in ("epochs=1..4", "epochs=1,2 --early-stopping", "epochs=1,2,3 --settings 2"):
        assert "rlweave[ray]" in cli("sweep", *TINY_PPO, "--search", *flags.split(), code=1).err
    assert not list(Path().iterdir())


def test_a_pair_that_cannot_train_is_named_before_any_does(cli):
    error = cli("sweep", "ppo", "sac", "--env", "Pendulum-v1", "CartPole-v1", code=2).err
    assert "sac on CartPole-v1: " in error and not list(Path().iterdir())


def test_a_run_that_won_just_before_a_kill_is_taken_no_further(tmp_path):
    config = tiny_config("ppo", max_env_steps=4000, eval_env_steps=52, stop_value=1)
    save_config(config, tmp_path / "config.toml")
    first = advance(tmp_path, 1)
    (tmp_path / "scores.json").unlink()
    assert advance(tmp_path, 1) == first
    assert read_last_checkpoint(tmp_path)["context"]["env_step"] == 52


def test_a_run_waits_for_a_worker_that_has_outlived_its_node(tmp_path):
    save_config(tiny_config("ppo", max_env_steps=26), tmp_path / "config.toml")
    orphan = FileLock(tmp_path / ".run.lock", thread_local=False)
    orphan.acquire()
    threading.Timer(0.5, orphan.release).start()
    assert advance(tmp_path, 1).error is None


def test_each_run_is_given_its_own_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")

    def given(cpus, gpus):
        slots = local_slots(cpus, {"num_cpus": 1, "num_gpus": gpus})
        return [slot["CUDA_VISIBLE_DEVICES"] for slot in slots]

    assert given(8, 1) == ["4", "6", "7"]
    assert given(5, 0.5) == ["4", "6", "7", "4", "6"]
    assert given(8, 2) == ["4,6"]


@pytest.mark.slow
def test_a_run_whose_process_dies_goes_on_but_not_for_ever(cli):
    flags = "--search", "env-kwargs.kind=shaky,doomed", "--seeds", 2, "--seed", 1, "--cpus", 1
    assert "died 3 times" in cli("sweep", *WAGE, *flags, "--run-dir", "s").err
    scores = [[run["score"] for run in x["runs"]] for x in results("s")["settings"]]
    assert scores == [[21, 23], [None, 900]]


@contextmanager
def started(*words):
    with subprocess.Popen([*RLWEAVE, *words], stdout=subprocess.PIPE, text=True) as sweep:
        try:
            yield sweep
        finally:
            sweep.kill()


def wait_for_a_checkpoint(sweep, folder):
    known, deadline = set(Path(folder).rglob("iteration-*.pt")), time.monotonic() + 300
    while sweep.poll() is None and not set(Path(folder).rglob("iteration-*.pt")) - known:
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
def test_a_sweep_that_is_killed_at_random_ends_as_an_unbroken_one(cli):
    line = "sweep ppo pg --env CartPole-v1 --seeds 1 --search policy.learning-rate=1e-3,1e-2"
    line += " --max-env-steps 6000 --checkpoint-env-steps 500 --eval-env-steps 1000 --cpus 2"
    cli(*line.split(), "--run-dir", "whole")
    words, moments, kills = [*line.split(), "--run-dir", "s"], random.Random(0), 0
    while True:
        with started(*words) as sweep:
            wait_for_a_checkpoint(sweep, "s")
            time.sleep(moments.uniform(0, 1 + kills / 2))
            if sweep.poll() is not None:
                break
        words, kills = ["resume", "s"], kills + 1
    assert sweep.returncode == 0 and kills >= 2
    for study in ("ppo-CartPole-v1", "pg-CartPole-v1"):
        assert results(f"s/{study}") == results(f"whole/{study}")
        for run in (f"{study}/setting-{k}/seed-0" for k in (1, 2)):
            assert_same_run(Path("s", run), Path("whole", run))
    cli("sweep", *WAGE, "--seeds", 1, "--run-dir", "s", "--overwrite")
    assert not list(Path("s").glob("*CartPole*"))


@pytest.mark.slow
def test_a_signal_saves_the_runs_and_reports(cli):
    flags = "--max-env-steps", "1e9", "--checkpoint-env-steps", "1e9", "--seeds", "1"
    run = Path("s/setting-1/seed-0")
    with started("sweep", *TINY_PPO, *flags, "--run-dir", "s") as sweep:
        while sweep.poll() is None and not (run / "policies/best.pt").exists():
            time.sleep(0.1)
        sweep.send_signal(signal.SIGTERM)
        assert "interrupted" in sweep.communicate(timeout=120)[0]
    assert sweep.returncode == 143 and list_checkpoints(run)
    with locked(run, "run"):
        pass
