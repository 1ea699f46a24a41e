"""Real signals, sent to real training processes."""

import random
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from rlweave.cli import main
from rlweave.framework.checkpoints import list_checkpoints, read_last_checkpoint
from tests.runs import RLWEAVE, assert_same_run, logged, tiny_config, train, train_arguments


@contextmanager
def started(arguments):
    with subprocess.Popen([*RLWEAVE, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.0002)


def finish_both(config, folder, steps, tmp_path):
    assert main(["resume", str(folder), "--max-env-steps", str(steps)]) == 0
    assert_same_run(folder, train(config.merged({"max_env_steps": steps}), tmp_path / "alone"))
    events = LegacyEventFileLoader(str(next((folder / "tensorboard").iterdir()))).Load()
    assert [e.step for e in events if e.summary.value] == [r["env_step"] for r in logged(folder)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits_and_no_other_process_may_write(tmp_path, number, capsys):
    config = tiny_config("sac", max_env_steps=None, checkpoint_env_steps=10**9)
    folder = tmp_path / "run"
    with started(train_arguments(config, folder)) as process:
        wait_until((folder / "policies" / "best.pt").exists, process)
        for rival in (["resume", str(folder)], [*train_arguments(config, folder), "--overwrite"]):
            assert main(rival) == 1
            assert "another run is writing" in capsys.readouterr().err
        process.send_signal(number)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number
    assert "rlweave resume" in errors
    assert "Traceback" not in errors
    steps = read_last_checkpoint(folder)["context"]["env_step"]
    assert steps == logged(folder)[-1]["env_step"]
    finish_both(config, folder, steps + 200, tmp_path)


def test_a_second_signal_exits_at_once(tmp_path):
    folder = tmp_path / "run"
    with started(
        train_arguments(tiny_config("dqn", updates=10**7, collect_steps=99), folder)
    ) as process:
        wait_until((folder / ".checkpoints.lock").exists, process)
        for _ in range(2):  # its first iteration never ends
            time.sleep(0.5)
            assert process.poll() is None
            process.terminate()
        assert process.wait(timeout=60) == 128 + signal.SIGTERM
    assert not list_checkpoints(folder)


@pytest.mark.parametrize(
    ("name", "kills"),
    [("ppo", 3), *(pytest.param(name, 20, marks=pytest.mark.slow) for name in ("ppo", "sac"))],
)
def test_a_run_killed_at_random_moments_ends_as_one_left_alone(tmp_path, name, kills):
    config, folder = tiny_config(name, max_env_steps=None), tmp_path / "run"
    moments, arguments, torn_saves = random.Random(0), train_arguments(config, folder), 0

    def is_saving():
        return any(folder.glob("checkpoints/.*.partial"))

    def log_size():
        return (folder / "log.txt").stat().st_size if (folder / "log.txt").exists() else 0

    for kill in range(kills):
        size = log_size()
        with started(arguments) as process:
            if kill == 0:  # before there is any checkpoint
                wait_until((folder / "config.toml").exists, process)
            else:
                wait_until(lambda size=size: log_size() > size, process)
                time.sleep(moments.uniform(0, 0.4))
            while kill % 2:  # freeze it, to be sure that the save is still under way
                wait_until(is_saving, process)
                process.send_signal(signal.SIGSTOP)
                time.sleep(0.05)
                if is_saving():
                    break
                process.send_signal(signal.SIGCONT)
        torn_saves += is_saving()
        arguments = ["resume", str(folder)]
    assert torn_saves >= kills // 2
    saved = read_last_checkpoint(folder, missing_ok=True)
    finish_both(config, folder, (saved["context"]["env_step"] if saved else 0) + 600, tmp_path)
    assert not is_saving()
