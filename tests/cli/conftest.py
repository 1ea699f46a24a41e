import sys
from typing import NamedTuple

import pytest

from rlweave.cli import main

# Flags for a run of a fraction of a second.
TINY_PPO = (
    *("ppo", "--env", "CartPole-v1", "--max-env-steps", "128", "--num-envs", "2"),
    *("--collect-steps", "16", "--epochs", "2", "--policy.hidden-sizes", "16"),
    *("--eval-env-steps", "64", "--eval-episodes", "2", "--log-env-steps", "32"),
)


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Run a command line in this process, in an empty folder, and check its exit code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words, code=0):
        capfd.readouterr()
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:  # tyro's way out
            status = stop.code
        result = Result(status, *capfd.readouterr())
        assert result.code == code, result.err
        assert "Traceback" not in result.err
        return result

    return run


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run, for tests that only read it."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    assert main(["train", *TINY_PPO, "--run-dir", str(folder)]) == 0
    return folder
